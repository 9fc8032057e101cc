"""Which stages the points of a sweep have in common."""

from collections.abc import Hashable, Iterable

import jax
import numpy as np

from .._experiment.experiment import Experiment
from .._state.draw import Draw


def fingerprint(experiment: Experiment, stages: int) -> Hashable:
    """Equal for two experiments only if their first `stages` stages run alike."""
    start, first = experiment.start, experiment.stages[:stages]
    leaves = jax.tree.leaves((start, first))
    if isinstance(start, Draw):
        # The draw is in a basis of the teachers' span, so later teachers play no part.
        seen = (
            1 + max(max(stage.task, stage.replay_task) for stage in first)
        ) * start.M
        gram = start.teachers.gram
        leaves = [leaf[:seen, :seen] if leaf is gram else leaf for leaf in leaves]
    numbers = tuple((np.shape(leaf), np.asarray(leaf).tobytes()) for leaf in leaves)
    return experiment.activation, jax.tree.structure((start, first)), numbers


def common_stages(experiments: Iterable[Experiment]) -> int:
    """How many leading stages all of `experiments` share, the last stage aside."""
    first, *others = experiments
    for count in range(1, len(first.stages)):
        own = fingerprint(first, count)
        if any(fingerprint(other, count) != own for other in others):
            return count - 1
    return len(first.stages) - 1
