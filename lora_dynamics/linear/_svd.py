"""The SVD cut to its rank, in fixed shapes, and fast for very wide matrices."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

WIDE = 2048
"""From this many features, and four to a row, matrix products beat a direct SVD."""


class SVD(NamedTuple):
    """X = U diag(S) V. What lies past the rank is zero in all three."""

    U: Float[Array, "row rank"]
    S: Float[Array, " rank"]
    V: Float[Array, "rank feature"]


def times(A: Array, B: Array) -> Array:
    """A @ B in the arrays' own precision, which a GPU lowers for float32 if let."""
    return jnp.matmul(A, B, precision="highest")


def inner(A: Array, B: Array) -> Array:
    """The inner products of the rows of A with those of B."""
    return jnp.inner(A, B, precision="highest")


def magnitude(X: Array, axis: int | None = None) -> Array:
    """What to divide by, so that squares neither vanish nor overflow."""
    largest = jax.lax.stop_gradient(jnp.abs(X).max(axis, keepdims=True))
    # XLA may multiply by the reciprocal, so that must be a normal number too.
    return jnp.where(largest == 0, 1, jnp.minimum(largest, 1 / jnp.finfo(X.dtype).tiny))


def length(rows: Array) -> Array:
    """The norm of a vector or of each row, at any scale, and with derivative 0 at 0."""
    unit = magnitude(rows, -1)
    square = jnp.sum((rows / unit) ** 2, axis=-1)
    root = jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))
    return unit[..., 0] * root


def projection_noise(dtype: Any) -> float:
    """What a projection leaves of a vector counts as rounding below this fraction."""
    return float(jnp.finfo(dtype).eps) ** (2 / 3)


@jax.jit
def decompose(X: Float[Array, "row feature"], floor: Any = 0.0) -> SVD:
    """Cut at the rounding error of X, or at `floor` if that is higher."""
    rows, features = X.shape
    wide = features >= max(WIDE, 4 * rows)
    if wide:
        L, mix, Y = _orthogonalise(X)
        U, S, V = jnp.linalg.svd(L)
    else:
        U, S, V = jnp.linalg.svd(X, full_matrices=False)
    eps = float(jnp.finfo(X.dtype).eps)
    rounding = min(max(rows, features, 16) * eps, projection_noise(X.dtype))
    cut = jnp.less_equal(S, jnp.maximum(rounding * S[0], floor))  # NaN is kept.
    V = jnp.where(cut[:, None], 0, V)
    if wide:
        V = times(times(V, mix), Y)  # pyright: ignore[reportPossiblyUnboundVariable]
    return SVD(jnp.where(cut[None], 0, U), jnp.where(cut, 0, S), V)


def reciprocal(S: Array, ridge: Any = 0.0) -> Array:
    """S / (S² + ridge), and 0 past the rank, with a finite derivative at ridge = 0."""
    safe = jnp.where(S == 0, 1, S)
    return jnp.where(S == 0, 0, 1 / (safe + ridge / safe))


def _orthogonalise(X: Array) -> tuple[Array, Array, Array]:
    """X = L (mix Y), where L is square and the rows of mix Y are orthonormal.

    One Gram matrix loses the singular values below √eps. Dividing by its root lifts
    them to where a second one resolves them, down to eps.
    """
    unit = magnitude(X)
    X = X / unit
    first, undo_first = _gram_root(X)
    Y = times(undo_first, X)
    second, undo_second = _gram_root(Y)
    return unit * times(first, second), undo_second, Y


def _gram_root(X: Array) -> tuple[Array, Array]:
    """A root of X Xᵀ, raised to be invertible, and its inverse."""
    values, W = jnp.linalg.eigh(inner(X, X))
    root = jnp.sqrt(jnp.maximum(values, jnp.finfo(X.dtype).eps * values[-1]))
    return W * root[None], W.T * reciprocal(root)[:, None]
