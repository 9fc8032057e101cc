"""Gradient descent on parameters, through the ODE."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array
from tqdm.auto import tqdm

from .. import _checks as checks
from .._experiment.experiment import Experiment, Model
from .._experiment.lora import LoRAParams
from .._experiment.paths import differentiable, get, put
from .._solution.solution import Solution
from .._solution.solve import solve
from .._status import Status
from .coordinates import Coordinate
from .grid import Grid
from .objectives import Objective
from .workers import in_parallel

Values = dict[str, Any]


@dataclass(frozen=True, repr=False)
class Tuning:
    """What `tune` found.

    Attributes:
        params: The model at the best point seen.
        value: The objective there.
        history: The objective at the start and after each step; NaN where it failed.
        path: Each tuned parameter at those same points.
    """

    params: Any
    value: float
    history: np.ndarray
    path: dict[str, np.ndarray]

    def __repr__(self) -> str:
        best = int(np.nanargmin(self.history))
        lines = [
            f"Tuning({self.history[0]:.6g} → {self.value:.6g}, "
            f"best at step {best} of {len(self.history) - 1})"
        ]
        for name, path in self.path.items():
            start, end = (
                np.array2string(path[i].ravel(), precision=4) for i in (0, best)
            )
            lines.append(f"  {name}: {start} → {end}")
        return "\n".join(lines)


def tune(
    model: Model,
    names: Sequence[str],
    objective: Objective,
    *,
    steps: int = 80,
    learning_rate: float = 0.1,
    optimizer: optax.GradientTransformation | None = None,
    over: Mapping[str, Any] | None = None,
    bounds: Mapping[str, tuple[float, float]] | None = None,
    progress: bool = True,
    **solve_options: Any,
) -> Tuning:
    """Make `objective(solve(model))` small, by gradient descent on the parameters `names`.

    Each stays in its domain, and rates move by their logarithms. After a step into
    divergence the descent goes back to the best point, and takes shorter steps.

    Args:
        model: `LoRAParams` or an `Experiment`, which gives the starting values.
        names: Real parameters, named as in `sweep`. `"D"` is LoRA's initial D.
        objective: Any JAX function from a `Solution` to one number.
        steps: How many updates to make.
        learning_rate: Of the default optimizer, Adam with a cosine decay.
        optimizer: An optax transformation, in place of that.
        over: Axes over which to average the objective: `{"seed": range(4)}`.
        bounds: Narrower limits for some parameters: `{"beta": (0, 3)}`.
        progress: Show a bar on stderr.
        **solve_options: Passed to `solve`: `times`, `start`, `rtol` and so on.
    """
    checks.require_type("model", model, Experiment, LoRAParams)
    checks.require_type("objective", objective, Callable)  # pyright: ignore[reportArgumentType]
    domains = differentiable(model, names, "names")
    bounds = bounds if isinstance(bounds, np.ndarray) else bounds or {}
    checks.require_type("bounds", bounds, Mapping)
    steps = checks.integer("steps", steps, 0, checks.MAX_ITEMS)
    grid = Grid(model, {} if over is None else over, "over")
    if not domains:
        raise ValueError("names must hold at least one parameter, got none.")
    for name in bounds:
        checks.choice("Each key of bounds", name, domains)
    if both := domains.keys() & grid.axes.keys():
        raise ValueError(f"over must not name a tuned parameter, got {both.pop()!r}.")
    if optimizer is None:
        rate = float(checks.real("learning_rate", learning_rate, checks.POSITIVE))
        optimizer = _default_optimizer(rate, steps)
    elif not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        checks.require_type("optimizer", optimizer, optax.GradientTransformation)

    values = {name: np.asarray(get(model, name)) for name in domains}
    coordinates = {
        name: Coordinate.of(name, values[name], domains[name], bounds.get(name))
        for name in domains
    }
    cases = [put(model, point) for point in grid.points(list(grid.axes))]
    evaluate = _averaged(objective, cases, solve_options)
    bar = tqdm(total=steps, unit="step", delay=1, disable=not progress)
    with bar, warnings.catch_warnings():
        for status in Status:  # A failed step is expected, and shows in the history.
            warnings.filterwarnings("ignore", re.escape(status.message))
        history, path = _descend(evaluate, values, coordinates, optimizer, steps, bar)

    best = int(np.nanargmin(history))
    return Tuning(
        put(model, path[best]),
        history[best],
        np.array(history),
        {name: np.stack([point[name] for point in path]) for name in domains},
    )


def _default_optimizer(rate: float, steps: int) -> optax.GradientTransformation:
    """Adam on the gradient's direction alone.

    Gradients change by orders of magnitude across a plateau or a constraint. One large
    one would fill Adam's memory, and stall the descent along the constraint.
    """

    def direction(gradient: Any, _: Any) -> Any:
        norm = jnp.linalg.norm(ravel_pytree(gradient)[0])
        return jax.tree.map(lambda x: x / jnp.where(norm > 0, norm, 1), gradient)

    schedule = optax.cosine_decay_schedule(rate, max(steps, 1), alpha=0.05)
    return optax.chain(
        optax.stateless(direction), optax.adam(schedule, b1=0.5, b2=0.99)
    )


def _averaged(
    objective: Objective, cases: list[Model], options: dict[str, Any]
) -> Callable[[Values], tuple[float, Values, Status]]:
    def evaluate(values: Values) -> tuple[float, Values, Status]:
        # The two halves of the chain rule apart, so that one compiled gradient of the
        # solve serves every objective.
        def one(case: Model) -> Any:
            solution, pull = jax.vjp(lambda x: solve(put(case, x), **options), values)
            value, weights = _value_and_slopes(objective, solution)
            return jax.device_get(((value, solution.status), *pull(weights)))

        results = jax.tree.map(lambda *x: np.stack(x), *in_parallel(one, cases))
        (value, status), gradient = results
        with np.errstate(invalid="ignore", over="ignore"):
            mean = jax.tree.map(lambda x: x.mean(axis=0), gradient)
            return float(value.mean()), mean, Status(status.max())

    return evaluate


def _value_and_slopes(objective: Objective, solution: Solution) -> tuple[Array, Any]:
    def number(solution: Solution) -> Array:
        value = objective(solution)
        if not isinstance(value, jax.Array):
            value = checks.real("The value of objective", value, shape=None)
        if value.ndim or jnp.iscomplexobj(value):
            raise ValueError(
                f"objective must give one number, got {value.dtype} of shape "
                f"{value.shape}."
            )
        return jnp.asarray(value, float)

    try:
        return jax.value_and_grad(number, allow_int=True)(solution)
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            "objective must be a JAX function (use jnp, not numpy or float), but it "
            f"raised {type(error).__name__}."
        ) from error


def _descend(
    evaluate: Callable[[Values], tuple[float, Values, Status]],
    values: Values,
    coordinates: dict[str, Coordinate],
    optimizer: optax.GradientTransformation,
    steps: int,
    bar: tqdm,
) -> tuple[list[float], list[Values]]:
    def free(values: Values) -> Any:
        return {name: each.free(values[name]) for name, each in coordinates.items()}

    history, path, gradients = [], [], []
    state, stride = optimizer.init(free(values)), 1.0
    for step in range(steps + 1):
        value, gradient, status = evaluate(values)
        usable = (
            status == Status.OK
            and np.isfinite(ravel_pytree((value, gradient))[0]).all()
        )
        if step == 0:
            _require_a_start(usable, value, gradient, status)
        history.append(value if usable else np.nan)
        path.append(values)
        gradients.append(gradient)
        best = int(np.nanargmin(history))
        if not usable:
            values, gradient, stride = path[best], gradients[best], stride / 2

        slopes = {
            name: each.slope(values[name], gradient[name])
            for name, each in coordinates.items()
        }
        updates: Any
        try:
            updates, state = optimizer.update(slopes, state, here := free(values))
        except TypeError as error:
            raise TypeError(
                "optimizer must need only gradients and parameters, with no line "
                f"search, but: {error}"
            ) from error
        values = {
            name: each.value(here[name] + stride * updates[name])
            for name, each in coordinates.items()
        }
        bar.set_postfix(best=f"{history[best]:.5g}", refresh=False)
        bar.update(step > 0)
    return history, path


def require_solved(status: Status) -> None:
    if status != Status.OK:
        raise ValueError(f"model must be a start that can be solved. {status.message}")


def _require_a_start(
    usable: Any, value: float, gradient: Values, status: Status
) -> None:
    require_solved(status)
    if not usable:
        raise ValueError(
            f"objective and its gradient must be finite at the start, got {value} and "
            f"{gradient}."
        )
    if idle := [name for name, slope in gradient.items() if not np.any(slope)]:
        warnings.warn(
            f"At the start the objective does not depend on {', '.join(idle)}, which "
            "may therefore never move.",
            stacklevel=4,
        )
