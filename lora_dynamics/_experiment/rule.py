"""A stage as arrays: all that an SGD step, or its average, needs to know."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .function import Function
from .rounding import as_typed
from .schedule import Schedule
from .stage import OFF, Stage
from .trees import pick, stack

_DOMAINS = {f.name: f.metadata.get("domain") for f in dataclasses.fields(Stage)}


class Lesson(NamedTuple):
    """One task, as the student meets it."""

    head: Float[Array, " task"]
    """One-hot: which of the student's heads answers."""
    teacher: Float[Array, "M basis"]
    """The teacher's rows, as combinations of the basis rows."""
    v: Float[Array, " M"]


class Rule(NamedTuple):
    """The numbers of a `Stage`. An option that no stage uses is None."""

    lesson: Lesson
    duration: Array
    eta_J: Array
    eta_h: Array
    eta_A: Array
    eta_D: Array
    noise: Array
    weight_decay: Array
    replay: Array | None = None
    consolidation: Float[Array, " K"] | None = None
    batch_size: Array | None = None
    eta_beta: Array | None = None
    decay_A: Array | None = None
    decay_D: Array | None = None
    beta_shift: Array | None = None
    """How far its schedule has moved β since the stage began."""
    replayed: Lesson | None = None
    schedules: dict[str, list[tuple[Array, Schedule]]] | None = None
    """By name, each kind of schedule in the experiment, and 1 if this stage uses it."""

    @property
    def functions(self) -> list[tuple[Array, Function]]:
        """The functions of time among the schedules."""
        every = (each for kinds in (self.schedules or {}).values() for each in kinds)
        return [(used, x) for used, x in every if isinstance(x, Function)]

    def at(self, fraction: Array, taus: Sequence[Array] | None = None) -> "Rule":
        """The constants that hold at `fraction` of the stage.

        `taus` has a time for each of `functions`, which says on which side of a jump.
        """
        if taus is None and self.functions:
            taus = [as_typed(fraction * self.duration)] * len(self.functions)
        changes: dict[str, Any] = {}
        times = iter(taus or ())
        for name, kinds in (self.schedules or {}).items():
            field = "beta_shift" if name == "beta" else name
            value = getattr(self, field)
            for used, schedule in kinds:
                if isinstance(schedule, Function):
                    now = schedule(jnp.where(used > 0, next(times), 0))
                else:
                    now = schedule.at(used * fraction, self.duration)
                # A curve stays in its domain, but for rounding; a function may not.
                domain = _DOMAINS[name]
                inside = (now >= domain.low - 1e-6) & (now <= domain.high + 1e-6)  # pyright: ignore[reportOptionalMemberAccess]
                if name == "beta":
                    now -= schedule.at(jnp.zeros(()), self.duration)
                value = jnp.where(used > 0, jnp.where(inside, now, jnp.nan), value)
            changes[field] = value
        return self._replace(**changes, schedules=None)


def lessons(teachers: Float[Array, "rows basis"], v: Float[Array, "task M"]) -> Lesson:
    """The lessons of all tasks, stacked."""
    rows = teachers.reshape(*v.shape, teachers.shape[1])
    return Lesson(jnp.eye(len(v)), rows, jnp.asarray(v))


def rules_of(stages: Sequence[Stage], every_lesson: Lesson, K: int) -> Rule:
    """The rules of `stages`, stacked."""

    def column(name: str) -> list[Any]:
        return [getattr(stage, name) for stage in stages]

    fields: dict[str, Any] = {"lesson": pick(every_lesson, np.array(column("task")))}
    schedules = {}
    for name in (name for name in _DOMAINS if name in Rule._fields or name == "beta"):
        values = column(name)
        if kinds := _kinds(values):
            schedules[name] = kinds
        if name != "beta" and any(value is not None for value in values):
            shape = (K,) if name == "consolidation" else ()
            constants = (
                OFF.get(name, 0.0) if x is None or isinstance(x, Schedule) else x
                for x in values
            )
            fields[name] = jnp.stack([jnp.full(shape, x, float) for x in constants])
    if "replay" in fields:
        fields["replayed"] = pick(every_lesson, np.array(column("replay_task")))
    if "beta" in schedules:
        fields["beta_shift"] = jnp.zeros(len(stages))
    return Rule(**fields, schedules=schedules)


def _kinds(values: list[Any]) -> list[tuple[Array, Schedule]]:
    """Schedules that differ only in their numbers, stacked, and who uses each stack."""
    kinds = [
        (jax.tree.structure(x), *map(jnp.shape, jax.tree.leaves(x)))
        if isinstance(x, Schedule)
        else None
        for x in values
    ]
    stacks = []
    for kind in dict.fromkeys(kind for kind in kinds if kind):
        used, spare = [each == kind for each in kinds], values[kinds.index(kind)]
        members = [x if own else spare for x, own in zip(values, used, strict=True)]
        stacks.append((jnp.array(used, float), stack(members)))
    return stacks
