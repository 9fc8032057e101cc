"""A stage as arrays: all that an SGD step, or its average, needs to know."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._inputs.inputs import Inputs, Isotropic
from .._optimizers.optimizer import SGD, Optimizer, Rates
from .._penalties.penalties import Term, terms_of
from .._returns import shaped
from .._state.numbers import with_numbers
from .._state.order_parameters import OrderParameters, State
from .function import Function
from .rounding import as_typed
from .schedule import Schedule
from .stage import DOMAINS, OFF, Stage
from .trees import by_kind, pick, stack


class Lesson(NamedTuple):
    """One task, as the student meets it."""

    head: Float[Array, " task"]
    """One-hot: which of the student's heads answers."""
    teacher: Float[Array, "M basis"]
    """The teacher's rows, as combinations of the basis rows."""
    v: Float[Array, " M"]
    inputs: Inputs = Isotropic()


class Rule(NamedTuple):
    """The numbers of a `Stage`. One that is dear to compute with is None if unused."""

    lesson: Lesson
    duration: Array
    eta_J: Array
    eta_h: Array
    eta_A: Array
    eta_D: Array
    noise: Array
    weight_decay: Array
    decay_A: Array
    decay_D: Array
    batch_size: Array
    eta_beta: Array | None = None
    replay: Array | None = None
    replayed: Lesson | None = None
    penalties: Sequence[Term] = ()
    optimizer: Optimizer = SGD()
    beta_shift: Array | None = None
    """How far its schedule has moved β since the stage began."""
    schedules: dict[str, list[tuple[Array, Schedule]]] | None = None
    """By name, each kind of schedule in the experiment, and 1 if this stage uses it."""

    def rates(self, state: OrderParameters) -> Rates:
        """The learning rates. A number that has none here stands still."""
        plastic = _plastic_A(state)
        numbers = {"D": self.eta_D * plastic[None], "h": jnp.full((1, 1), self.eta_h)}
        if self.eta_beta is not None:
            numbers["beta"] = self.eta_beta
        for name in state.adapter.trained:
            shape = getattr(state.adapter, name).shape
            numbers[f"adapter.{name}"] = jnp.full(shape, self.eta_D)
        rows = state.layout.per_row(self.eta_J * state.plastic, self.eta_A * plastic)
        return self.optimizer.rates(Rates(rows, numbers))

    def decays(self, state: OrderParameters) -> Rates:
        plastic = _plastic_A(state)
        rows = self.weight_decay * state.plastic, self.decay_A * plastic
        return Rates(state.layout.per_row(*rows), {"D": self.decay_D * plastic[None]})

    def shifted(self, state: State) -> State:
        """`state`, with the β that its schedule has reached."""
        if self.beta_shift is None:
            return state
        return with_numbers(state, {"beta": state.beta + self.beta_shift})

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
                domain = DOMAINS[name]
                inside = (now >= domain.low - 1e-6) & (now <= domain.high + 1e-6)
                if name == "beta":
                    now -= schedule.at(jnp.zeros(()), self.duration)
                value = jnp.where(used > 0, jnp.where(inside, now, jnp.nan), value)
            changes[field] = value
        return self._replace(**changes, schedules=None)


def _plastic_A(state: OrderParameters) -> Float[Array, " rank"]:
    adapter, rank = state.adapter, state.rank
    return shaped(adapter, "its plastic rows", adapter.plastic(rank), (rank,))


def lessons(teachers: Float[Array, "rows basis"], v: Float[Array, "task M"]) -> Lesson:
    """The lessons of all tasks, stacked."""
    rows = teachers.reshape(*v.shape, teachers.shape[1])
    return Lesson(jnp.eye(len(v)), rows, jnp.asarray(v))


def rules_of(
    stages: Sequence[Stage],
    start: OrderParameters,
    teachers: Float[Array, "rows basis"],
) -> Rule:
    """The rules of `stages`, stacked."""

    def column(name: str) -> list[Any]:
        return [getattr(stage, name) for stage in stages]

    every_lesson = lessons(teachers, start.v)
    fields: dict[str, Any] = {"lesson": pick(every_lesson, np.array(column("task")))}
    schedules = {}
    # By name, so that a field of `Stage` with no place in `Rule` is an error.
    for name in (name for name in DOMAINS if name != "consolidation"):
        values = column(name)
        if kinds := by_kind([[x] if isinstance(x, Schedule) else [] for x in values]):
            schedules[name] = kinds
        unused = name in Rule._field_defaults and all(x is None for x in values)
        if name != "beta" and not unused:
            constants = (
                OFF.get(name, 0.0) if x is None or isinstance(x, Schedule) else x
                for x in values
            )
            fields[name] = jnp.stack([jnp.asarray(x, float) for x in constants])
    if "replay" in fields:
        fields["replayed"] = pick(every_lesson, np.array(column("replay_task")))
    if "beta" in schedules:
        fields["beta_shift"] = jnp.zeros(len(stages))
    return Rule(
        **fields,
        penalties=terms_of(by_kind(column("all_penalties")), start, teachers),
        optimizer=stack([each or SGD() for each in column("optimizer")]),
        schedules=schedules,
    )
