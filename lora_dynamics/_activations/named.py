"""The built-in activations, by name."""

from typing import Any

import equinox as eqx
import jax

from .. import _checks as checks
from .activation import Activation
from .audit import audit
from .erf import Erf
from .linear import Linear
from .relu import ReLU

ACTIVATIONS: dict[str, Activation] = {"erf": Erf(), "linear": Linear(), "relu": ReLU()}


def checked_activation(value: Any) -> str | Activation:
    if not isinstance(value, Activation):
        return checks.choice("activation", value, ACTIVATIONS)
    if any(map(eqx.is_array, jax.tree.leaves(value))):
        raise TypeError("activation must hold plain numbers, not arrays: it is static.")
    audit(value)
    return value


def activation_of(value: str | Activation) -> Activation:
    return ACTIVATIONS[value] if isinstance(value, str) else value
