"""The two-task protocol, carried on through any number of tasks."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from .. import _checks as checks
from .._entries.entry import Entry
from .._entries.renewal import MergeAdapter, NewAdapter
from .._state.bartlett import normals
from .._state.draw import Draw, initial_D, seed_key
from .._state.teachers import Teachers
from .experiment import Experiment
from .lora import LoRAParams


def sequence(
    params: LoRAParams,
    teachers: Teachers,
    order: Sequence[int],
    *,
    adapter: str = "keep",
) -> Experiment:
    """Train on task `order[0]` as on the source, and on each later one as on the target.

    Args:
        params: The student, the method, the rates and the durations.
        teachers: All the tasks, usually from `Teachers.many`. They take the place of the
            parameters' `M`, `similarity` and `v`.
        order: The tasks in turn; a task may return. `replay` shows the first.
        adapter: Between two later tasks, `"keep"` goes on training the adapter,
            `"merge"` adds it to J and begins a new one, and `"replace"` discards it for
            a new one. Each new mask, and the `"masked"` method, spares the units that
            matter to the task before.
    """
    checks.require_type("params", params, LoRAParams)
    checks.require_type("teachers", teachers, Teachers)
    adapter = checks.choice("adapter", adapter, ("keep", "merge", "replace"))
    order = [
        checks.integer("Each task in order", task, 0, len(teachers.v) - 1)
        for task in checks.listed("order", order, empty=False)
    ]

    two_tasks = params.experiment()
    source, target = two_tasks.stages
    assert isinstance(two_tasks.start, Draw)
    draw = two_tasks.start.replace(teachers=teachers)
    stages = [source.replace(task=order[0])]
    for index in range(1, len(order)):
        entries = [entry.replace(task=order[index - 1]) for entry in target.on_entry]
        if index > 1 and target.beta is not None:
            renewal = entries or [_new_adapter(draw, index)]
            entries = {
                "keep": [],
                "merge": [MergeAdapter(), *renewal],
                "replace": renewal,
            }[adapter]
        stage = target.replace(
            task=order[index], replay_task=order[0], on_entry=entries
        )
        if index > 1 and adapter == "keep" and params.eta_beta is not None:
            stage = stage.replace(beta=None)  # What has been learnt of β is kept too.
        stages.append(stage)
    return two_tasks.replace(start=draw, stages=stages)


def _new_adapter(draw: Draw, stage: int) -> Entry:
    std = draw.init_std if draw.adapter_init == "zero_D" else 0.0
    key = jax.random.fold_in(seed_key(draw.seed), stage)
    chance = (
        normals(key, draw.rank * draw.K).reshape(-1, draw.K) * std / jnp.sqrt(draw.N)
    )
    return NewAdapter(initial_D(draw), std, chance)
