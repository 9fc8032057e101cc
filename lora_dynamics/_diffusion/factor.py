"""A factor F of the Gram matrix, FFᵀ = G, that is smooth even where G is singular.

Symmetric square roots are Lipschitz in the rows, as Cholesky's factor is not. The rows that
stand still are factored once. The others get their part in that span, and the root of the
rest. If a step has left the rest with a negative eigenvalue, it alone is mended.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._activations.symmetric import diagonal
from .._backend import one_by_one

Square = Float[Array, "n n"]


class Frame(NamedTuple):
    """What stays fixed while only some of the first rows move."""

    moves: Float[Array, " own"]
    whitener: Square
    """G times this is each row's part in the span of those that stand still."""

    def factored(self, G: Square) -> tuple[Square, Square]:
        """`G`, mended if it needs to be, and its factor."""
        own, known = len(self.moves), G @ self.whitener
        spanned = known[:own] @ known[:own].T
        lengths = _lengths(jnp.abs(diagonal(G)[:own]) + diagonal(spanned))
        scale = self.moves / lengths
        rest = (G[:own, :own] - spanned) * jnp.outer(scale, scale)
        root, lack = _spectral(_root_and_lack, rest)
        lengths *= self.moves
        lack = jnp.outer(lengths, lengths) * (lack + lack.T) / 2
        root = jnp.outer(lengths, self.moves) * root
        return G + jnp.pad(lack, (0, len(G) - own)), known + jnp.pad(
            root, (0, len(G) - own)
        )


def frame_of(G: Square, moves: Bool[Array, " own"]) -> Frame:
    still = jnp.pad(~moves, (0, len(G) - len(moves)), constant_values=True)
    scale = still.astype(float) / _lengths(diagonal(G))
    (inverse,) = _spectral(_inverse_root, G * jnp.outer(scale, scale))
    return Frame(moves.astype(float), jnp.outer(scale, still.astype(float)) * inverse)


def _lengths(squares: Array) -> Array:
    """Each row is taken on its own scale, so that a tiny one keeps its digits."""
    return jnp.sqrt(
        jnp.where(squares > jnp.finfo(squares.dtype).tiny ** 0.5, squares, 1)
    )


def _negligible(λ: Array) -> float:
    return float(jnp.finfo(λ.dtype).eps) ** (2 / 3)


def _inverse_root(λ: Array) -> Array:
    """1/√λ, but going smoothly to 0 where λ may be no more than rounding."""
    λ = jnp.maximum(λ, 0)
    return (λ * (λ**2 + _negligible(λ) ** 2) ** -0.75)[None]


def _root_and_lack(λ: Array) -> Array:
    return jnp.stack([λ * _inverse_root(λ)[0], jnp.maximum(-λ - _negligible(λ), 0)])


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _spectral(f: Callable[[Array], Array], X: Square) -> Float[Array, "function n n"]:
    """Functions of a symmetric matrix, from what they make of its eigenvalues."""
    λ, V = one_by_one(jnp.linalg.eigh, X)
    return (V[None] * f(λ)[:, None]) @ V.T


@_spectral.defjvp
def _(f: Callable[[Array], Array], primals: tuple, tangents: tuple) -> tuple:
    """By divided differences. JAX's own rule divides by 0 where eigenvalues meet."""
    λ, V = one_by_one(jnp.linalg.eigh, *primals)
    values, slopes = jax.jvp(f, (λ,), (jnp.ones_like(λ),))
    gaps, sizes = λ[:, None] - λ[None], jnp.abs(λ) + _negligible(λ)
    apart = (jnp.abs(gaps) > _negligible(λ) ** 0.5 * (sizes[:, None] + sizes[None]))[
        None
    ]
    weights = jnp.where(
        apart,
        (values[..., None] - values[:, None]) / jnp.where(apart, gaps[None], 1),
        (slopes[..., None] + slopes[:, None]) / 2,
    )
    change = V.T @ (tangents[0] + tangents[0].T) @ V / 2
    turned = jnp.einsum("ia,fab,jb->fij", V, weights * change[None], V)
    return (V[None] * values[:, None]) @ V.T, turned
