"""An arcsine that XLA vectorises; its own is a scalar library call on CPU."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

# asin(x)/x is analytic in w = √(1 − x²) on [0, 1], so one rational function covers the
# whole domain with no branch. These coefficients, highest power first, interpolate it
# at 11 Chebyshev nodes of log(1 + w). The relative error is below 4e-15.
_NUMERATOR = (
    0.020783437772863095,
    4.663649112164123,
    64.59102656507768,
    265.1337634119287,
    407.3957053238165,
    207.26206923286705,
)
_DENOMINATOR = (
    1.0,
    21.306770582382285,
    130.05353241529426,
    321.4032488485246,
    343.35631390196056,
    131.94713133546216,
)


@jax.custom_jvp
def arcsine(x: Array) -> Array:
    w = jnp.sqrt(1 - x * x)
    return x * _horner(_NUMERATOR, w) / _horner(_DENOMINATOR, w)


arcsine.defjvps(lambda dx, _, x: dx / jnp.sqrt(1 - x * x))


def _horner(coefficients: tuple[float, ...], w: Array) -> Array:
    total = coefficients[0] * w + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * w + coefficient
    return total
