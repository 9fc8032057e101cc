"""The built-in activations, by name."""

from .activation import Activation
from .erf import Erf
from .linear import Linear
from .relu import ReLU

ACTIVATIONS: dict[str, Activation] = {"erf": Erf(), "linear": Linear(), "relu": ReLU()}
