"""The base of all optimisers."""

from typing import NamedTuple, final

from jaxtyping import Array, Float

from .._component import Component


class Rates(NamedTuple):
    """One for each row of W, and for each trained number, in a shape that broadcasts."""

    rows: Float[Array, " n"]
    numbers: dict[str, Array]


class Optimizer(Component):
    """What sets the rates of a stage. The engines run `SGD`, and refuse any other."""

    engines = ()
    reads_teachers = False

    def rates(self, nominal: Rates) -> Rates:
        """Those at which gradients are followed, from those that the stage states."""
        return nominal


@final
class SGD(Optimizer):
    """The default optimiser: each gradient is followed at the rate that is stated."""

    engines = None
