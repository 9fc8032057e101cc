"""One run through one stage.

The noise of an interval is drawn at its start, and acts through it as a constant force. A
save time is reached by a side trip from that start, so save times do not change the run.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float

from .._activations.activation import Activation
from .._backend import one_kernel, piece_at, repeat, stop_requested, varies
from .._experiment.rule import Rule
from .._ode.breaks import breaks_of
from .._ode.flow import Report
from .._penalties.penalties import released
from .._sgd.randomness import Key, normals, subkey
from .._state.order_parameters import OrderParameters
from .._status import Doubt, Status
from .course import STABLE, Course, Flat, flat, step
from .factor import Frame, frame_of
from .intervals import MAX_STEPS
from .noise import fluctuation, normals_shape, root, weights_until


class Setting(NamedTuple):
    """What one run needs to know of one stage, besides its rule."""

    key: Key
    counts: Float[Array, " piece"]
    wanted: Bool[Array, " time"]
    """Which of the save times are the stage's own."""


class _Place(NamedTuple):
    y: Flat
    factor: Float[Array, "n n"]
    time: Array
    rate: Array
    """The fastest of late, per interval."""
    steps: Array
    strained: Array
    """For how long the intervals have been too long for that rate."""
    jolted: Array
    """For how long one step of SGD has been."""


class _Trip(NamedTuple):
    base: _Place
    """The start of the present interval."""
    here: _Place
    turns: Array


def walk(
    state: OrderParameters,
    rule: Rule,
    fractions: Float[Array, " time"],
    setting: Setting,
    N: Array,
    g: Activation,
    stop: Array,
) -> tuple[OrderParameters, Report]:
    """The states at `fractions` of the stage, the last of which is its end."""
    breaks = breaks_of(rule.functions, rule.duration)
    course = Course.of(state, rule, breaks, setting.counts, g)
    frame = frame_of(course.first.gram, course.rows_that_move)
    y, zero = flat(course.moving), jnp.zeros(())
    first = _Place(*_factored(course, frame, y), *[zero] * 5)
    valid = jnp.isfinite(
        jnp.stack([y @ y, N, setting.counts.sum(), fractions.sum()])
    ).all()

    def sound(place: _Place) -> Array:
        return valid & course.sound(place.y, place.rate)

    def more(goal: Array, trip: _Trip) -> Array:
        going = (trip.here.time < goal) & (trip.here.steps < MAX_STEPS)
        return going & sound(trip.here) & ~stop_requested(stop, trip.turns)

    def turn(goal: Array, trip: _Trip) -> _Trip:
        after = _advance(course, frame, setting.key, N, goal, trip)
        return _choose(more(goal, trip), after, trip)

    def reach(carry: tuple[_Place, Array], goal: Array) -> tuple:
        base, turns = carry
        trip = _Trip(base, base, turns)
        base, here, turns = repeat(partial(more, goal), partial(turn, goal), trip)
        arrived = (here.time >= goal) & sound(here)
        # At the end of an interval the trip was no detour, unless a derivative moves it.
        # And a run that has failed stays where it did, to cost no more.
        onward = ((goal == jnp.round(goal)) & fixed) | ~arrived
        return (_choose(onward, here, base), turns), (here.y, arrived)

    goals = jnp.where(
        setting.wanted, _snapped(course.pieces.solver_times(fractions)), 0
    )
    fixed = varies(goals) == 0
    (last, _), (ys, arrived) = jax.lax.scan(
        jax.checkpoint(reach, prevent_cse=False),  # pyright: ignore[reportPrivateImportUsage]
        (first, jnp.zeros((), "int32")),
        goals,
    )

    def saved(fraction: Array, y: Flat) -> OrderParameters:
        return released(course.state(y, rule.at(fraction)))

    status = jnp.select(
        [arrived.all(), ~valid, sound(last)],
        [int(Status.OK), int(Status.INVALID), int(Status.TOO_MANY_STEPS)],
        int(Status.DIVERGED),
    )
    doubts = breaks.doubts
    for doubt, time in (Doubt.LONG_STEP, last.strained), (Doubt.SMALL_N, last.jolted):
        doubts |= jnp.where(time > last.time / 10, int(doubt), 0)
    ys = jnp.where(arrived.all(), ys, y[None])
    return jax.vmap(saved)(fractions, ys), Report(
        status, last.steps.astype(int), doubts
    )


def _advance(
    course: Course, frame: Frame, key: Key, N: Array, goal: Array, trip: _Trip
) -> _Trip:
    """One step: to the end of the interval or the `goal`, if that is stable."""
    base, here, turns = trip
    interval = stop_gradient(base.time)
    piece = piece_at(course.pieces.knots, interval + 0.5)
    last = goal <= interval + 1
    edge = jnp.where(last, goal, interval + 1)

    draws = normals(subkey(key, interval), *normals_shape(course.first, course.rule))
    force = _force(course, base, piece, edge - interval, draws, N)

    # The cut is continuous, so it costs the derivatives no more than the step's own error.
    reach = here.time + STABLE / jnp.maximum(here.rate, 1e-3)
    end = jnp.where(reach < edge, reach, edge)
    length = end - here.time
    y, rate = step(course, here.y, here.time, length, piece, force)
    kept = (rate * length < 2 * STABLE) & jnp.isfinite(y @ y)
    moved = _Place(
        *_factored(course, frame, jnp.where(kept, y, here.y)),
        time=end,
        rate=jnp.maximum(rate, here.rate / 2),
        steps=here.steps + 1,
        strained=here.strained + stop_gradient(length) * (rate > 1.5 * STABLE),
        jolted=here.jolted,
    )
    again = here._replace(rate=4 * STABLE / stop_gradient(length), steps=here.steps + 1)
    here = _choose(kept, moved, again)
    return _Trip(_choose(~last & (here.time >= edge), here, base), here, turns + 1)


@one_kernel
def _force(
    course: Course, base: _Place, piece: Array, share: Array, draws: Array, N: Array
) -> Flat:
    """That which makes the noise of the first `share` of the interval in that time."""
    now = course.rule_at(base.time + 0.5, piece)
    weights = weights_until(share) / jnp.where(share > 0, share, 1)
    noise = fluctuation(
        course.state(base.y, now), base.factor, now, course.g, draws, weights
    )
    return root(now.duration / N) * flat(noise)


def _factored(course: Course, frame: Frame, y: Flat) -> tuple[Flat, Array]:
    numbers = course.numbers(y)
    gram, factor = frame.factored(numbers["gram"])
    return flat(numbers | {"gram": gram}), factor


def _snapped(times: Array) -> Array:
    """Those that are whole but for rounding are made so, unseen by derivatives."""
    exact = stop_gradient(times)
    whole = jnp.round(exact)
    near = jnp.abs(exact - whole) <= 16 * jnp.finfo(times.dtype).eps * exact
    return jnp.where(near, whole, exact) + (times - exact)


def _choose(condition: Array, yes: Any, no: Any) -> Any:
    return jax.tree.map(partial(jnp.where, condition), yes, no)
