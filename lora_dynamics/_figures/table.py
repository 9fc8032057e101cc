"""Every figure, by name."""

from . import (
    follow_up,
    learnt_beta,
    linear,
    low_rank,
    one_task,
    tuned_protocol,
    two_tasks,
)
from .recipe import Recipe

FIGURES: dict[str, Recipe] = {
    **one_task.FIGURES,
    **two_tasks.FIGURES,
    **low_rank.FIGURES,
    **follow_up.FIGURES,
    **learnt_beta.FIGURES,
    **tuned_protocol.FIGURES,
    **linear.FIGURES,
}
