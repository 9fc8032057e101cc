"""One stretch of training."""

from typing import Any

import equinox as eqx

from .._checks import NON_NEGATIVE, require_type
from .._record import Record, integer_field, real_field
from .entries import Entry


def _entries(value: Any) -> tuple[Entry, ...]:
    entries = tuple(value) if isinstance(value, list | tuple) else (value,)
    for entry in entries:
        require_type("on_entry", entry, Entry)
    return entries


class Stage(Record):
    """Online SGD on one task. Whatever has no rate is frozen.

    Attributes:
        duration: The length in τ = steps/N. It may be zero.
        task: The index of the teacher that is shown, and of the head that trains.
        eta_J, eta_h, eta_A, eta_D: The learning rates.
        beta: The adapter's strength from this stage on. None keeps it as it is; an
            experiment starts with 0, which switches the adapter off.
        noise: The standard deviation of the label noise.
        weight_decay: The decay rate of the plastic rows of J, whatever `eta_J` is.
        on_entry: What happens to the student first: an entry, or a list of them.
    """

    duration: Any = eqx.field(**real_field("duration", NON_NEGATIVE))
    task: int = eqx.field(default=0, **integer_field("task", 0))
    eta_J: Any = eqx.field(default=0, **real_field("eta_J", NON_NEGATIVE))
    eta_h: Any = eqx.field(default=0, **real_field("eta_h", NON_NEGATIVE))
    eta_A: Any = eqx.field(default=0, **real_field("eta_A", NON_NEGATIVE))
    eta_D: Any = eqx.field(default=0, **real_field("eta_D", NON_NEGATIVE))
    beta: Any = eqx.field(default=None, **real_field("beta", optional=True))
    noise: Any = eqx.field(default=0, **real_field("noise", NON_NEGATIVE))
    weight_decay: Any = eqx.field(default=0, **real_field("weight_decay", NON_NEGATIVE))
    on_entry: Any = eqx.field(default=(), converter=_entries)
