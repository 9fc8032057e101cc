"""The general description of a run."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .. import _checks as checks
from .._integrals.named import checked_activation
from .._record import Record
from .._state.draw import Draw, count_rows, drawn_state, require_dimensions, seed_key
from .._state.gram import lower_factor
from .._state.order_parameters import OrderParameters, checked_start, with_adapter
from .entries import NewAdapter
from .stage import Stage


class Model(Record):
    """Whatever can be run: an `Experiment`, or a preset that makes one."""

    @abc.abstractmethod
    def experiment(self, start: OrderParameters | None = None) -> "Experiment":
        """The general form, from `start` if one is given."""


def _start(value: Any) -> Draw | OrderParameters:
    checks.require_type("start", value, Draw, OrderParameters)
    if isinstance(value, Draw):
        return value
    checked = checked_start(value)
    # Numbers stay as they were given, since a sweep's folder is known by their hash.
    alike = jax.tree.structure(value) == jax.tree.structure(checked)
    return value if alike else checked


def _stages(value: Any) -> tuple[Stage, ...]:
    checks.require_type("stages", value, list, tuple)
    if not value:
        raise ValueError("stages must hold at least one Stage, got none.")
    for index, stage in enumerate(value):
        checks.require_type(f"stages[{index}]", stage, Stage)
    return tuple(value)


class Experiment(Model):
    """A start, and the stages that follow it one after another.

    Attributes:
        start: A `Draw`, or given `OrderParameters`.
        stages: A list of `Stage`.
        activation: `"erf"`, `"linear"`, `"relu"` or your own `Activation`, for the student
            and the teachers alike.
    """

    start: Draw | OrderParameters = eqx.field(converter=_start)
    stages: Any = eqx.field(converter=_stages)
    activation: Any = eqx.field(
        default="erf", static=True, converter=checked_activation
    )

    def __check_init__(self) -> None:
        start = self.start
        for index, stage in enumerate(self.stages):
            checks.integer(f"stages[{index}].task", stage.task, 0, start.tasks - 1)
            checks.integer(
                f"stages[{index}].replay_task", stage.replay_task, 0, start.tasks - 1
            )
            if stage.consolidation is not None and stage.consolidation.ndim:
                checks.require_shape("consolidation", stage.consolidation, (start.K,))
            for name in ("eta_A", "eta_D", "eta_beta") if start.rank == 0 else ():
                rate = getattr(stage, name)
                if not checks.is_traced(rate) and rate:
                    raise ValueError(
                        f"stages[{index}].{name} is {rate}, but the start has no "
                        "adapter: give it a rank, or the adapter's blocks."
                    )
            for entry in stage.on_entry:
                entry.check(start.K, start.rank, start.tasks)
                if isinstance(entry, NewAdapter) and entry.N is not None:
                    require_dimensions(entry.N, count_rows(start))

    def experiment(self, start: OrderParameters | None = None) -> "Experiment":
        return self if start is None else self.replace(start=start)


def initial_state(
    start: Draw | OrderParameters, key: PRNGKeyArray | None = None
) -> tuple[OrderParameters, Float[Array, "rows rows"]]:
    """The start in a basis of the teachers' span, and the teachers in that basis.

    Task A's teacher is made of the first basis rows alone, so a stage on task A is the
    same at every similarity.
    """
    if isinstance(start, Draw):
        state = drawn_state(start, seed_key(start.seed) if key is None else key)
        return state, lower_factor(start.teachers.gram)
    floats = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), start)
    state = with_adapter(floats, jnp.zeros((start.K, start.rank)))
    return state, jnp.eye(state.v.size)
