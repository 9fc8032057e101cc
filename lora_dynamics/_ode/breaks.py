"""The times within a stage at which its functions of time stop being smooth."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float, Int

from .._experiment.function import Function
from .._status import MOST_BREAKS, Doubt
from .._tracing.guards import Kind, repeats

Used = tuple[Array, Function]
"""A function, after 1 if the stage uses it and 0 if not."""

# The search looks at a stage in so many windows, and at so many points in each.
_WINDOWS, _POINTS = 32, 128


class Breaks(NamedTuple):
    """In order. Where two functions break at once, each has its own, to move by itself."""

    times: Float[Array, " room"]
    owners: Int[Array, " room"]
    found: Int[Array, ""]
    doubts: Int[Array, ""]


def margin_of(duration: Array) -> Array:
    """How far from a break a function is surely on one side of it."""
    return 16 * jnp.finfo(duration.dtype).eps * stop_gradient(duration)


def breaks_of(functions: Sequence[Used], duration: Array) -> Breaks:
    """The times have the derivatives of the functions' own numbers."""
    room = min(sum(_room(function) for _, function in functions), MOST_BREAKS)
    if not room:
        return Breaks(jnp.zeros(0), jnp.zeros(0, int), jnp.array(0), jnp.array(0))
    times, count = _search(*stop_gradient((functions, duration)), room)
    found = jnp.arange(room) < count
    moved, moves, tied = (
        jnp.stack(part, axis=1)
        for part in zip(
            *(jax.vmap(partial(_follow, *x, duration))(times) for x in functions),
            strict=True,
        )
    )
    # A landmark needs a break too, though it does not move.
    own = moves.at[:, 0].set(moves[:, 0] | ~moves.any(axis=1)) & found[:, None]
    (places,) = jnp.nonzero(own.ravel(), size=room)
    doubts = jnp.where((count > room) | (own.sum() > room), int(Doubt.MANY_BREAKS), 0)
    doubts |= jnp.where(tied.any(where=found[:, None]), int(Doubt.TIED_JUMPS), 0)
    owners = places % len(functions)
    return Breaks(moved.ravel()[places], owners, jnp.minimum(own.sum(), room), doubts)


def _kinds(function: Function) -> np.ndarray:
    kinds = []
    jax.eval_shape(lambda tau: kinds.append(function.guards(tau)[1]), jnp.zeros(()))
    return kinds[0]


def _room(function: Function) -> int:
    guards = len(_kinds(function))
    return guards and (MOST_BREAKS if repeats(function.formula.program) else 8 * guards)


def _with_slopes(function: Function, tau: Array) -> tuple[Array, Array, Array]:
    """The guards' values, slopes and modes."""
    values, slopes, modes = jax.jvp(
        lambda tau: tuple(function.guards(tau)[0]), (tau,), (jnp.ones_like(tau),), True
    )
    return values, slopes, jnp.nan_to_num(modes)


def _search(
    functions: Sequence[Used], duration: Array, room: int
) -> tuple[Array, Array]:
    """The first `room` times at which a mode changes, and how many there are, or more.

    A guard that only rises or only falls cannot cross its level and come back unseen. So
    which of the two it does is one more mode, and the search finds its turning points.
    """
    margin, window = margin_of(duration), duration / _WINDOWS
    last = duration - 2 * margin

    def modes(tau: Array) -> Array:
        parts = []
        for used, function in functions:
            values, slopes, own = _with_slopes(function, used * tau)
            rises = slopes * duration > margin / duration * 1e3 * jnp.abs(values)
            parts += [own, rises[_kinds(function) != Kind.LANDMARK].astype(own.dtype)]
        return jnp.concatenate(parts)

    def look(carry: tuple) -> tuple:
        low, high, times, count = carry
        grid = jnp.linspace(low, high, _POINTS + 1)
        seen = jax.vmap(modes)(grid)
        differs = (seen[1:] != seen[:1]).any(axis=1)
        before, after = grid[jnp.argmax(differs) + jnp.arange(2)]
        located = differs.any() & (after - before <= margin / 8)
        closer = differs.any() & ~located
        low = jnp.where(closer, before, jnp.where(located, after + margin, high))
        high = jnp.where(closer, after, jnp.minimum(low + window, last))
        times = times.at[jnp.where(located, count, room)].set(after, mode="drop")
        return low, high, times, count + located.astype(count.dtype)

    needed = (sum(used for used, _ in functions) > 0) & (margin > 0)
    low = jnp.where(needed, margin, last)
    first = low, low + window, jnp.full(room, duration / 2), jnp.zeros((), int)
    return jax.lax.while_loop(lambda x: (x[0] < last) & (x[3] <= room), look, first)[2:]


def _follow(
    used: Array, function: Function, duration: Array, time: Array
) -> tuple[Array, Bool[Array, ""], Bool[Array, ""]]:
    """`time`, moving with the guard that crosses its level then, and whether one does.

    The last result is whether another guard jumps then too, and would move otherwise.
    """
    kinds, still, margin = (
        _kinds(function),
        stop_gradient(function),
        margin_of(duration),
    )
    if not len(kinds):
        return time, jnp.array(False), jnp.array(False)
    before = time - margin
    (values, slopes, modes), (later, _, later_modes) = (
        _with_slopes(still, tau) for tau in (before, time + margin)
    )
    # A guard that leaps is the effect of another's jump, and not a cause.
    reach = jnp.abs(slopes) * stop_gradient(duration) * jnp.finfo(time.dtype).eps ** 0.5
    crosses = (modes != later_modes) & (jnp.abs(later - values) < reach) & (used > 0)
    urgency = jnp.where(crosses & jnp.isfinite(slopes), kinds, int(Kind.LANDMARK))
    cause = jnp.argmin(urgency)
    moves = urgency[cause] < int(Kind.LANDMARK)

    # Newton's method from the root itself: each step makes one more derivative right.
    shift = jnp.zeros(())
    for _ in range(2):
        value = jnp.where(moves, function.guards(before + shift)[0].values[cause], 0)
        shift -= (value - stop_gradient(value)) / jnp.where(moves, slopes[cause], 1)

    speeds = _drifts(still, before) / slopes
    apart = jnp.abs(speeds - speeds[cause]) > 1e-3 * jnp.abs(speeds[cause])
    return time + shift, moves, (apart & (urgency == int(Kind.JUMP))).any()


def _drifts(function: Function, tau: Array) -> Array:
    """How the guards change as the traced numbers do, each at a pace of its own."""
    plain, *traced = function.numbers
    own = function.replace(breakpoints=None)
    paces = [
        jnp.sqrt(jnp.arange(x.size, dtype=float) + np.pi * (1 + i)).reshape(x.shape)
        for i, x in enumerate(traced)
    ]

    def values(*traced: Array) -> Array:
        return own.replace(numbers=(plain, *traced)).guards(tau)[0].values

    # A declared breakpoint only repeats a jump, and so has no pace.
    declared = 0 if function.breakpoints is None else len(function.breakpoints)
    return jnp.append(jax.jvp(values, traced, paces)[1], jnp.full(declared, jnp.nan))
