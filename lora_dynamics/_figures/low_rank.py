"""Thesis, chapter 4: LoRA against full fine-tuning."""

import numpy as np
from matplotlib.figure import Figure

import lora_dynamics as ld

from .grids import finals
from .recipe import Data, Recipe, panels

SIMILARITIES = (0.1, 0.5, 0.9)
METHODS = {"lora": "LoRA", "full": "full"}


def _errors(quick: bool) -> Data:
    return {
        f"{method}-{V}": ld.solve_lora(ld.LoRAParams(method=method, similarity=V))
        for method in METHODS
        for V in SIMILARITIES
    }


def _draw_errors(data: Data) -> Figure:
    figure, axes = panels(1, 3, sharey=True)
    for ax, V in zip(axes, SIMILARITIES, strict=True):
        for method, label in METHODS.items():
            ld.plot.errors(data[f"{method}-{V}"], ax=ax, label=label)
        ax.set_title(f"$V$ = {V}")
    return figure


def _forgetting(quick: bool) -> Data:
    grid = finals(
        ld.LoRAParams,
        method=list(METHODS),
        target_duration=[0.5, 50, 100, 199],
        similarity=np.linspace(0, 1, 3 if quick else 11).round(2).tolist(),
        seed=range(1 if quick else 6),
    )
    return {"grid": grid}


def _draw_forgetting(data: Data) -> Figure:
    figure, axes = panels(1, 4)
    for ax, delay in zip(axes, data["grid"].target_duration.values, strict=True):
        grid = data["grid"].sel(target_duration=delay)
        ld.plot.against(grid, "similarity", "forgetting", ax=ax)
        ax.set_title(f"{delay:g} after the switch")
    return figure


FIGURES = {
    "lora-errors": Recipe(
        "Thesis 4.1–4.3", "LoRA against full fine-tuning", _errors, _draw_errors
    ),
    "lora-forgetting": Recipe(
        "Thesis 4.4", "forgetting against similarity", _forgetting, _draw_forgetting
    ),
}
