"""What each command computes, prints and draws."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import lora_dynamics as ld

from .. import _checks as checks
from .._solution.result import task_name
from .arguments import PARAMETERS, TOLERANCES

_SERIES = ("tau", "error", "forgetting", "transfer", "log_forgetting", "log_transfer")


class Report(NamedTuple):
    table: str
    data: dict[str, Any]
    draw: Callable[[], Any]
    to_save: Any = None
    ok: bool = True


def run(settings: dict[str, Any]) -> int:
    command = settings.pop("command")
    as_json = checks.choice("json", settings.pop("json", False), (False, True))
    picture = settings.pop("plot", None)
    out = None if command == "sweep" else settings.pop("out", None)
    _require_writable(picture, out)
    given = {name: settings.pop(name) for name in PARAMETERS if name in settings}
    jobs = {"solve": _solve, "simulate": _simulate, "sweep": _sweep, "tune": _tune}
    report = jobs[command](ld.LoRAParams(**given), **settings)
    if not report.ok:  # The library has said why, in a warning.
        return 1
    print(json.dumps(_plain(report.data)) if as_json else report.table, flush=True)
    if out is not None:
        ld.save(out, report.to_save)
    if picture is not None:
        Path(picture).parent.mkdir(parents=True, exist_ok=True)
        report.draw().figure.savefig(picture, dpi=150)
    return 0


def _solve(params: ld.LoRAParams, **options: Any) -> Report:
    solution = ld.solve_lora(params, **options)
    data = {name: getattr(solution, name) for name in (*_SERIES, "status")}
    ok = bool(solution.ok)
    return Report(repr(solution), data, lambda: ld.plot.errors(solution), solution, ok)


def _simulate(params: ld.LoRAParams, runs: int = 8, **options: Any) -> Report:
    result = ld.simulate(params, runs=runs, **options)
    data = {name: getattr(result, name) for name in (*_SERIES, "status")}
    ok = bool(result.ok.any())
    return Report(repr(result), data, lambda: ld.plot.errors(result), result, ok)


def _sweep(
    params: ld.LoRAParams, axes: dict[str, Any] | None = None, **options: Any
) -> Report:
    if not axes:
        raise ValueError(
            "sweep needs axes, such as --axes beta=0.5:2:4 similarity=0.1,0.9"
        )
    grid = ld.sweep(params, axes, **options)
    last = grid.drop_vars("status").isel(tau=-1, drop=True, missing_dims="ignore")
    last = last.mean("run") if "run" in last.dims else last
    columns = {}
    for name, array in last.items():
        if set(array.dims) == set(axes):
            columns[name] = array
        elif set(array.dims) == {*axes, "task"}:
            columns |= {
                f"{name}_{task_name(i)}": array.isel(task=i, drop=True) for i in (0, 1)
            }
    status = grid.status.max(set(grid.status.dims) - set(axes))
    frame = status.to_dataset().assign(columns).to_dataframe(list(axes)).reset_index()
    table = frame.to_string(index=False, float_format="{:.5g}".format)

    def draw() -> Any:
        variable = "forgetting" if "forgetting" in grid else str(next(iter(grid)))
        if (
            len(axes) == 2
            and last[variable].ndim == 2
            and min(last[variable].shape) > 3
        ):
            y, x = axes
            return ld.plot.heat_map(grid, variable, x=x, y=y)
        return ld.plot.against(
            grid, max(axes, key=lambda name: len(axes[name])), variable
        )

    data = {
        name: {"dims": x.dims, "data": x.values} for name, x in grid.variables.items()
    }
    return Report(table, data, draw, ok=bool((grid.status == 0).any()))  # pyright: ignore[reportArgumentType]


def _tune(
    params: ld.LoRAParams,
    names: Any = ("beta",),
    target_error: float | None = None,
    weight: float | None = None,
    **options: Any,
) -> Report:
    if target_error is None:
        objective = ld.trade_off(0.5 if weight is None else weight)
    elif weight is None:
        objective = ld.least_forgetting(target_error)
    else:
        raise ValueError("give target_error or weight, not both")
    tuning = ld.tune(params, names, objective, **options)
    tuned = {name: getattr(tuning.params, name) for name in tuning.path}
    data = {"params": tuned, "value": tuning.value, "history": tuning.history}
    accuracy = {name: options[name] for name in TOLERANCES if name in options}
    table = f"{tuning!r}\n{ld.solve_lora(tuning.params, **accuracy)!r}"
    return Report(table, data, lambda: ld.plot.history(tuning), tuning.params)


def _require_writable(picture: Any, out: Any) -> None:
    """Refuse a bad path before the work, not after it."""
    for name, path in [("plot", picture), ("out", out)]:
        if path is not None and checks.output_path(name, path).is_dir():
            raise ValueError(f"{name} must be the path of a file, got {path!r}")
    if picture is not None:
        checks.choice(
            "The suffix of plot",
            Path(picture).suffix.lower(),
            (".png", ".pdf", ".svg", ".jpg"),
        )


def _plain(value: Any) -> Any:
    """Lists and numbers, with null for NaN, which JSON lacks."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if hasattr(value, "shape"):
        return _plain(np.asarray(value).tolist())
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
