"""Coordinates for tuning, in which no step can leave a parameter's domain."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .. import _checks as checks


@dataclass(frozen=True)
class Coordinate:
    """A positive scale moves by its logarithm. All else moves as it is.

    After each step the coordinate is put back inside the bounds. A rate that starts at
    0 has no logarithm, and so moves as it is too.
    """

    low: float
    high: float
    logarithmic: bool
    overlap_matrix: bool

    @classmethod
    def of(
        cls, name: str, value: Any, domain: checks.Domain, bounds: Any
    ) -> "Coordinate":
        low, high = domain.low, domain.high
        if bounds is not None:
            low, high = checks.real(f"bounds of {name}", bounds, domain, (2,)).tolist()
            if not np.all((low <= value) & (value <= high)):
                raise ValueError(
                    f"bounds of {name} must be (low, high) around its start, {value}; "
                    f"got {bounds}."
                )
        return cls(
            low,
            high,
            logarithmic=domain.low >= 0 and bool(np.all(value > 0)),
            overlap_matrix=domain == checks.CORRELATION and np.ndim(value) == 2,
        )

    def free(self, value: Any) -> Array:
        return jnp.log(value) if self.logarithmic else jnp.asarray(value)

    def value(self, free: Array) -> np.ndarray:
        """The nearest value in the domain."""
        with np.errstate(over="ignore"):
            value = np.exp(free) if self.logarithmic else np.asarray(free)
        if self.overlap_matrix and np.isfinite(value).all():
            value = value / max(1, np.linalg.norm(value, 2))
        limits = np.finfo(value.dtype)
        low = max(self.low, limits.tiny if self.logarithmic else limits.min)
        return np.clip(value, low, min(self.high, limits.max))

    def slope(self, value: Any, gradient: Array) -> Array:
        """The gradient in the coordinate, from that in the value."""
        return gradient * value if self.logarithmic else gradient
