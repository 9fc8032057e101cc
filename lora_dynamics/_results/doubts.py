"""Reasons to doubt a run that succeeded, and the warning of them."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._activations.symmetric import diagonal
from .._adapters.lora import LoRA
from .._backend import Accuracy, of_all_lanes
from .._experiment.schedule import Schedule
from .._experiment.stage import Stage
from .._state.order_parameters import OrderParameters
from .._status import Doubt

# The growth of a row after which float64 has lost the digits that it started with: of
# its overlaps with the teachers, and of its squared distance from a like unit.
_MOST_GROWTH, _MOST_GROWTH_ALIKE = 1e9, 2e6


def idle_adapter(
    stages: Sequence[Stage], ends: OrderParameters, step: Array | float = 0.0
) -> Int[Array, ""]:
    """Whether a stage longer than a `step` trains LoRA, and leaves it no effect."""
    if type(ends.adapter) is not LoRA:
        return jnp.array(0)

    def column(name: str) -> Array:
        values = (getattr(stage, name) for stage in stages)
        return jnp.stack([1.0 if isinstance(x, Schedule) else x for x in values])

    trains = (column("duration") > step) & (column("eta_A") + column("eta_D") > 0)
    empty = (ends.D == 0).all(axis=(1, 2)) | (ends.Phi == 0).all(axis=(1, 2))
    # A beta of zero that was asked for is a point of a sweep, and no oversight.
    forgotten = np.cumsum([stage.beta is not None for stage in stages]) == 0
    idle = trains & jnp.where(ends.beta == 0, forgotten, empty)
    return jnp.where(idle.any(), int(Doubt.IDLE_ADAPTER), 0)


def tiny_start(
    entered: OrderParameters, ends: OrderParameters, accuracy: Accuracy, ok: Array
) -> Int[Array, ""]:
    """Whether a row grows from a size that the tolerance or rounding cannot resolve."""
    size = _sizes(entered)
    # Rounding can give like units a negative distance, whose growth fails the solve.
    reached = jnp.where(ok, jax.lax.cummax(_sizes(ends), reverse=True), 1)
    unresolved = accuracy.atol > 20 * jnp.maximum(accuracy.rtol, 1e-6) * size

    h = jnp.abs(entered.h)
    same = jnp.isclose(h[..., None], h[..., None, :], 1e-3, 0)
    alike = ((same.sum(axis=3) > 1) & (h > 0)).any(axis=1)
    alike = jnp.pad(alike, [(0, 0), (0, ends.rank)])
    most = jnp.where(
        unresolved, 100, jnp.where(alike, _MOST_GROWTH_ALIKE, _MOST_GROWTH)
    )
    lost = (size > 0) & (reached > most * size) & (reached > 1e-3)
    lost = lost.any() | (ok & _twins_part(entered, ends))
    return jnp.where(lost, int(Doubt.TINY_START), 0)


def _twins_part(entered: OrderParameters, ends: OrderParameters) -> Array:
    """Whether units that nothing tells apart have parted, as only rounding makes them."""

    def distances(Q: Array) -> Array:
        norms = jax.vmap(diagonal)(Q)
        return jnp.abs(norms[..., None] + norms[:, None] - 2 * Q)

    own = jnp.concatenate([entered.D, entered.h.mT, entered.plastic[..., None]], axis=2)
    same = jnp.isclose(own[:, :, None], own[:, None], 1e-12, 0).all(axis=3)
    twins = same & (distances(entered.Q) <= 1e-15 * entered.Q)
    return (twins & (distances(ends.Q) > 1e-8 * (1 + jnp.abs(ends.Q)))).any()


def _sizes(states: OrderParameters) -> Float[Array, "stage K+rank"]:
    own, teachers = states.layout.own, states.layout.teachers
    lengths = jnp.sqrt(jnp.abs(jax.vmap(diagonal)(states.gram)[:, own]))
    # A length's square may have underflowed, and an adapter may start from either factor.
    overlaps = jnp.abs(states.gram[:, own, teachers]).max(axis=2)
    columns = jnp.pad(jnp.abs(states.D).max(axis=1), [(0, 0), (states.K, 0)])
    return jnp.maximum(jnp.maximum(lengths, overlaps), columns)


def combined(doubts: Any) -> Int[Array, ""]:
    """All the bits that are set anywhere in `doubts`."""
    return jnp.bitwise_or.reduce(jnp.ravel(doubts))


def warn_of(doubts: Any, stacklevel: int) -> None:
    if doubt := Doubt(int(np.bitwise_or.reduce(doubts, axis=None))):
        warnings.warn(doubt.message, stacklevel=stacklevel + 1)


def warn_when_run(doubts: Array) -> None:
    """Under `jit`, `grad` or `vmap`, once for a whole batch."""
    jax.debug.callback(partial(warn_of, stacklevel=1), of_all_lanes(doubts))
