"""Times as people type them."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array


def as_typed(tau: Array) -> Array:
    """The nearest short decimal, where that is only rounding away: 14 for 200 × 0.07."""
    exact, limits = jax.lax.stop_gradient(tau), jnp.finfo(tau.dtype)
    # Powers of ten are exact only so far, and a quotient of exact numbers rounds right.
    powers = jnp.asarray(10.0 ** np.arange(limits.nmant / np.log2(5)), tau.dtype)
    digits = jnp.floor(jnp.log10(jnp.maximum(exact, limits.tiny))).astype(int)
    power = powers[jnp.clip(limits.precision - 3 - digits, 0, len(powers) - 1)]
    short = jnp.round(exact * power) / power
    close = jnp.abs(short - exact) <= 4 * limits.eps * exact
    return jnp.where(close, short, exact) + (tau - exact)
