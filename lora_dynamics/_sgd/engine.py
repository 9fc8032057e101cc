"""The state of a run, and what an engine must do with it."""

import abc
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._activations.activation import Activation
from .._adapters.adapter import Adapter
from .._adapters.lora import LoRA
from .._experiment.rule import Lesson
from .._state.layout import Layout
from .._state.order_parameters import OrderParameters, State
from .network import answer
from .randomness import Key


class Weights(NamedTuple):
    """`OrderParameters`, with the rows W in place of their overlaps."""

    W: Float[Array, "*runs n width"]
    D: Float[Array, "*runs K rank"]
    h: Float[Array, "*runs task K"]
    v: Float[Array, "*runs task M"]
    beta: Float[Array, "*runs"]
    plastic: Float[Array, "*runs K"]
    adapter: Adapter = LoRA()

    @property
    def layout(self) -> Layout:
        rows = Layout(*self.D.shape[-2:], *self.v.shape[-2:])
        return rows._replace(anchor_rows=self.W.shape[-2] - rows.size)

    def overlaps(self, N: Array, form: type[State] = OrderParameters) -> State:
        return form(self.W @ self.W.mT / N, *self[1:-1], adapter=self.adapter)

    @classmethod
    def of(cls, W: Array, state: OrderParameters) -> "Weights":
        return cls(W, *(getattr(state, name) for name in cls._fields[1:]))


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
