"""The built-in activations, by name."""

from .activation import Activation
from .erf import Erf
from .linear import Linear

ACTIVATIONS: dict[str, Activation] = {"erf": Erf(), "linear": Linear()}
