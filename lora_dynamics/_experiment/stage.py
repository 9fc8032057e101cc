"""One stretch of training."""

import dataclasses
from typing import Any

import equinox as eqx

from .._checks import COUNT, NON_NEGATIVE, PROBABILITY, require_type
from .._record import Record, integer_field, real_field
from .entries import Entry
from .function import Function, require_within
from .scheduled import scheduled_field


def _entries(value: Any) -> tuple[Entry, ...]:
    entries = tuple(value) if isinstance(value, list | tuple) else (value,)
    for entry in entries:
        require_type("on_entry", entry, Entry)
    return entries


class Stage(Record):
    """Online SGD on one task. Whatever has no rate is frozen.

    Each rate, `beta` and `replay` may be a schedule: a `Curve`, or a JAX function of τ
    since the start of the stage. An option left as None is not compiled in.

    Attributes:
        duration: The length in τ = steps/N. It may be zero.
        task: The index of the teacher that is shown, and of the head that trains.
        eta_J, eta_h, eta_A, eta_D: The learning rates.
        beta: The adapter's strength from this stage on. None keeps it as it is; an
            experiment starts with 0, which switches the adapter off.
        noise: The standard deviation of the label noise.
        weight_decay: The decay rate of the plastic rows of J, whatever `eta_J` is.
        on_entry: What happens to the student first: an entry, or a list of them.
        replay, replay_task: The probability that a step shows `replay_task` instead.
        consolidation: λ in the penalty Σ λ_i |row i − its value on entry|²/2N on the
            rows J + γDA: a number, or one for each unit.
        batch_size: How many inputs each step averages over.
        eta_beta: The learning rate of β.
        decay_A, decay_D: The weight decay of the adapter's two factors.
    """

    duration: Any = eqx.field(**real_field("duration", NON_NEGATIVE))
    task: int = eqx.field(default=0, **integer_field("task", 0))
    eta_J: Any = eqx.field(default=0, **scheduled_field("eta_J", NON_NEGATIVE))
    eta_h: Any = eqx.field(default=0, **scheduled_field("eta_h", NON_NEGATIVE))
    eta_A: Any = eqx.field(default=0, **scheduled_field("eta_A", NON_NEGATIVE))
    eta_D: Any = eqx.field(default=0, **scheduled_field("eta_D", NON_NEGATIVE))
    beta: Any = eqx.field(default=None, **scheduled_field("beta", optional=True))
    noise: Any = eqx.field(default=0, **real_field("noise", NON_NEGATIVE))
    weight_decay: Any = eqx.field(default=0, **real_field("weight_decay", NON_NEGATIVE))
    on_entry: Any = eqx.field(default=(), converter=_entries)
    replay: Any = eqx.field(
        default=None, **scheduled_field("replay", PROBABILITY, optional=True)
    )
    replay_task: int = eqx.field(default=0, **integer_field("replay_task", 0))
    consolidation: Any = eqx.field(
        default=None, **real_field("consolidation", NON_NEGATIVE, None, optional=True)
    )
    batch_size: Any = eqx.field(
        default=None, **real_field("batch_size", COUNT, optional=True)
    )
    eta_beta: Any = eqx.field(
        default=None, **scheduled_field("eta_beta", NON_NEGATIVE, optional=True)
    )
    decay_A: Any = eqx.field(
        default=None, **real_field("decay_A", NON_NEGATIVE, optional=True)
    )
    decay_D: Any = eqx.field(
        default=None, **real_field("decay_D", NON_NEGATIVE, optional=True)
    )

    def __check_init__(self) -> None:
        for field in dataclasses.fields(self):
            if isinstance(value := getattr(self, field.name), Function):
                require_within(
                    field.name, value, field.metadata["domain"], self.duration
                )


OFF = {
    **dict.fromkeys(["replay", "consolidation", "eta_beta"], 0.0),
    **dict.fromkeys(["decay_A", "decay_D", "adapter_decay"], 0.0),
    "batch_size": 1.0,
}
"""For each option, the value that does what None does."""
