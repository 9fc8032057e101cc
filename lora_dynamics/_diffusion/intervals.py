"""Into how many intervals of noise to cut each stage.

A pilot run without noise finds the fastest rate. The counts follow from the model alone,
in coarse grades, so that a small change of a parameter meets the very same noise.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._activations.activation import Activation
from .._backend import MOST_TURNS, one_kernel, stop_requested
from .._experiment.rule import Rule
from .._experiment.times import POINTS_PER_STAGE
from .._experiment.timetable import Timetable
from .._ode.breaks import Breaks, breaks_of
from .._ode.entering import AddFresh, enter
from .._ode.pieces import pieces_of
from .._ode.step_bound import fastest_rate
from .._penalties.penalties import released
from .._state.order_parameters import OrderParameters
from .course import LONGEST, Course, Flat, flat, step

MAX_INTERVALS = MOST_TURNS // 2
"""The most in one stage. An interval takes several steps where the drift is stiff."""

_RESOLVED = 1.0
"""The longest interval, in time scales of the fastest motion."""
_FEWEST = 32
_GRADES_PER_DOUBLING = 4


class _Pilot(NamedTuple):
    y: Flat
    time: Array
    rate: Array
    steps: Array
    peak: Float[Array, " piece"]
    total: Float[Array, " piece"]


def counts_for(dtau: Array, rule: Rule) -> Float[Array, " piece"]:
    """Those that bring the intervals near to `dtau`."""
    shares = _shares(breaks_of(rule.functions, rule.duration), rule.duration)
    # Round numbers are common, and must not lie where a count jumps.
    return jnp.maximum(1, jnp.floor(shares * rule.duration / dtau + 0.61))


def counts_by_pilot(
    start: OrderParameters,
    timetable: Timetable,
    add_fresh: AddFresh,
    g: Activation,
    stop: Array,
) -> Float[Array, "stage piece"]:
    """They are 0 in a stage that is too long or too stiff to be worth trying."""

    def one_stage(state: OrderParameters, inputs: tuple[Array, Rule]) -> tuple:
        stage, rule = inputs
        state = enter(state, timetable, stage, add_fresh)
        breaks = breaks_of(rule.functions, rule.duration)
        shares = _shares(breaks, rule.duration)
        course = Course.of(state, rule, breaks, jnp.ones_like(shares), g)
        pilot = _fly(course, breaks.found + 1, shares, stop)
        # A short spell of stiffness is left to shorter steps within the intervals.
        needed = jnp.minimum(pilot.peak, 4 * pilot.total) / _RESOLVED
        counts = _graded(jnp.clip(needed, 1 + _FEWEST * shares, MAX_INTERVALS))
        spent = pilot.steps >= MAX_INTERVALS
        end = course.state(jnp.where(spent, jnp.nan, pilot.y), rule.at(jnp.ones(())))
        return released(end), jnp.where(spent, 0, counts)

    stages = jnp.arange(len(timetable.kind))
    return jax.lax.scan(one_stage, start, (stages, timetable.rules))[1]


def _fly(course: Course, pieces: Array, shares: Array, stop: Array) -> _Pilot:
    """Each piece takes one unit of its time."""

    def more(pilot: _Pilot) -> Array:
        going = (pilot.time < pieces) & (pilot.steps < MAX_INTERVALS)
        going &= ~stop_requested(stop, pilot.steps)
        return going & course.sound(pilot.y, pilot.rate)

    def turn(pilot: _Pilot) -> _Pilot:
        y, time, rate, steps, peak, total = pilot
        piece = jnp.floor(time).astype("int32")
        stated = _stated_rate(course, y, time, piece)
        pace = jnp.maximum(jnp.fmax(rate, stated), _FEWEST * shares[piece])
        end = jnp.minimum(time + _RESOLVED / pace, jnp.floor(time) + 1)
        length = end - time
        after, found = step(course, y, time, length, piece, jnp.zeros_like(y))
        kept = (found * length < LONGEST) & jnp.isfinite(after @ after)
        rate = jnp.where(kept, jnp.maximum(found, stated), 0)
        return _Pilot(
            jnp.where(kept, after, y),
            jnp.where(kept, end, time),
            jnp.where(kept, jnp.maximum(rate, pilot.rate / 2), 4 * _RESOLVED / length),
            steps + 1,
            peak.at[piece].max(rate),
            total.at[piece].add(rate * length),
        )

    zero, none = jnp.zeros(()), jnp.zeros_like(shares)
    first = _Pilot(flat(course.moving), zero, zero, jnp.zeros((), "int32"), none, none)
    return jax.lax.while_loop(more, turn, first)


@one_kernel
def _stated_rate(course: Course, y: Flat, time: Array, piece: Array) -> Array:
    """Where all is at rest, a step cannot feel the rates at which noise would die away."""
    now = course.rule_at(time, piece)
    state = course.state(y, now)
    return now.duration * fastest_rate(state, state, now, course.g)


def _shares(breaks: Breaks, duration: Array) -> Float[Array, " piece"]:
    return jnp.diff(pieces_of(breaks, duration).fractions)


def _graded(counts: Array) -> Array:
    grade = jnp.floor(_GRADES_PER_DOUBLING * jnp.log2(counts) + 0.61)
    counts = 2 ** (grade / _GRADES_PER_DOUBLING)
    # A save time at the end of an interval is free, as the default ones then are.
    unit = jnp.where(counts > 1.5 * POINTS_PER_STAGE, POINTS_PER_STAGE, 1).astype(float)
    return unit * jnp.round(counts / unit)
