"""Replay, consolidation, mini-batches, adapter decay, learnt β, schedules and sequences."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lora_dynamics as ld
from lora_dynamics._experiment.paths import get, put
from lora_dynamics._ode.solve import checked_accuracy, solve_checked

SIMILARITY = [[1, 0.6, 0.2], [0.6, 1, -0.3], [0.2, -0.3, 1]]


def each_option_in_a_stage_of_its_own():
    teachers = ld.Teachers.many([2, 1, 2], SIMILARITY, v=[[1, 0.5], [-1.5], [0.7, 1]])
    draw = ld.Draw(3, teachers, 2, "random_D", N=2000, init_std=0.7)
    adapt = {"eta_A": 0.9, "eta_D": 0.9, "eta_h": 0.5, "noise": 0.3}
    renewal = [ld.MergeAdapter(), ld.NewAdapter(np.eye(3, 2), 0.5, np.eye(2, 3) / 4)]
    stages = [
        ld.Stage(1, eta_J=optax.linear_schedule(2, 0, 1), eta_h=ld.Curve([0, 2, 0])),
        ld.Stage(1, 1, beta=ld.Curve([0.5, 2]), decay_A=0.3, decay_D=0.2, **adapt),
        ld.Stage(1, 2, eta_beta=3, on_entry=renewal, **adapt),
        ld.Stage(
            1,
            1,
            eta_J=2,
            replay=ld.Curve([1, 0.2]),
            replay_task=2,
            batch_size=3,
            **adapt,
        ),
        ld.Stage(1, 0, eta_J=0.5, eta_beta=3, consolidation=[2, 0, 0.5], **adapt),
    ]
    return ld.Experiment(draw, stages)


@pytest.mark.optimised
@pytest.mark.slow
def test_theory_meets_simulation_with_each_option():
    experiment, times = each_option_in_a_stage_of_its_own(), np.linspace(0, 5, 11)
    solution, runs = (
        ld.solve(experiment, times=times),
        ld.simulate(experiment, runs=16, times=times),
    )
    for name in "error", "gram", "D", "h", "beta":
        gap = np.abs(runs.mean(name) - getattr(solution, name))
        # A step's rate is that at its start, which is off by a term of order 1/N.
        np.testing.assert_array_less(gap, 5 * runs.spread(name) / 4 + 1 / 2000, name)
    assert abs(solution.beta[6] - solution.beta[4]) > 3 * runs.spread("beta")[6]

    error = solution.stage_error
    expected = [
        error[4, 0] - error[4, 0],
        error[4, 1] - error[3, 1],
        error[4, 2] - error[2, 2],
    ]
    np.testing.assert_allclose(solution.forgetting_matrix[4], expected)
    np.testing.assert_allclose(
        solution.forgetting_matrix[1], [error[1, 0] - error[0, 0], 0, 0]
    )


def test_a_schedule_of_beta_runs_through_a_stage_too_short_for_a_step():
    experiment = each_option_in_a_stage_of_its_own()
    stages = [stage.replace(duration=1e-6) for stage in experiment.stages]
    times = np.linspace(0, 5e-6, 11)
    runs = ld.simulate(experiment.replace(stages=stages), runs=16, times=times)
    np.testing.assert_allclose(runs.mean("beta"), [0, 0, 0, 1.25] + [2] * 7)


ETA, NOISE, V = 0.4, 0.3, 0.5


def perceptron(**options):
    """A linear unit that knows task A and is shown task B; one compilation serves all."""
    start = ld.OrderParameters.from_blocks(
        Q=[[1]], R=[[1]], U=[[V]], V=[[V]], h=[[1], [1]], v=[[1], [1]]
    )
    off = {
        "eta_J": ld.Curve([ETA] * 3),
        "replay": 0,
        "batch_size": 1,
        "consolidation": 0,
    }
    stage = ld.Stage(60, 1, noise=NOISE, **off | options)
    return ld.solve(ld.Experiment(start, [stage], "linear"), rtol=1e-10)


def test_mini_batches_lower_the_noise_floor():
    floor = NOISE**2 * (ETA / 4) / (2 * (2 - ETA / 4))
    assert perceptron(batch_size=4).error[-1, 1] == pytest.approx(floor, rel=1e-7)


@pytest.mark.parametrize(
    ("option", "share_of_A"), [({"replay": 0.3}, 0.3), ({"consolidation": 3}, 0.75)]
)
def test_the_student_settles_between_the_teachers(option, share_of_A):
    R = share_of_A + (1 - share_of_A) * V
    assert perceptron(**option).R[-1, 0, 0] == pytest.approx(R, rel=1e-8)


@pytest.mark.slow
def test_the_slope_at_a_fixed_point_that_consolidation_makes_stiff():
    """Nothing moves, so only the bound on the step keeps the derivative stable."""

    def overlap(v):
        start = ld.OrderParameters.from_blocks(Q=[[1]], R=[[1]], h=[[1]], v=[[v]])
        stage = ld.Stage(10, eta_J=0.5, consolidation=99)
        return ld.solve(ld.Experiment(start, [stage], "linear")).R[-1, 0, 0]

    assert jax.grad(overlap)(1.0) == pytest.approx(1 / (1 + 99), rel=1e-5)


def test_consolidation_pulls_as_its_penalty_says_while_beta_moves():
    """With no heads the inputs play no part, and SGD is plain descent on the penalty."""
    N, steps, strengths = 20, 60, np.array([2.0, 0.5])
    rng = np.random.default_rng(0)
    J, A, D, B = (rng.normal(size=shape) for shape in [(2, N), (1, N), (2, 1), (1, N)])
    start = ld.OrderParameters.from_weights(J=J, A=A, D=D, teachers=[B], h=[[0, 0]])
    rates = {"eta_J": 0.3, "eta_A": 0.2, "eta_D": 0.1}
    stage = ld.Stage(3, beta=ld.Curve([0.5, 2]), consolidation=strengths, **rates)
    run = ld.simulate(ld.Experiment(start, [stage], "linear"), N=N, times=[3])

    anchors = J + 0.5 * D @ A
    for beta in np.linspace(0.5, 2, steps, endpoint=False):
        pull = strengths[:, None] * (J + beta * D @ A - anchors) / N
        J, A, D = (
            J - 0.3 * pull,
            A - 0.2 * beta * D.T @ pull,
            D - 0.1 * beta * pull @ A.T / N,
        )
    W = np.vstack([J, A, B])
    np.testing.assert_allclose(run.gram[0, 0], W @ W.T / N, atol=1e-12)
    np.testing.assert_allclose(run.D[0, 0], D, atol=1e-12)


def test_a_scheduled_rate_acts_through_its_integral():
    solution = perceptron(eta_J=ld.Curve([0, 0, 0.1]))
    integral = 0.1 * solution.tau**3 / (3 * 60**2)
    np.testing.assert_allclose(
        solution.U[:, 0, 0], 1 - (1 - V) * np.exp(-integral), 1e-8
    )


ALL = ld.LoRAParams(
    K=2, M=1, activation="linear", adapter_init="cyclic", init_std=0.3, noise=0.2,
    eta_J=0.2, eta_h=0.2, eta_D=0.2, eta_A=ld.Curve([0.1, 0.3, 0.2]),
    source_duration=8, target_duration=8, replay=0.2, consolidation=[0.1, 0.3],
    batch_size=2, eta_beta=0.3, adapter_decay=0.05,
)  # fmt: skip


@pytest.mark.slow
def test_gradients_in_every_option_and_through_a_closure():
    @jax.jit
    @partial(jax.value_and_grad, argnums=(0, 1))
    def both(params, final_beta):
        params = params.replace(beta=optax.linear_schedule(1.0, final_beta, 16))
        solution = ld.solve(params, rtol=1e-10)
        return solution.forgetting[-1] + solution.error[150, 1] + solution.beta[-1]

    def loss(params, final_beta):
        return both(params, final_beta)[0]

    _, (in_params, in_final_beta) = both(ALL, 0.5)
    expected = float(loss(ALL, 0.5 + 1e-5) - loss(ALL, 0.5 - 1e-5)) / 2e-5
    assert in_final_beta == pytest.approx(expected, rel=1e-4)
    for name in (
        "eta_A",
        "replay",
        "consolidation",
        "eta_beta",
        "adapter_decay",
        "target_duration",
    ):
        direction = np.random.default_rng(0).uniform(0.5, 1, np.shape(get(ALL, name)))
        above, below = (
            loss(put(ALL, {name: get(ALL, name) + t * direction}), 0.5)
            for t in (0, -1e-6)
        )
        found = np.sum(get(in_params, name) * direction)
        assert found == pytest.approx(float(above - below) / 1e-6, rel=1e-4), name


def test_a_sweep_turns_an_option_on_and_resumes_with_a_function(tmp_path):
    def sweep(end):
        stage = ld.Stage(2, 1, eta_J=optax.linear_schedule(0.5, end, 2))
        experiment = ld.Experiment(
            ld.Draw(1, ld.Teachers.pair(1, 0), h=1), [stage], "linear"
        )
        axes = {"stages[0].replay": [0, 0.5]}
        return ld.sweep(experiment, axes, times=[2], keep=["U"], out=tmp_path)

    np.testing.assert_allclose(
        -sweep(0).U.squeeze(), np.array([1, 0.5]) * (1 - np.exp(-0.5)), 1e-3
    )
    assert sweep(0).U.size == 2
    with pytest.raises(ValueError, match="another sweep"):
        sweep(0.1)


def test_curves_are_stored_and_functions_refused(tmp_path):
    ld.save(tmp_path / "params", ALL)
    np.testing.assert_array_equal(
        ld.load(tmp_path / "params").eta_A.values, [0.1, 0.3, 0.2]
    )
    with pytest.raises(TypeError, match="Curve"):
        ld.save(tmp_path / "params", ALL.replace(beta=jnp.cos))


PARAMS = ld.LoRAParams(K=2, source_duration=20, target_duration=20, init_std=0.3)
TEACHERS = ld.Teachers.many(1, SIMILARITY)


@pytest.mark.slow
def test_an_adapter_is_merged_or_replaced_between_tasks():
    merged, replaced = (
        ld.sequence(PARAMS, TEACHERS, [0, 1, 2], adapter=how)
        for how in ("merge", "replace")
    )
    both = replaced.replace(stages=[*replaced.stages, merged.stages[2]])
    s = ld.solve(both, times=[20, 40, 40 + 1e-9, 60, 60 + 1e-9, 80])
    np.testing.assert_allclose(s.error[2, 0], s.error[0, 0], atol=1e-8)
    np.testing.assert_allclose(s.Q[4], s.Q_adapted[3], atol=1e-8)
    for renewed in 2, 4:
        assert np.abs(s.D[renewed]).max() < 1e-8 < np.abs(s.D[renewed + 1]).max()
    kept = ld.sequence(PARAMS, TEACHERS, [0, 1, 2])
    assert not kept.stages[2].on_entry


def test_like_stages_share_their_compiled_code():
    def loops_and_products(repeats):
        experiment = ld.sequence(PARAMS, TEACHERS, [0, 1, 2] * repeats, adapter="merge")
        text = solve_checked.lower(
            experiment, None, checked_accuracy(None, None, 99)
        ).as_text()
        return text.count("stablehlo.while"), text.count("dot_general")

    assert loops_and_products(2) == loops_and_products(10)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ld.LoRAParams(replay=1.5), "replay"),
        (lambda: ld.LoRAParams(replay=ld.Curve([0, 2])), "replay"),
        (lambda: ld.LoRAParams(eta_A=lambda t: 1 - t), "schedule of eta_A"),
        (lambda: ld.LoRAParams(eta_A=lambda t: 1 if t < 5 else 0), "eta_A.*jnp.where"),
        (lambda: ld.LoRAParams(beta=lambda t: jnp.ones(2)), "beta"),
        (lambda: ld.LoRAParams(noise=jnp.cos), "noise"),
        (lambda: ld.LoRAParams(batch_size=0), "batch_size"),
        (lambda: ld.LoRAParams(batch_size=1.5), "batch_size"),
        (lambda: ld.LoRAParams(consolidation=[1, 2]), "consolidation"),
        (lambda: ld.Curve([]), "values"),
        (lambda: ld.Teachers.many(1, [[1, 0.5], [0.4, 1]]), "similarity.*symmetric"),
        (lambda: ld.Teachers.many(1, 0.5 * np.eye(2)), "similarity.*diagonal"),
        (
            lambda: ld.Teachers.many(1, 1.9 * np.eye(3) - 0.9),
            "similarity.*semidefinite",
        ),
        (lambda: ld.Teachers.many([1, 2], SIMILARITY), "M must have 3"),
        (lambda: ld.sequence(PARAMS, TEACHERS, [0, 3]), "order"),
        (lambda: ld.sequence(PARAMS, TEACHERS, [0], adapter="drop"), "adapter"),
        (
            lambda: ld.tune(PARAMS.replace(beta=jnp.cos), ["beta"], ld.trade_off()),
            "Curve",
        ),
    ],
)
def test_bad_input(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
