"""Does a learnt or scheduled β forget less than the best constant, at equal error on B?"""

import numpy as np
import xarray
from matplotlib.figure import Figure

import lora_dynamics as ld

from .recipe import Data, Recipe, panels

_KINDS = ("constant", "learnt", "scheduled")
_RATES_OF_BETA = (0.1, 1)
_SLACK = 1.05
"""The target for ε_B, as a multiple of its final value at β = 1."""


def _best_beta(params: ld.LoRAParams, target: float, count: int) -> ld.LoRAParams:
    """The start of β that forgets least and meets `target`, by three nested scans."""
    betas, best = np.geomspace(0.05, 4, count), params
    least = np.inf
    for _ in range(3):
        grid = ld.sweep(params, {"beta": betas}, progress=False).isel(tau=-1)
        forgetting = np.where(grid.error[:, 1] <= target, grid.forgetting, np.inf)
        if forgetting.min() < least:
            least, best = (
                forgetting.min(),
                params.replace(beta=betas[forgetting.argmin()]),
            )
        step = betas[1] / betas[0]
        betas = np.geomspace(best.beta / step, best.beta * step, count)
    return best


def _one_seed(params: ld.LoRAParams, quick: bool) -> xarray.Dataset:
    def solve(params: ld.LoRAParams) -> ld.Solution:
        # All three kinds in one form, so that they compile once.
        curve = (
            params.beta
            if isinstance(params.beta, ld.Curve)
            else ld.Curve([params.beta] * 5)
        )
        return ld.solve(params.replace(beta=curve))

    target, count = _SLACK * float(solve(params).error[-1, 1]), 4 if quick else 14
    objective = ld.least_forgetting(target)
    constant = _best_beta(params, target, count)
    learnt = min(
        (
            _best_beta(params.replace(eta_beta=rate), target, count)
            for rate in _RATES_OF_BETA
        ),
        key=lambda params: float(objective(solve(params))),
    )
    flat = constant.replace(beta=ld.Curve([constant.beta] * 5))
    scheduled = ld.tune(
        flat, ["beta"], objective, steps=2 if quick else 50, progress=False
    ).params
    solutions = [solve(each) for each in (constant, learnt, scheduled)]
    return xarray.Dataset(
        {
            "beta": (("kind", "tau"), [each.beta for each in solutions]),
            "forgetting": (("kind", "tau"), [each.forgetting for each in solutions]),
            "error_B": (("kind", "tau"), [each.error[:, 1] for each in solutions]),
            "target": target,
            "eta_beta": float(learnt.eta_beta),
        },
        {"kind": list(_KINDS), "tau": np.asarray(solutions[0].tau)},
    )


def _compute(quick: bool) -> Data:
    params = ld.LoRAParams(eta_beta=0)
    if quick:
        params = params.replace(
            K=2, M=1, source_duration=40, target_duration=40, init_std=0.1
        )
    seeds = list(range(1 if quick else 4))
    runs = [_one_seed(params.replace(seed=seed), quick) for seed in seeds]
    return {"grid": xarray.concat(runs, "seed").assign_coords(seed=seeds)}


def _draw(data: Data) -> Figure:
    figure, axes = panels(1, 3)
    target_stage = data["grid"].isel(tau=slice(101, None))
    for ax, variable in zip(axes, ("beta", "forgetting", "error_B"), strict=True):
        ld.plot.against(target_stage, "tau", variable, ax=ax)
    axes[2].set_ylabel(r"$\epsilon_B$")
    return figure


FIGURES = {
    "learnt-beta": Recipe(
        "Past the papers", "a constant, learnt or scheduled β", _compute, _draw
    )
}
