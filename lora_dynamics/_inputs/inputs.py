"""The base of all distributions of inputs."""

from typing import final

from jaxtyping import Array, Float

from .._component import Component


class Inputs(Component):
    """How inputs are distributed. The engines run `Isotropic`, and refuse any other."""

    engines = ()
    reads_teachers = False

    def covariance(self, gram: Float[Array, "n n"]) -> Float[Array, "n n"]:
        """That of the fields of rows with these overlaps."""
        return gram


@final
class Isotropic(Inputs):
    """The default inputs: standard normal in all N dimensions."""

    engines = None
