"""The state of a run, and what an engine must do with it."""

import abc
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._experiment.rule import Lesson
from .._integrals.activation import Activation
from .._state.order_parameters import OrderParameters
from .._state.overlaps import adapter_scale
from .network import Readout, answer
from .randomness import Key


class Weights(NamedTuple):
    """`OrderParameters`, with rows W = [J; A; teachers] in place of their overlaps."""

    W: Float[Array, "*runs n width"]
    D: Float[Array, "*runs K rank"]
    h: Float[Array, "*runs task K"]
    v: Float[Array, "*runs task M"]
    beta: Float[Array, "*runs"]
    plastic: Float[Array, "*runs K"]

    def overlaps(self, N: Array) -> OrderParameters:
        return OrderParameters(self.W @ self.W.mT / N, *self[1:])

    def readout(self) -> Readout:
        """That of a batch of runs, with the runs last."""
        gamma = adapter_scale(self.beta, self.D.shape[-1])
        return Readout(jnp.moveaxis(self.D, 0, -1), jnp.moveaxis(self.h, 0, -1), gamma)

    def with_readout(self, readout: Readout, learnt_beta: bool) -> "Weights":
        D, h = jnp.moveaxis(readout.D, -1, 0), jnp.moveaxis(readout.h, -1, 0)
        beta = readout.gamma / adapter_scale(1, D.shape[-1])
        return self._replace(D=D, h=h, beta=beta if learnt_beta else self.beta)


class Engine(eqx.Module):
    """The coordinates in which one run holds its rows and meets its inputs."""

    N: Array
    steps: int = eqx.field(static=True, kw_only=True)
    """How many steps make a block, whose inputs are drawn at once."""
    batch_size: int = eqx.field(static=True, kw_only=True, default=1)

    @property
    def block(self) -> int:
        """How many inputs a block has."""
        return self.steps * self.batch_size

    @abc.abstractmethod
    def place(self, factor: Float[Array, "n n"], teachers: int, key: Key) -> Array:
        """Rows W with WWᵀ/N = factor factorᵀ, of which the last are the teachers'."""

    @abc.abstractmethod
    def gaussians(self, key: Key, count: int, W: Array) -> Float[Array, "count wider"]:
        """Fresh standard normal vectors. They may have coordinates that W lacks."""

    def compact(self, W: Array, teachers: int) -> Array:
        """W in its usual width again, after such vectors were added to it."""
        return W

    def inputs(self, key: Key, W: Array) -> Float[Array, "block wider"]:
        return self.gaussians(key, self.block, W)

    def labels(
        self,
        key: Key,
        fields: Float[Array, "basis block"],
        lesson: Lesson,
        g: Activation,
    ) -> Float[Array, " block"]:
        """The labels of `inputs(key)`, on which the teachers' rows have `fields`."""
        return answer(lesson.v[:, None], g(lesson.teacher @ fields))


def widened(W: Array, vectors: Array) -> Array:
    return jnp.pad(W, [(0, 0), (0, vectors.shape[1] - W.shape[1])])
