"""Every figure, by name."""

from . import low_rank
from .recipe import Recipe

FIGURES: dict[str, Recipe] = {
    **low_rank.FIGURES,
}
