"""Students that are trained already, new adapters, and starts too small to resolve."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from scipy import stats

import lora_dynamics as ld
from lora_dynamics._ode.solve import checked_accuracy
from lora_dynamics._results.doubts import tiny_start

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_a_trained_student_forgets():
    params = ld.LoRAParams()
    whole = ld.solve(params)
    rest = ld.solve(ld.Experiment(whole.state(100), params.experiment().stages[1:]))
    assert rest.forgetting[-1] == pytest.approx(0.2865, abs=5e-5)
    for name in "forgetting", "transfer", "log_forgetting", "log_transfer":
        np.testing.assert_allclose(
            getattr(rest, name), getattr(whole, name)[100:], 0, 1e-5
        )
    np.testing.assert_allclose(
        rest.forgetting_matrix, whole.forgetting_matrix[1:], 1e-6
    )


KNOWS_A = ld.OrderParameters.from_blocks(
    Q=[[1]], R=[[1]], U=[[0.5]], V=[[0.5]], h=[[1], [1]], v=[[1], [1]], D=[[0]]
)


def test_a_trained_student_forgets_under_sgd_too():
    stages = [ld.Stage(20, 1, eta_J=0.5)] * 2
    runs = ld.simulate(ld.Experiment(KNOWS_A, stages, "linear"), N=50, times=[0, 40])
    # From one teacher to the other, ε goes from 0 to 1 − V.
    np.testing.assert_allclose(runs.forgetting[0], [0, 0.5], atol=1e-5)
    np.testing.assert_allclose(runs.transfer[0], [0, 0.5], atol=1e-5)
    np.testing.assert_allclose(
        runs.mean("forgetting_matrix"), [[0.5, 0]] * 2, atol=2e-3
    )
    np.testing.assert_allclose(runs.mean("stage_error")[1], [0.5, 0], atol=1e-5)


def adapting(entry, **changes):
    options = {"eta_A": 0.3, "eta_D": 0.3, "beta": 1} | changes
    return ld.Experiment(
        KNOWS_A, [ld.Stage(60, 1, on_entry=entry, **options)], "linear"
    )


TIMES = np.append(1e-9, np.arange(2, 61, 2))


@pytest.mark.optimised
@pytest.mark.slow
def test_a_real_lora_start_learns_as_in_sgd():
    def solved(seed):
        return ld.solve(
            adapting(ld.NewAdapter([[0]], 1, N=400, seed=seed)), times=TIMES
        )

    theory = jax.tree.map(lambda *x: np.stack(x), *map(solved, range(200)))
    np.testing.assert_allclose(theory.Phi[:, 0], 1, 1e-8)
    overlaps = 20 * np.stack([theory.Gamma[:, 0, 0, 0], theory.Lambda[:, 0, 0, 0]])
    assert all(stats.kstest(each, "norm").pvalue > 0.01 for each in overlaps)
    assert np.corrcoef(overlaps)[0, 1] == pytest.approx(0.5, abs=0.15)

    runs = ld.simulate(adapting(ld.NewAdapter([[0]], 1)), N=400, runs=100, times=TIMES)
    waits = [
        np.median((np.asarray(each.error)[..., 1] > 0.25).sum(axis=1))
        for each in (theory, runs)
    ]
    assert abs(waits[0] - waits[1]) <= 1
    assert np.median(theory.error[:, -1, 1]) < 1e-3


@pytest.mark.slow
def test_each_new_adapter_has_overlaps_of_its_own_from_the_draw():
    def overlaps(**changes):
        draw = ld.Draw(2, ld.Teachers.pair(1, 1.0), 2, init_std=0.0, **changes)
        stage = ld.Stage(1, on_entry=ld.NewAdapter(np.zeros((2, 2)), 2))
        solution = ld.solve(ld.Experiment(draw, [stage] * 2, "linear"), times=[1, 2])
        assert np.linalg.eigvalsh(solution.gram).min() > -1e-12
        return np.asarray(solution.Lambda).ravel()

    first = overlaps()
    assert len(set(first) | set(overlaps(seed=1))) == 8
    np.testing.assert_allclose(overlaps(N=100_000), first / 10, 0.1)


def test_too_few_dimensions_for_a_new_adapter():
    with pytest.raises(ValueError, match=r"N must exceed the 4 rows.*got 3"):
        adapting(ld.NewAdapter([[0]], 1, N=3))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        adapting(ld.NewAdapter([[0]], 0)),
        adapting(ld.NewAdapter([[0]], 1), eta_D=0),
        adapting(ld.NewAdapter([[1]], 0), eta_A=0),
        adapting(ld.NewAdapter([[0]], 1, overlap=[[0]])),
        adapting(ld.NewAdapter([[0]], 1), beta=None),
    ],
)
def test_an_adapter_that_can_never_move_warns(model):
    with pytest.warns(UserWarning, match="can never move"):
        solution = ld.solve(model, times=TIMES)
    assert solution.ok
    np.testing.assert_allclose(solution.error[:, 1], 0.5)


@pytest.mark.slow
def test_it_warns_under_sgd_too_but_not_of_a_beta_of_zero():
    with pytest.warns(UserWarning, match="can never move"):
        ld.simulate(adapting(ld.NewAdapter([[0]], 0)), N=400, runs=100, times=TIMES)
    assert not ld.solve(adapting(ld.NewAdapter([[0]], 1), beta=0), times=TIMES).doubts


def committee(init_std):
    return ld.committee(3, 2, duration=12, eta_J=0.5, noise=30, init_std=init_std)


@pytest.mark.optimised
@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        committee(1e-7),
        ld.LoRAParams(init_std=1e-12, noise=30),
        ld.LoRAParams(init_std=1e-10),
    ],
)
def test_too_small_a_start_warns(model):
    with pytest.warns(UserWarning, match="init_std"):
        assert ld.solve(model).ok


def test_twins_that_only_rounding_parts_are_doubted():
    Q = np.ones((2, 2))[None] + np.array([0, 1e-6])[:, None, None] * np.eye(2)
    starts = [ld.OrderParameters.from_blocks(Q=x, R=[[0], [0]], h=[[1, 1]]) for x in Q]
    twins, apart = (jax.tree.map(lambda x: x[None], each) for each in starts)
    accuracy, ok = checked_accuracy(None, None, 9), np.True_
    assert tiny_start(twins, apart, accuracy, ok)
    assert not tiny_start(twins, twins, accuracy, ok)
    assert not tiny_start(twins.replace(h=np.array([[[1, 2.0]]])), apart, accuracy, ok)


@pytest.mark.optimised
@pytest.mark.parametrize("stage", [{}, {"duration": 100, "noise": 3}])
def test_a_solve_that_rounding_decides_says_so(stage):
    """It fails or not by the sign of a rounding error in the units' distance."""
    model = committee(1e-12)
    with pytest.warns((RuntimeWarning, UserWarning), match="init_std"):
        assert ld.solve(model.replace(stages=[model.stages[0].replace(**stage)])).doubts


@pytest.mark.optimised
def test_a_small_start_that_is_resolved_does_not():
    tight = {"rtol": 1e-10, "atol": 1e-20}
    for model, promised in (
        (committee(1e-5), 1e-5),
        (ld.LoRAParams(init_std=1e-7), 1e-4),
    ):
        found, wanted = ld.solve(model), ld.solve(model, **tight)
        np.testing.assert_allclose(found.error, wanted.error, promised)


FLOAT32 = """
import sys, warnings, jax, numpy as np, lora_dynamics as ld
from lora_dynamics._experiment.experiment import initial_state
jax.config.update("jax_enable_x64", sys.argv[2] == "64")
start = jax.jit(lambda draw: initial_state(draw)[0])
numbers = []
for seed, N in enumerate([50, 1000, 10**6, 10**9]):
    params = ld.LoRAParams(seed=seed, N=N, init_std=1)
    state = start(params.experiment().start)
    numbers += [(state.gram - np.eye(15)).ravel() * min(N, 1000) ** 0.5, state.h.ravel()]
many = ld.sequence(params, ld.Teachers.many(1, np.eye(3)), [0, 1, 2], adapter="merge")
numbers += [many.stages[2].on_entry[1].overlap.ravel() * N**0.5]
np.save(sys.argv[1], np.concatenate(numbers))
with warnings.catch_warnings(record=True) as caught:
    ld.LoRAParams(seed=2**24 + 1)
assert bool(caught) == (sys.argv[2] == "32")
"""


@pytest.mark.slow
def test_a_seed_gives_one_start_in_either_precision(tmp_path):
    for bits in "32", "64":
        command = [sys.executable, "-c", FLOAT32, tmp_path / bits, bits]
        subprocess.run(command, check=True)
    low, high = (np.load(tmp_path / f"{bits}.npy") for bits in (32, 64))
    np.testing.assert_allclose(low, high, atol=3e-5)
