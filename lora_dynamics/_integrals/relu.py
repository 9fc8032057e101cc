"""The activation g(u) = max(u, 0), which can be simulated but not solved."""

from math import pi
from typing import NoReturn

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .activation import Activation, diagonal


class ReLU(Activation):
    def __call__(self, u: Array) -> Array:
        return jax.nn.relu(u)

    def I2(self, C: Array) -> Array:
        return self.correlation(C)[0, 1]

    def correlation(self, C: Array) -> Array:
        """The arc-cosine kernel, whose diagonal is ⟨g(u)²⟩ = ⟨u²⟩/2."""
        variances = diagonal(C)
        area = jnp.sqrt(jnp.maximum(jnp.outer(variances, variances) - C**2, 0))
        return (area + C * jnp.arctan2(area, -C)) / (2 * pi)

    def J2(self, C: Array) -> Array:
        _refuse()

    def I3(self, C: Array) -> Array:
        _refuse()

    def I4(self, C: Array) -> Array:
        _refuse()


def _refuse() -> NoReturn:
    raise ValueError(
        "activation must be 'erf' or 'linear' to solve the ODEs, got 'relu'. "
        "Use simulate for a ReLU network."
    )
