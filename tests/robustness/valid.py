"""Trials of valid input. Each returns its outcome, or raises at a fault."""

import contextlib
import io
import json
import re
import tempfile
from functools import partial

import jax
import numpy as np
import oracle
import xarray
from judge import (
    TIGHT,
    gap,
    heard,
    places,
    require,
    require_flagged_or_finite,
    require_invariants,
)
from models import FAMILIES, SMALL, lora_keywords

import lora_dynamics as ld
from lora_dynamics._command.main import main
from lora_dynamics._experiment.experiment import initial_state
from lora_dynamics._state.order_parameters import with_teachers
from lora_dynamics._status import Doubt

RIGHT, WARNED = "right", "holds its invariants, and warns of its tiny start"
PLAUSIBLE = "holds its invariants, with no oracle"
REFUSED = "refused, with a clear error"
OUT_OF_REACH = re.compile("overlaps of J|start that can be solved|finite at the start")


def flagged(status):
    return f"flagged {ld.Status(int(status)).name}"


def solved(model, **options):
    solve = ld.solve_lora if isinstance(model, ld.LoRAParams) else ld.solve
    solution, warned = heard(solve, model, **options)
    require(warned != bool(solution.ok), "a failure and its warning must go together")
    solution = jax.device_get(solution)
    require_flagged_or_finite(solution)
    return solution


def solve(c, name):
    family = FAMILIES[name]
    model = family.build(c)
    experiment = model.experiment()
    times = None if family.default_times else c.times(experiment)
    run = partial(solved, model, times=times, max_steps=family.max_steps)
    solution = run()
    if not solution.ok:
        _require_a_reason_to_fail(experiment, solution)
        return flagged(solution.status)

    where = places(experiment, solution.tau, times is not None)
    require_invariants(solution, experiment, where, slack=1e-3)
    return _judged(experiment, where, solution, run(**TIGHT))


def _judged(experiment, where, solution, tight):
    """Unless it warns, a solve is good to 1e-3, and a tight one to 1e-6."""
    try:
        flows = oracle.integrate(experiment, _start(experiment))
        states = [flows[stage](fraction) for stage, fraction in where]
        truth = oracle.State(*map(np.array, zip(*states, strict=True)))
    except oracle.GaveUp:
        truth = None
    if truth and tight.ok and not tight.doubts & Doubt.TINY_START:
        require(
            (apart := gap(tight, truth)) < 1e-6, f"{apart:.2g} from SciPy, if tight"
        )
    if solution.doubts & Doubt.TINY_START:
        return WARNED
    if truth or tight.ok:
        require((apart := gap(solution, truth or tight)) < 1e-3, f"off by {apart:.2g}")
    return RIGHT if truth else PLAUSIBLE


def solve_with_jumps(c):
    """A function that jumps twice, against SciPy on the same cut into three stages."""
    whole = FAMILIES["perceptron"].build(c)
    (stage,), rates = whole.stages, np.array([c.rate() for _ in range(3)])
    first = c.rng.uniform(0, 0.9)
    cuts = np.array([0, first, first + 10 ** c.rng.uniform(-6, -1), 1]) * stage.duration

    def rate(tau):
        return jax.numpy.select([tau < cuts[1], tau < cuts[2]], [*rates[:2]], rates[2])

    model = whole.replace(stages=[stage.replace(eta_J=rate)])
    parts = zip(np.diff(cuts), rates, strict=True)
    cut = whole.replace(stages=[stage.replace(duration=x, eta_J=y) for x, y in parts])
    run = partial(solved, model, times=cuts[1:], max_steps=1000)
    if not (solution := run()).ok:
        _require_a_reason_to_fail(cut, solution)
        return flagged(solution.status)
    return _judged(cut, [(i, 1.0) for i in range(3)], solution, run(**TIGHT))


@jax.jit
def _initial(start):
    state, teachers = initial_state(start)
    return with_teachers(state, teachers)


def _start(experiment):
    return oracle.State.of(_initial(experiment.start))


def _require_a_reason_to_fail(experiment, solution):
    """A failure is a fault if SciPy needs few steps, from a start good to rounding.

    From exact zeros it would stride over a motion, however fast, that rounding excites.
    """
    if solution.status == ld.Status.INVALID:
        require(_largest(experiment) > 1e100, "valid input is called invalid")
        return
    with contextlib.suppress(oracle.GaveUp):
        s = _start(experiment)
        s = s._replace(gram=s.gram + 1e-16 * np.eye(len(s.gram)), D=s.D + 1e-16)
        oracle.integrate(experiment, s, budget=300, rtol=1e-10)
        require(False, f"{flagged(solution.status)}, and SciPy solves it")


def _largest(tree):
    return max(np.abs(x).max(initial=0) for x in jax.tree.leaves(tree))


def simulate(c, name, engine="reduced"):
    N = 2000 if engine == "reduced" else 200
    N = round(c.value(N, N, [20, 30])) if engine == "reduced" else N
    family, c.longest = FAMILIES[name], 1.0
    experiment = family.build(c).experiment()
    # The steps must be few, and each size of mini-batch compiles anew.
    stages = [
        stage.replace(
            duration=np.round(min(stage.duration, 1) * N) / N,
            batch_size=stage.batch_size and 2,
        )
        for stage in experiment.stages
    ]
    experiment = experiment.replace(stages=stages)
    times = np.round(c.times(experiment) * N) / N
    options = {"runs": 16, "engine": engine, "N": N, "seed": c.rng.integers(2**32)}
    runs, warned = heard(
        ld.simulate, experiment, times=times, progress=False, **options
    )
    runs = jax.device_get(runs)
    require(warned != runs.ok.all(), "a failure and its warning must go together")
    where = places(experiment, times, given=True)
    for index in {0, runs.ok.argmin(), runs.ok.argmax()}:
        run = jax.tree.map(lambda x, index=index: x[index], runs)
        require_flagged_or_finite(run)
        if run.ok:
            require_invariants(run, experiment, where, slack=1e-9)
    if not runs.ok.all():
        require(c.wildness, "SGD failed at moderate values")
        return flagged(runs.status.max())

    numbers = jax.tree.leaves([stage.replace(duration=0) for stage in stages])
    solution = solved(experiment, times=times, max_steps=family.max_steps)
    numbers += [solution.gram, solution.h, solution.D, solution.v]
    if N < 200 or not all(np.all(np.abs(x) < 4) for x in numbers):
        return PLAUSIBLE
    for part in "gram", "D", "h", "beta":
        apart = np.abs(runs.mean(part) - getattr(solution, part))
        allowed = 2 * runs.spread(part) + 10 / N
        require(
            (apart <= allowed).all(), f"{part} is {apart.max():.2g} from the theory"
        )
    return RIGHT


def train_on_data(c):
    def split(count):
        return c.matrix(count, 3), c.matrix(count)

    data = [(*split(6), *split(4)) for _ in range(2)]
    params = ld.LoRAParams(**lora_keywords(c, **SMALL))
    durations = {name: c.value(1, 9, [0]) for name in _DURATIONS}
    params = params.replace(**durations)
    times = c.times(params.experiment())
    runs, _ = heard(ld.simulate, params, data=data, times=times, progress=False)
    run = jax.tree.map(lambda x: np.asarray(x)[0], runs)
    require_flagged_or_finite(run)
    if not run.ok:
        return flagged(run.status)
    rows = run.weights["J"] + params.beta * run.D[-1] @ run.weights["A"]
    for task, (_, _, X, y) in enumerate(data):
        # The final weights are those of the last stage's end, which may have no length.
        terms = run.h[-1, task][:, None] * (rows @ X.T) / np.sqrt(3)
        wanted, size = (
            np.mean(x**2) / 2 for x in (terms.sum(0) - y, abs(terms).sum(0))
        )
        apart = abs(run.stage_error[-1, task] - wanted)
        require(apart <= 1e-9 * (1 + wanted + size), "not the weights' test error")
    return RIGHT


_DURATIONS = "source_duration", "target_duration"
_TRACED = {"K": 2, "M": 2, "rank": 1}


def _traced_solve(reals, **options):
    params = ld.LoRAParams(**_TRACED, **reals)
    return ld.solve(params, max_steps=1000, **options)


def _reals(c):
    keywords = lora_keywords(c, **_TRACED)
    return {name: np.float64(x) for name, x in keywords.items() if name not in _TRACED}


def _summary(reals, **options):
    solution = _traced_solve(reals, **options)
    return solution.error[-1].sum() + solution.forgetting[150], solution.status


_batch = jax.jit(jax.vmap(_traced_solve))
_gradient = jax.jit(jax.value_and_grad(_summary, has_aux=True))


def batch(c, spoilt=None):
    """Under jit and vmap each lane is its own solve, even beside an invalid one."""
    lanes = [_reals(c), _reals(c) | (spoilt or {})]
    solutions = jax.device_get(_batch(jax.tree.map(lambda *x: np.stack(x), *lanes)))
    first, second = (jax.tree.map(lambda x, i=i: x[i], solutions) for i in (0, 1))
    for lane in first, second:
        require_flagged_or_finite(lane)
    require(not spoilt or second.status == ld.Status.INVALID, f"{spoilt} was taken")
    alone = solved(ld.LoRAParams(**_TRACED, **lanes[0]), max_steps=1000)
    outcome = _agreement(first.error, first.status, alone)
    return flagged(second.status) if spoilt else outcome


def _agreement(error, status, alone):
    require(bool(status) == bool(alone.status), f"status {status}, not {alone.status}")
    if status:
        require(np.isnan(error).all(), "a failure that is not NaN")
        return flagged(status)
    require(np.isfinite(error).all(), "a silent NaN")
    close = np.allclose(error, alone.error, 1e-3, 1e-5 * (1 + alone.error.max()))
    require(close, "it differs from the same solve on its own")
    return RIGHT


def gradient(c):
    reals = _reals(c)
    (value, status), slopes = jax.device_get(_gradient(reals, **TIGHT))
    slopes = {name: x for name, x in slopes.items() if name not in ("N", "seed")}
    if status:
        require(np.isnan(value) and np.isnan(slopes["beta"]), "a failure is not NaN")
        return flagged(status)
    bad = [name for name, slope in slopes.items() if not np.isfinite(slope)]
    require(not bad, f"the status is OK, and the slopes in {bad} are not finite")
    if c.wildness:
        return PLAUSIBLE
    way = {name: 1e-4 * reals[name] * c.rng.uniform(-1, 1) for name in slopes}
    above, below = (
        _gradient(reals | {x: reals[x] + sign * way[x] for x in way}, **TIGHT)[0][0]
        for sign in (1, -1)
    )
    terms = np.array([slopes[name] * way[name] for name in way])
    apart = abs((above - below) / 2 - terms.sum())
    require(apart < 1e-3 * np.abs(terms).sum() + 1e-9, "not the finite difference")
    return RIGHT


def _axes(c, names):
    others = [lora_keywords(c, **SMALL) for _ in range(2)]
    return {name: [other[name] for other in others] for name in names}


def _require_points(params, axes, error, status, times):
    outcomes = []
    for index in np.ndindex(status.shape):
        point = {name: axes[name][i] for name, i in zip(axes, index, strict=True)}
        alone = solved(params.replace(**point), times=times)
        outcomes.append(_agreement(error[index], status[index], alone))
    return min(outcomes)


def sweep(c, names=("beta", "seed", "similarity"), gradient=()):
    params, axes = FAMILIES["small"].build(c), _axes(c, names)
    times = c.times(params.experiment())
    with tempfile.TemporaryDirectory() as out:
        options = {"times": times, "gradient": gradient, "progress": False}
        grid, warned = heard(ld.sweep, params, axes, out=out, **options)
        xarray.testing.assert_identical(xarray.load_dataset(f"{out}/result.nc"), grid)
    require(warned == grid.status.any(), "a failure and its warning must go together")
    for name, values in grid.drop_vars(["status", "doubts"], errors="ignore").items():
        fine = xarray.where(grid.status == 0, np.isfinite(values), np.isnan(values))
        require(fine.all(), f"{name} does not follow the status")
    return _require_points(params, axes, grid.error.values, grid.status.values, times)


_TUNED = ["beta", "eta_A", "similarity"]


def tune(c):
    params, objective = FAMILIES["small"].build(c), ld.trade_off(c.probability())
    rate = c.value(0.01, 0.5, [1e-300, 30, 1e200])
    options = {"steps": 3, "learning_rate": rate, "progress": False}
    best, _ = heard(ld.tune, params, _TUNED, objective, **options)
    require(best.value == np.nanmin(best.history), "not the best point")
    again = objective(solved(best.params))
    require(np.isclose(best.value, again, 1e-6, 1e-9), "not the objective there")
    require(all(np.isfinite(x).all() for x in best.path.values()), "a NaN in the path")
    return RIGHT


def front(c):
    params = FAMILIES["small"].build(c)
    targets = c.pick([2, [c.value(0.01, 1, [1e-300, 1e200]) for _ in range(2)]])
    points, _ = heard(ld.front, params, _TUNED, targets, steps=2, progress=False)
    for index, target in enumerate(points.target_error.values):
        point = points.isel(target_error=index)
        again = solved(params.replace(**{name: point[name].values for name in _TUNED}))
        require(np.allclose(point.error, again.error[-1]), "not the error there")
        require(point.reached == (again.error[-1, 1] <= target), "reached is wrong")
    return RIGHT


def run_command(*words):
    """The exit status, stdout and stderr."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status, _ = heard(main, list(words))
    return status, out.getvalue(), err.getvalue()


def _flags(c, keywords):
    for name, value in keywords.items():
        yield from (f"--{c.pick([name, name.replace('_', '-')])}", str(value))


def tune_by_command(c):
    keywords, weight = lora_keywords(c, **SMALL), c.probability()
    flags = _flags(c, keywords | {"weight": weight, "steps": 2})
    code, out, err = run_command("tune", *flags, "--json", "--names", *_TUNED)
    if code:
        require(c.wildness and OUT_OF_REACH.search(err), f"exit status {code}: {err}")
        return REFUSED
    best = json.loads(out)
    again = ld.trade_off(weight)(solved(ld.LoRAParams(**keywords | best["params"])))
    require(np.isclose(best["value"], again, 1e-6, 1e-9), "not the objective there")
    return RIGHT


def command(c, job):
    keywords = lora_keywords(c, **SMALL)
    if job == "simulate":
        keywords |= {name: min(keywords[name], 5) for name in _DURATIONS} | {"N": 50}
    params, axes = ld.LoRAParams(**keywords), _axes(c, ["beta", "seed", "similarity"])
    times = c.times(params.experiment())
    words = [job, "--times", ",".join(map(str, times)), *_flags(c, keywords)]
    if job == "sweep":
        words += ["--axes", *(f"{x}={axes[x][0]},{axes[x][1]}" for x in axes)]
    words += ["--runs", "16"] * (job == "simulate")
    words += ["--json"] * (as_json := c.rng.random() < 0.7)

    code, out, err = run_command(*words)
    require(code in (0, 1), f"exit status {code}: {err}")
    for line in err.splitlines():
        known = any(x.message in line for x in (*ld.Status, *Doubt))
        require(known or "%|" in line or not line, line)
    if code:
        require(err and not out, "a failure must give a reason and no result")
        return "flagged by the exit status"
    if not as_json:
        require("error" in out and (err or "nan" not in out.lower()), "a silent NaN")
        return PLAUSIBLE
    data = json.loads(out)
    if job == "sweep":
        error, status = (np.array(data[x]["data"], float) for x in ("error", "status"))
        return _require_points(params, axes, error, status, times)
    if job == "solve":
        wanted = solved(params, times=times)
    else:
        wanted, _ = heard(ld.simulate, params, times=times, runs=16, progress=False)
    np.testing.assert_array_equal(np.array(data["error"], float), wanted.error)
    return RIGHT


# Each trial, and how often it is made.
QUICK = {
    "solve: small": (partial(solve, name="small"), 8),
    "simulate: small": (partial(simulate, name="small"), 2),
    "sweep": (sweep, 1),
    "command: solve": (partial(command, job="solve"), 6),
    "command: simulate": (partial(command, job="simulate"), 2),
    "command: sweep": (partial(command, job="sweep"), 1),
}
TRIALS = {
    **{f"solve: {name}": (partial(solve, name=name), 8) for name in FAMILIES},
    "solve: relu": (partial(solve, name="relu"), 1),
    **{
        f"simulate: {name}": (partial(simulate, name=name), 2)
        for name in ("options", "curves", "entries")
    },
    "solve: jumps": (solve_with_jumps, 6),
    "simulate: dense": (partial(simulate, name="rank above K", engine="dense"), 2),
    "simulate: data": (train_on_data, 3),
    "jit and vmap": (batch, 6),
    "grad": (gradient, 6),
    "sweep: gradient": (partial(sweep, names=["eta_D", "noise"], gradient=["beta"]), 1),
    "tune": (tune, 1),
    "front": (front, 0.5),
    "command: tune": (tune_by_command, 1),
    **QUICK,
}
