"""Print the numbers of docs/claims.md. Run `lora-dynamics figures` first.

A number over seeds is printed as: median (least to greatest).
"""

import argparse
from pathlib import Path

import numpy as np
import xarray

import lora_dynamics as ld
from lora_dynamics._figures.follow_up import METHODS, follow_up
from lora_dynamics._figures.grids import curves
from lora_dynamics._figures.low_rank import PRINTED_STD
from lora_dynamics._figures.one_task import GRADED, SOFT, committee
from lora_dynamics._figures.two_tasks import two_tasks

SEEDS = range(6)


def show(title: str, array: xarray.DataArray, over: str = "seed") -> None:
    print(title)
    others = [dim for dim in array.dims if dim != over]
    for index in np.ndindex(*(array.sizes[dim] for dim in others)):
        place = dict(zip(others, index, strict=True))
        where = ", ".join(f"{dim}={array[dim].values[i]}" for dim, i in place.items())
        low, middle, high = np.quantile(array.isel(place), [0, 0.5, 1])
        print(f"  {where:<56}{middle:.3g} ({low:.3g} to {high:.3g})")


def first_time(condition: xarray.DataArray) -> xarray.DataArray:
    """NaN where it never holds."""
    return condition.tau.where(condition).min("tau")


def onset(grid: xarray.Dataset) -> xarray.DataArray:
    return first_time(grid.forgetting > 0.01) - 200


def chapter_1(folder: Path) -> None:
    for name, setting in ("soft", SOFT), ("graded", GRADED):
        grid = curves(lambda seed, s=setting: committee(s, seed=seed), seed=SEEDS)
        error = grid.error.isel(task=0)
        show(f"{name}: error", error.sel(tau=[30, 90, grid.tau[-1]]))
        show(f"{name}: time to reach 0.001", first_time(error < 1e-3))
    gap = xarray.load_dataset(folder / "finite-size/grid.nc").gap.mean("run")
    for block in gap.block.values:
        slope = np.polyfit(np.log(gap.N), np.log(gap.sel(block=block)), 1)[0]
        print(f"exponent of the gap in {block}: {slope:.2f}")


def chapter_2(folder: Path) -> None:
    grid = curves(two_tasks, similarity=[0, 0.5, 1], perturbation=[0, 5], seed=SEEDS)
    target = grid.error.isel(task=1).sel(tau=slice(50.1, None))
    show("time for error B to reach 0.001", first_time(target < 1e-3) - 50)
    grid = xarray.load_dataset(folder / "task-similarity/grid.nc").sel(tau=75)
    show("similarity of the peak", grid.forgetting.idxmax("similarity"))
    show("peak forgetting", grid.forgetting.max("similarity"))
    for name in "forgetting", "transfer", "log_transfer":
        show(name, grid[name].sel(similarity=[0, 0.5, 1]))
    for name in "transfer", "log_transfer":
        fall = grid[name].rolling(similarity=21, min_periods=1).max() - grid[name]
        show(f"largest fall of {name} as similarity grows", fall.max("similarity"))
    print("mean log transfer", grid.log_transfer.mean("seed").values.round(2))


def chapter_4(folder: Path) -> None:
    methods = ["lora", "full"]
    grid = curves(ld.LoRAParams, similarity=[0.1, 0.5, 0.9], method=methods, seed=SEEDS)
    report(grid)
    grid = xarray.load_dataset(folder / "lora-forgetting/grid.nc")
    lora, full = grid.forgetting.sel({"method": methods})
    excess = lora - full
    print("seeds in which LoRA forgets more")
    print((excess > 0).sum("seed").to_pandas().to_string())
    print("largest excess")
    print(excess.max("seed").to_pandas().to_string(float_format="{:.1e}".format))
    report(xarray.load_dataset(folder / "lora-beta/grid.nc").sel(similarity=[0.1, 0.5]))
    for name in "low", "middle", "high":
        theory = ld.load(folder / f"adapter-{name}/theory.npz")
        runs = ld.load(folder / f"adapter-{name}/sgd.npz")
        for label, error in ("ODE", theory.error[None]), ("SGD", runs.error):
            target = xarray.DataArray(
                error[..., 1], {"tau": np.asarray(theory.tau)}, ("run", "tau")
            )
            show(
                f"{name}, {label}: error B under 0.01", first_time(target < 0.01), "run"
            )
            show(f"{name}, {label}: final error B", target.isel(tau=-1), "run")


def starts(folder: Path) -> None:
    def build(start: str, **point: float) -> ld.LoRAParams:
        if start != "random D":
            return ld.LoRAParams(method=start, **point)
        rng = np.random.default_rng(int(point["seed"]))
        D = 0.3 * rng.standard_normal((10, 1))
        return ld.LoRAParams(adapter_init="random_D", D=D, **point)

    names = ["full", "lora", "random D"]
    report(curves(build, init_std=[0.001, PRINTED_STD], start=names, seed=SEEDS))


def report(grid: xarray.Dataset) -> None:
    show("onset", onset(grid))
    show("final forgetting", grid.forgetting.isel(tau=-1))
    show("final error B", grid.error.isel(tau=-1, task=1))


def paper(folder: Path) -> None:
    for name in "short", "specialised":
        error = xarray.load_dataset(folder / f"methods/{name}.nc").error
        show(f"{name}: error at the switch", error.isel(method=0, tau=100, task=0))
        show(f"{name}: final error", error.isel(tau=-1))
    grid = xarray.load_dataset(folder / "methods-similarity/grid.nc")
    show("final error", grid.error.isel(similarity=slice(None, None, 2)))
    lora, full = grid.forgetting.sel({"method": ["lora", "full"]})
    print(f"LoRA forgets less at {(lora < full).sum().item()} of {lora.size} points")
    grid = xarray.load_dataset(folder / "methods-rank/grid.nc")
    show("log forgetting", grid.log_forgetting)
    show("log transfer", grid.log_transfer)


def relu(folder: Path) -> None:
    for method in METHODS:
        params = follow_up(method=method, activation="relu")
        runs = ld.simulate(params, runs=4, independent_starts=True, times=[50, 100])
        error = xarray.DataArray(runs.error, {"tau": [50, 100]}, ("run", "tau", "task"))
        show(f"ReLU, {method}: error", error, "run")


if __name__ == "__main__":
    parts = {
        f.__name__: f for f in (chapter_1, chapter_2, chapter_4, starts, paper, relu)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figures", type=Path, default=Path("output/figures"))
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    for part in options.only:
        print(f"\n== {part}")
        parts[part](options.figures)
