"""Simulating an experiment: validate, train, measure."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool
from tqdm.auto import tqdm

from .. import _checks as checks
from .._activations.activation import Activation
from .._activations.named import activation_of, checked_activation
from .._experiment.experiment import Experiment, Model
from .._experiment.lora import LoRAParams
from .._experiment.rule import lessons
from .._experiment.stage import Stage
from .._experiment.times import Clock, checked_times, clock_of, count_times, stage_ends
from .._experiment.timetable import Timetable, timetable_of
from .._experiment.trees import pick
from .._interrupt import stoppable
from .._ode.equations import error
from .._results.doubts import idle_adapter, warn_of
from .._results.result import measures
from .._results.simulation import Simulation
from .._returns import culprit
from .._state.draw import Draw
from .._state.order_parameters import OrderParameters, with_teachers
from .._status import GROWTH_LIMIT, Status
from .dataset import Dataset, held_out_error
from .dense import Dense
from .driver import follow, legs_of
from .engine import Engine, Weights
from .request import MAX_RUNS, checked_engines, require_room
from .start import begin


def simulate(
    model: Model,
    *,
    runs: int = 1,
    engine: str | None = None,
    times: Any = None,
    start: OrderParameters | None = None,
    independent_starts: bool = False,
    N: Any = None,
    seed: Any = None,
    data: Sequence[Sequence[Any]] | None = None,
    progress: bool = True,
) -> Simulation:
    """Run online SGD through an `Experiment` or `LoRAParams`, `runs` times over.

    The runs start from the order parameters that `solve` starts from, and differ in
    their inputs. One that diverges gives NaN, a `status` and a warning.

    Args:
        model: What to simulate. Its numbers must be plain, not traced.
        runs: How many runs. Asking for more leaves the first ones as they were.
        engine: `"reduced"`, whose cost per step is free of N, or `"dense"`, which holds
            real weights and returns them. The default is `"reduced"`, except on `data`.
        times: Where to save, as in `solve`. Each is rounded to a whole step.
        start: The state at τ = 0, in place of the model's own.
        independent_starts: Draw a new start for each run.
        N, seed: The dimension and the seed of the SGD, by default the model's. They
            leave the order parameters of the shared start as they are.
        data: For each task, the arrays `(X_train, y_train, X_test, y_test)`, in place of
            Gaussian inputs and a teacher. N is then the number of columns of X, and
            `error` is the test error.
        progress: Show a bar on stderr once the runs have taken two seconds.
    """
    checks.require_type("model", model, Experiment, LoRAParams)
    if checks.is_traced((model, times, start, N, seed, data)):
        raise TypeError(
            "simulate takes plain numbers, and cannot run under jit, vmap or grad. "
            "Use solve there."
        )
    experiment, own = model.experiment(start), model.experiment().start
    checked_activation(experiment.activation)
    runs = checks.integer("runs", runs, 1, MAX_RUNS)
    times = checked_times(times, experiment)
    independent = checks.choice("independent_starts", independent_starts, (False, True))
    progress = checks.choice("progress", progress, (False, True))
    if independent and not isinstance(experiment.start, Draw):
        raise ValueError(
            "independent_starts needs a start that is drawn, got given order parameters."
        )
    if isinstance(own, Draw):
        N = own.N if N is None and data is None else N
        seed = own.seed if seed is None else seed
    seed = checks.real("seed", 0 if seed is None else seed, checks.SEED)
    engines = checked_engines(experiment, engine, N, data)
    require_room(experiment, engines[0], runs, count_times(times, experiment))

    # GPUs would otherwise round the float32 products to ten bits.
    precision = jax.default_matmul_precision("highest")
    with precision, jax.numpy_dtype_promotion("standard"):
        run = partial(
            _run, experiment, engines, times, seed, runs, independent, progress
        )
        result = run()
        failed = np.count_nonzero(result.status)
        complaint = failed and culprit(experiment, run)
    if complaint and failed == runs:
        raise ValueError(complaint)
    if failed:
        message = f"{failed} of {runs} runs failed. {complaint or result.message}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    warn_of(np.asarray(result.doubts), stacklevel=2)
    return result


def _run(
    experiment: Experiment,
    engines: Sequence[Engine],
    times: Array | None,
    seed: Array,
    runs: int,
    independent: bool,
    progress: bool,
) -> Simulation:
    g, N = activation_of(experiment.activation), engines[0].N
    weights, keys, teachers = begin(
        experiment.start, experiment.first_adapter, seed, engines[0], runs, independent
    )
    timetable, clock = _plan(experiment, times, teachers, weights)
    legs = legs_of(experiment, clock, engines)
    datasets = [each for each in engines if isinstance(each, Dataset)]

    first = _observe(weights, teachers, N, datasets, g)
    observed = []
    steps = sum(leg.stops[-1] for leg in legs)
    bar = tqdm(total=steps, unit="step", unit_scale=True, delay=2, disable=not progress)
    with bar, stoppable() as stop:

        def report(steps: int) -> None:
            stop.check()
            bar.update(steps)

        for weights in follow(weights, keys, timetable, legs, g, report):  # noqa: B020
            observed.append(_observe(weights, teachers, N, datasets, g))
    states, errors = jax.tree.map(lambda *x: np.stack(x, axis=1), *observed)

    ends = np.cumsum([len(leg.stops) for leg in legs]) - 1
    saves = np.delete(np.arange(errors.shape[1]), ends)
    real = _real_weights(weights, teachers) if isinstance(engines[0], Dense) else None
    stages = experiment.stages
    return _measure(stages, clock, N, first, states, errors, saves, ends, real)


@jax.jit
def _plan(
    experiment: Experiment, times: Array | None, teachers: Array, weights: Weights
) -> tuple[Timetable, Clock]:
    like = pick(weights, 0).overlaps(jnp.ones(()))
    timetable = timetable_of(experiment.stages, like, teachers)
    return timetable, clock_of(times, experiment)


@jax.jit
def _observe(
    weights: Weights, teachers: Array, N: Array, datasets: list[Dataset], g: Activation
) -> tuple[OrderParameters, Array]:
    """Each run's order parameters, and its error on each task."""
    states = weights.overlaps(N)
    if datasets:
        errors = [held_out_error(weights, *each, g) for each in enumerate(datasets)]
        return states, jnp.stack(errors, axis=1)

    def one_run(state: OrderParameters) -> tuple[OrderParameters, Array]:
        errors = jax.vmap(lambda task: error(state, task, g))(
            lessons(teachers, state.v)
        )
        return with_teachers(state, teachers), errors

    return jax.vmap(one_run)(states)


@jax.jit
def _real_weights(weights: Weights, teachers: Array) -> dict[str, Array]:
    W, rows = weights.W, weights.layout
    real = jax.vmap(lambda basis: teachers @ basis)(W[:, rows.teachers])
    real = real.reshape(*weights.v.shape, W.shape[2])
    return {"J": W[:, rows.J], "A": W[:, rows.A], "teachers": real}


@jax.jit
def _measure(
    stages: Sequence[Stage],
    clock: Clock,
    N: Array,
    first: tuple[OrderParameters, Array],
    states: OrderParameters,
    errors: Array,
    saves: Array,
    ends: Array,
    weights: dict[str, Array] | None,
) -> Simulation:
    def one_run(
        first: tuple, states: OrderParameters, errors: Array, weights: Any
    ) -> Simulation:
        ok = _bounded(states, first[0]) & jnp.isfinite(errors).all()
        values = jax.tree.map(lambda x: x[saves], vars(states))
        values |= measures(errors[saves], errors[ends], first[1], stages, clock)
        values |= {"weights": weights}
        return Simulation(
            **jax.tree.map(lambda x: jnp.where(ok, x, jnp.nan), values),
            tau=clock.tau,
            stage_end=stage_ends(stages),
            status=jnp.where(ok, int(Status.OK), int(Status.DIVERGED)),
            doubts=jnp.where(ok, idle_adapter(stages, pick(states, ends), 1 / N), 0),
        )

    return jax.vmap(one_run)(first, states, errors, weights)


def _bounded(states: OrderParameters, first: OrderParameters) -> Bool[Array, ""]:
    def size(state: OrderParameters) -> Array:
        parts = state.gram, state.D, state.h, *jax.tree.leaves(state.adapter)
        return jnp.stack([jnp.abs(part).max(initial=1) for part in parts]).max()

    return size(states) <= GROWTH_LIMIT * size(first)
