"""Consolidation, which the keyword `consolidation=` builds."""

import functools

import jax.numpy as jnp
from jaxtyping import Array

from .. import _checks as checks
from .._state.layout import Layout
from .._state.order_parameters import OrderParameters
from .penalty import Anchored, Penalty


class Consolidation(Penalty):
    """Σ λ_i |w_i − w_i*|²/2N: a pull of the student's rows toward where they began."""

    strength: Array
    reads_teachers = False

    def check(self, sizes: Layout) -> None:
        if self.strength.ndim:
            checks.require_shape("consolidation", self.strength, (sizes.K,))

    def anchors(self, state: OrderParameters) -> Array:
        return state.student

    def __call__(self, state: Anchored) -> Array:
        gaps = state.student - state.anchors
        return jnp.sum(self.strength * jnp.sum((gaps @ state.gram) * gaps, axis=1)) / 2

    def stiffness(self, state: Anchored) -> Array:
        return functools.reduce(jnp.maximum, jnp.ravel(self.strength))
