"""The noise of one interval, which acts through it as a constant force."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._backend import one_kernel, piece_at
from .._sgd.randomness import Key, normals, subkey
from .course import Course, Flat, flat
from .noise import fluctuation, normals_shape, root, weights_until

Factored = tuple[Flat, Float[Array, "n n"]]

_SHORTEST = 1 / 8


class Interval(NamedTuple):
    piece: Int[Array, ""]
    start: Array
    size: Array
    lead: Array
    """How far off its middle is, in lengths of the interval before it."""


def interval_at(course: Course, start: Array) -> Interval:
    """A piece begins with a jolt, so its first unit of time is cut as ⅛, ⅛, ¼ and ½."""
    piece = piece_at(course.pieces.knots, start + _SHORTEST / 2)
    since = jax.lax.stop_gradient(start - course.pieces.knots[piece])
    size, before = jnp.clip(since, _SHORTEST, 1), jnp.clip(since / 2, _SHORTEST, 1)
    return Interval(piece, start, size, jnp.where(since > 0, size / before / 2, 0))


def force(
    course: Course,
    interval: Interval,
    until: Array,
    now: Factored,
    earlier: Factored,
    key: Key,
    N: Array,
) -> Flat:
    """That which makes the interval's noise `until` a time within it.

    The noise takes the size that it is on course to have in mid-interval. Taken from the
    past alone, that size is independent of the draws.
    """
    shape = normals_shape(course.first, course.rule)
    draws = normals(subkey(key, interval.start / _SHORTEST), *shape)
    middle = jax.tree.map(lambda x, old: x + interval.lead * (x - old), now, earlier)
    return _from_draws(course, interval, until, middle, draws, N)


@one_kernel
def _from_draws(
    course: Course,
    interval: Interval,
    until: Array,
    at: Factored,
    draws: Array,
    N: Array,
) -> Flat:
    (piece, start, size, _), (y, factor) = interval, at
    rule, share = course.rule_at(start + size / 2, piece), (until - start) / size
    weights = weights_until(share) / jnp.where(share > 0, share, 1)
    noise = fluctuation(course.state(y, rule), factor, rule, course.g, draws, weights)
    return root(rule.duration / (size * N)) * flat(noise)
