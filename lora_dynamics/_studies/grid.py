"""The points of a grid of parameters."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .. import _checks as checks
from .._experiment.experiment import Model
from .._experiment.paths import domain_of, put


class Grid:
    """Every combination of the values on some axes.

    Static axes change the compiled code, so each combination of them is a *variant* of
    the model. Real axes are arrays that run through one variant's code.
    """

    def __init__(self, model: Model, axes: Mapping[str, Any], argument: str) -> None:
        checks.require_type(argument, axes, Mapping)
        self.model = model
        self.domains = {name: domain_of(model, name, argument) for name in axes}
        self.given = {name: _listed(name, axes[name]) for name in axes}
        self.axes = {
            name: _values(name, self.given[name], self.domains[name]) for name in axes
        }
        self.static = [name for name in axes if self.domains[name] is None]
        self.real = [name for name in axes if name not in self.static]

    @property
    def size(self) -> int:
        return math.prod(len(values) for values in self.axes.values())

    def points(self, names: list[str]) -> Iterator[dict[str, Any]]:
        for values in itertools.product(*(self.axes[name] for name in names)):
            yield dict(zip(names, values, strict=True))

    def variants(self) -> list[Model]:
        """The model at each combination of static values, and the first real ones."""
        first = {name: self.axes[name][0] for name in self.real}
        return [put(self.model, first | choice) for choice in self.points(self.static)]

    def along(self, variant: Model, name: str) -> Iterator[Model]:
        """`variant` at each value of one axis, which validates them."""
        return (put(variant, {name: value}) for value in self.axes[name])

    def at(self, names: list[str], flat: np.ndarray) -> dict[str, np.ndarray]:
        """The values at the points numbered `flat`, with the last name running fastest."""
        shape = [len(self.axes[name]) for name in names]
        indices = np.unravel_index(flat, shape) if names else ()
        return {
            name: self.axes[name][i] for name, i in zip(names, indices, strict=True)
        }


def _listed(name: str, values: Any) -> list[Any]:
    if hasattr(values, "shape"):  # Other libraries' arrays are slow to go through.
        values = np.asanyarray(values)
    return checks.listed(f"The axis {name}", values, empty=False)


def _values(name: str, listed: list[Any], domain: checks.Domain | None) -> Any:
    if domain is not None:
        return checks.real(name, listed, domain, shape=None)
    return [x.item() if getattr(x, "ndim", None) == 0 else x for x in listed]
