"""What can happen to the student when a stage begins.

An entry describes its effect once, as a `Change`. The theory applies that to overlaps
and the simulation to weights.
"""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .. import _checks as checks
from .._record import Record, choice_field, integer_field, real_field
from .._state.draw import cyclic_mask
from .._state.order_parameters import OrderParameters


class Change(NamedTuple):
    """[J; A] ← mix [J; A] + fresh × standard normal rows, and new values of the rest."""

    mix: Float[Array, "K+rank K+rank"] | None = None
    fresh: Float[Array, " K+rank"] | None = None
    updates: dict[str, Array] = {}  # noqa: RUF012
    drawn: dict[str, Array] | None = None
    """If given, A is wholly fresh, and the theory draws the overlaps that it has by
    chance, with this `N` and `seed` in place of the start's."""


class Entry(Record):
    @abc.abstractmethod
    def change(self, state: OrderParameters) -> Change: ...

    def check(self, K: int, rank: int, tasks: int) -> None:
        """Raise if this entry makes no sense for a student of these sizes."""


class SetBeta(Entry):
    beta: Array

    def change(self, state: OrderParameters) -> Change:
        return Change(updates={"beta": self.beta})


class Perturb(Entry):
    """J ← J + std·P with P standard normal; `renormalise` keeps each row's norm."""

    std: Any = eqx.field(**real_field("std", checks.NON_NEGATIVE))
    renormalise: bool = eqx.field(
        default=True, **choice_field("renormalise", (False, True))
    )

    def change(self, state: OrderParameters) -> Change:
        scale = jnp.ones(state.K)
        if self.renormalise:
            norms = jnp.diag(state.Q)
            length = jnp.sqrt(jnp.where(norms > 0, norms, 1))
            scale = jnp.where(norms > 0, length / jnp.hypot(length, self.std), 0)
        return Change(
            mix=jnp.diag(jnp.pad(scale, (0, state.rank), constant_values=1)),
            fresh=jnp.pad(self.std * scale, (0, state.rank)),
        )


class MergeAdapter(Entry):
    """J ← J + γDA and A ← 0, which changes no error. D stays as it is."""

    def change(self, state: OrderParameters) -> Change:
        rows = state.student[:, : state.K + state.rank]
        return Change(mix=jnp.pad(rows, [(0, state.rank), (0, 0)]))


class NewAdapter(Entry):
    """Discard the adapter for the given `D`, and A ← std·P + `overlap` J.

    P is standard normal. The theory draws its overlaps with J and the teachers, of order
    1/√N, and these are what an adapter with D = 0 learns from. An `overlap` [rank, K]
    takes their place, and leaves P orthogonal to all else.

    Attributes:
        N, seed: Those of that draw. By default they are the `Draw`'s, or 1000 and 0 after
            given order parameters. A simulation draws real rows, and needs neither.
    """

    D: Any = eqx.field(**real_field("D", shape=None))
    std: Any = eqx.field(default=0, **real_field("std", checks.NON_NEGATIVE))
    overlap: Any = eqx.field(
        default=None, **real_field("overlap", shape=None, optional=True)
    )
    N: Any = eqx.field(default=None, **real_field("N", checks.COUNT, optional=True))
    seed: Any = eqx.field(
        default=None, **real_field("seed", checks.SEED, optional=True)
    )

    def check(self, K: int, rank: int, tasks: int) -> None:
        checks.require_shape("D", self.D, (K, checks.integer("rank", rank, 1)))
        if self.overlap is not None:
            checks.require_shape("overlap", self.overlap, (rank, K))

    def change(self, state: OrderParameters) -> Change:
        K, rank = state.K, state.rank
        overlap = jnp.zeros((rank, K)) if self.overlap is None else self.overlap
        own = {"N": self.N, "seed": self.seed}
        drawn = {name: value for name, value in own.items() if value is not None}
        return Change(
            mix=jnp.pad(jnp.concatenate([jnp.eye(K), overlap]), [(0, 0), (0, rank)]),
            fresh=jnp.pad(jnp.full(rank, self.std), (K, 0)),
            updates={"D": self.D},
            drawn=drawn if self.overlap is None else None,
        )


class _UnitChoice(Entry):
    frozen_units: int = eqx.field(**integer_field("frozen_units", 0))
    task: int = eqx.field(default=0, **integer_field("task", 0))
    inverse: bool = eqx.field(default=False, **choice_field("inverse", (False, True)))

    def check(self, K: int, rank: int, tasks: int) -> None:
        checks.integer("frozen_units", self.frozen_units, 0, K)
        checks.integer("task", self.task, 0, tasks - 1)

    def plastic(self, state: OrderParameters) -> Float[Array, " K"]:
        size = jnp.abs(state.h[self.task])
        place = jnp.argsort(jnp.argsort(size if self.inverse else -size))
        return (place >= self.frozen_units).astype(size.dtype)


class FreezeUnits(_UnitChoice):
    """Stop the rows of J whose head on `task` is largest (smallest, if `inverse`).

    They stay frozen until the next `FreezeUnits`; `FreezeUnits(0)` frees them all.
    """

    def change(self, state: OrderParameters) -> Change:
        return Change(updates={"plastic": self.plastic(state)})


class MaskAdapter(_UnitChoice):
    """SDGM: A ← 0, and D ← a 0/1 mask that spares the units `FreezeUnits` would stop.

    The other units take the rows of A in turn. Leave `eta_D` at 0 to keep the mask.
    """

    def check(self, K: int, rank: int, tasks: int) -> None:
        checks.integer("rank", rank, 1)
        super().check(K, rank, tasks)

    def change(self, state: OrderParameters) -> Change:
        return Change(
            mix=jnp.diag(jnp.pad(jnp.ones(state.K), (0, state.rank))),
            updates={"D": cyclic_mask(self.plastic(state), state.rank)},
        )
