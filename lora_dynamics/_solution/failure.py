"""A failed run is NaN, in its values and in every derivative that is asked of it."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._theory.linear_map import linear_map


def nan_unless(ok: Array, tree: Any) -> Any:
    """`tree` if `ok`, and otherwise NaN throughout.

    A loss that masks out a failed lane gives it zero weight. That weight stays zero,
    so the lane adds nothing to the gradient of a parameter that the lanes share.
    """
    return _scale(jnp.where(ok, 1, jnp.nan).astype(float), tree)


def _forward(factor: Array, tree: Any) -> Any:
    return jax.tree.map(lambda leaf: factor * leaf, tree)


def _backward(factor: Array, weights: Any) -> Any:
    def keep_zeros(weight: Array) -> Array:
        return weight * jnp.where(weight == 0, 1, factor)

    return jax.tree.map(keep_zeros, weights)


_scale = jax.custom_jvp(_forward)


@_scale.defjvp
def _scale_jvp(primals: Any, tangents: Any) -> Any:
    factor, tree = primals
    change = linear_map(_forward, _backward, factor, tangents[1], tree)
    return _scale(factor, tree), change
