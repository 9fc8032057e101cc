"""One answer for all the lanes of a `vmap`, so that a branch stays a branch."""

import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Int

from . import private


def in_all_lanes(condition: Array) -> Bool[Array, ""]:
    """Whether it holds throughout. The plain back end answers for each lane apart."""
    return private.unvmap_all(condition) if private.usable() else jnp.all(condition)


@custom_vmap
def of_all_lanes(bits: Array) -> Int[Array, ""]:
    """All the bits that are set anywhere."""
    return jnp.bitwise_or.reduce(jnp.ravel(bits))


of_all_lanes.def_vmap(lambda size, batched, bits: (of_all_lanes(bits), False))
