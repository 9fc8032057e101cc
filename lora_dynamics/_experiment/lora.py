"""The two-task protocol: train on task A, then adapt to task B."""

from typing import Any

import equinox as eqx
import numpy as np

from .. import _checks as checks
from .._checks import CORRELATION, NON_NEGATIVE
from .._record import choice_field, field_of, integer_field, real_field
from .._state.draw import Draw, initial_D
from .._state.order_parameters import OrderParameters, checked_start, with_adapter
from .._state.teachers import Teachers
from .entries import FreezeUnits, MaskAdapter
from .experiment import Experiment, Model
from .function import Function
from .scheduled import scheduled_field
from .stage import Stage

METHODS = ("lora", "full", "sdgm", "inverse_sdgm", "masked")


class LoRAParams(Model):
    """The two-task problem. The defaults are those of the thesis's chapter 4.

    Sizes and choices are static. Every other number is a float leaf, which can be
    traced, batched and differentiated, and whose change never recompiles. Each rate,
    `beta` and `replay` may be a schedule, which runs anew in each stage; see `Stage`.

    Attributes:
        K, M, rank: The student's units, each teacher's units, and the adapter's rank.
        method: What trains on task B besides its head: D and A (`"lora"`), J
            (`"full"`), A under a mask (`"sdgm"`, `"inverse_sdgm"`), or the rows of J
            that SDGM leaves plastic (`"masked"`).
        adapter_init: LoRA's start: `"zero_D"`, `"cyclic"` or `"random_D"`.
        activation: `"erf"`, `"linear"`, `"relu"` or your own `Activation`.
        similarity: The teachers' overlap V: a number that multiplies I, or [M, M].
        beta: The adapter's strength; the student's rows are J + (β/√rank) DA.
        eta_J, eta_h, eta_A, eta_D: The learning rates. Zero stops learning.
        noise: The standard deviation of the label noise.
        weight_decay: The decay rate of the rows of J that the method trains.
        source_duration, target_duration: The time on each task, in τ = steps/N.
        N, seed, init_std, head_std: The draw of J, the heads and A; see `Draw`.
        frozen_units: How many units a mask protects; by default K − rank.
        v: The teachers' heads [task, M]; by default +1 for A and −1 for B.
        D: LoRA's initial D [K, rank], in place of the one `adapter_init` gives.
        replay: The probability that a step of the target stage shows task A.
        consolidation: The pull of the target stage toward the rows at the switch: a
            number, or one for each unit.
        batch_size: How many inputs each step averages over.
        eta_beta: The learning rate of β, which then starts at `beta`.
        adapter_decay: The weight decay of A, and of D unless that is a mask.
    """

    K: int = eqx.field(default=10, **field_of(Draw, "K"))
    M: int = eqx.field(default=2, **integer_field("M", 1))
    rank: int = eqx.field(default=1, **integer_field("rank", 1))
    method: str = eqx.field(default="lora", **choice_field("method", METHODS))
    adapter_init: str = eqx.field(default="zero_D", **field_of(Draw, "adapter_init"))
    activation: Any = eqx.field(default="erf", **field_of(Experiment, "activation"))
    similarity: Any = eqx.field(
        default=0.5, **real_field("similarity", CORRELATION, shape=None)
    )
    beta: Any = eqx.field(default=1.0, **scheduled_field("beta"))
    eta_J: Any = eqx.field(default=0.9, **field_of(Stage, "eta_J"))
    eta_h: Any = eqx.field(default=0.9, **field_of(Stage, "eta_h"))
    eta_A: Any = eqx.field(default=0.9, **field_of(Stage, "eta_A"))
    eta_D: Any = eqx.field(default=0.9, **field_of(Stage, "eta_D"))
    noise: Any = eqx.field(default=0.0, **field_of(Stage, "noise"))
    weight_decay: Any = eqx.field(default=0.0, **field_of(Stage, "weight_decay"))
    source_duration: Any = eqx.field(
        default=200.0, **real_field("source_duration", NON_NEGATIVE)
    )
    target_duration: Any = eqx.field(
        default=200.0, **real_field("target_duration", NON_NEGATIVE)
    )
    N: Any = eqx.field(default=1000, **field_of(Draw, "N"))
    seed: Any = eqx.field(default=0, **field_of(Draw, "seed"))
    init_std: Any = eqx.field(default=1e-3, **field_of(Draw, "init_std"))
    head_std: Any = eqx.field(default=None, **field_of(Draw, "head_std"))
    frozen_units: int | None = eqx.field(
        default=None, **integer_field("frozen_units", 0, optional=True)
    )
    v: Any = eqx.field(default=None, **real_field("v", shape=None, optional=True))
    D: Any = eqx.field(default=None, **field_of(Draw, "D"))
    replay: Any = eqx.field(default=None, **field_of(Stage, "replay"))
    consolidation: Any = eqx.field(default=None, **field_of(Stage, "consolidation"))
    batch_size: Any = eqx.field(default=None, **field_of(Stage, "batch_size"))
    eta_beta: Any = eqx.field(default=None, **field_of(Stage, "eta_beta"))
    adapter_decay: Any = eqx.field(
        default=None, **real_field("adapter_decay", NON_NEGATIVE, optional=True)
    )

    def __check_init__(self) -> None:
        checks.require_rows(self.K, self.rank, 2 * self.M)
        if self.frozen_units is not None:
            checks.integer("frozen_units", self.frozen_units, 0, self.K)
        self._draw()
        # Building the stages is slow, and only these need their further checks.
        timed = any(isinstance(value, Function) for value in vars(self).values())
        if timed or self.consolidation is not None:
            self.experiment()

    def experiment(self, start: OrderParameters | None = None) -> Experiment:
        """The general form, from `start` if one is given in place of the draw."""
        draw = self._draw()
        if self.method != "lora":
            blank = np.zeros((self.K, self.rank))
            draw = draw.replace(adapter_init="cyclic", D=blank)  # A = 0 and D = 0
        source = Stage(
            self.source_duration,
            eta_J=self.eta_J,
            eta_h=self.eta_h,
            noise=self.noise,
            weight_decay=self.weight_decay,
            batch_size=self.batch_size,
        )
        return Experiment(
            draw if start is None else self._completed(start, draw),
            [source, self._target(source)],
            self.activation,
        )

    def _draw(self) -> Draw:
        return Draw(
            self.K,
            Teachers.pair(self.M, self.similarity, v=self.v),
            self.rank,
            self.adapter_init,
            self.N,
            self.seed,
            self.init_std,
            self.head_std,
            D=self.D,
        )

    def _target(self, source: Stage) -> Stage:
        frozen = self.frozen_units
        if frozen is None:
            frozen = max(self.K - self.rank, 0)
        adapt = {"eta_J": 0, "weight_decay": 0, "eta_A": self.eta_A, "beta": self.beta}
        adapt |= {"eta_beta": self.eta_beta, "decay_A": self.adapter_decay}
        methods: dict[str, dict[str, Any]] = {
            "full": {},
            "masked": {"on_entry": FreezeUnits(frozen)},
            "lora": adapt | {"eta_D": self.eta_D, "decay_D": self.adapter_decay},
            "sdgm": adapt | {"on_entry": MaskAdapter(frozen)},
            "inverse_sdgm": adapt | {"on_entry": MaskAdapter(frozen, inverse=True)},
        }
        changes = {"replay": self.replay, "consolidation": self.consolidation}
        changes |= methods[self.method]
        return source.replace(duration=self.target_duration, task=1, **changes)

    def _completed(self, start: OrderParameters, draw: Draw) -> OrderParameters:
        start = checked_start(start)
        sizes = (start.K, start.M, start.rank or self.rank, start.tasks)
        if sizes != (self.K, self.M, self.rank, 2):
            raise ValueError(
                f"start must have K={self.K}, M={self.M}, rank={self.rank} and 2 tasks, "
                f"as the parameters do; got K={start.K}, M={start.M}, rank={start.rank} "
                f"and {start.tasks}."
            )
        if self.D is not None and self.method == "lora":
            start = start.replace(D=np.zeros((self.K, 0)))
        return with_adapter(start, initial_D(draw))
