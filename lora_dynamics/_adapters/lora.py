"""LoRA."""

from typing import TYPE_CHECKING

from jaxtyping import Array

from .adapter import Adapter

if TYPE_CHECKING:
    from .._state.order_parameters import OrderParameters


class LoRA(Adapter):
    """The default adapter: J + γDA, with γ = β/√rank."""

    def __call__(self, state: "OrderParameters", J: Array, A: Array) -> Array:
        return J + (state.gamma * state.D) @ A
