"""Every figure, by name."""

from . import follow_up, linear, low_rank, one_task, two_tasks
from .recipe import Recipe

FIGURES: dict[str, Recipe] = {
    **one_task.FIGURES,
    **two_tasks.FIGURES,
    **low_rank.FIGURES,
    **follow_up.FIGURES,
    **linear.FIGURES,
}
