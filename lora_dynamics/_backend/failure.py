"""A failed run is NaN, in its values and in every derivative that is asked of it."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from . import private
from .fast.linear_map import linear_map


def nan_unless(ok: Array, tree: Any) -> Any:
    """`tree` if `ok`, and otherwise NaN throughout."""
    factor = jnp.where(ok, 1, jnp.nan).astype(float)
    # Leaf by leaf, so that reverse mode skips those that the loss does not use.
    return jax.tree.map(lambda leaf: _scale(factor, leaf), tree)


def scaled_change(factor: Array, change: Array) -> Array:
    """`factor * change` for a tangent, where `factor` may be NaN.

    A loss that masks out a failed lane gives it zero weight. That weight stays zero,
    so the lane adds nothing to the gradient of a parameter that the lanes share.
    """

    def backward(factor: Array, weight: Array) -> Array:
        return weight * jnp.where((weight == 0) & ~jnp.isfinite(factor), 1, factor)

    _, change = jnp.broadcast_arrays(factor, change)
    if private.usable():
        return linear_map(jnp.multiply, backward, factor, change, change)
    # JAX's one public linear map with a given transpose. It holds `factor` constant.
    maps = lambda _, x: factor * x, lambda _, weight: backward(factor, weight)
    return jax.lax.custom_linear_solve(lambda x: x, change, *maps)


_scale = jax.custom_jvp(lambda factor, leaf: factor * leaf)
_scale.defjvp(lambda xs, dxs: (_scale(*xs), scaled_change(xs[0], dxs[1])))
