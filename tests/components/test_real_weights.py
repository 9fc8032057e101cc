"""Users' components in each engine, against real weights under `jax.grad`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy.integrate import solve_ivp

import lora_dynamics as ld
from components import own
from components.own import K, N, Small, experiment, stage


def real_start(model):
    """Weights with the model's first overlaps, and both teachers."""
    gram = np.asarray(ld.solve(model, times=[0, 3]).gram[0])
    W = np.sqrt(N) * np.pad(np.linalg.cholesky(gram), [(0, 0), (0, N - len(gram))])
    return W[:K], W[K:-2], W[-2:]


def assert_reaches(state, w, teachers, tolerance):
    W = np.vstack([w["J"], w["A"], teachers])
    found = state.gram, state.D, state.h, state.beta, state.adapter.length
    wanted = W @ W.T / N, w["D"], w["h"], w["beta"], w["length"]
    for pair in zip(found, wanted, strict=True):
        np.testing.assert_allclose(*pair, atol=tolerance)
    rows = own.student(w)
    np.testing.assert_allclose(state.Q_adapted, rows @ rows.T / N, atol=3 * tolerance)


@pytest.mark.core
def test_the_ode_is_the_gradient_flow_of_real_weights():
    model = experiment(ld.Stage(1), stage(2, batch_size=1e14))
    solution = ld.solve(model, times=[0, 3], rtol=1e-10)
    J, A, teachers = real_start(model)
    B, h = teachers[1:], np.asarray(solution.h[0])
    first = own.hinted(own.weights() | {"J": J, "A": A, "h": h}, B)

    def loss(w):
        rows, c = jnp.vstack([own.student(w), B]), jnp.append(w["h"][1], 1.0)
        C = rows @ rows.T / N
        root = jnp.sqrt(1 + jnp.diag(C))
        error = c @ jnp.arcsin(C / jnp.outer(root, root)) @ c / np.pi
        return error + own.penalty(w, first, B)

    y0, unravel = ravel_pytree(first)

    @jax.jit
    def field(_, y):
        return ravel_pytree(own.velocity(unravel(y), jax.grad(loss)(unravel(y))))[0]

    end = solve_ivp(field, (0, 2), y0, "DOP853", rtol=1e-11, atol=1e-13).y[:, -1]
    assert_reaches(solution.state(), unravel(end), teachers, 1e-8)


@pytest.mark.parametrize("size", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_dense_steps_are_those_of_real_weights(size, monkeypatch):
    X = np.random.default_rng(1).normal(size=(size, N))
    # The same inputs at every step, of a shape and a size that no other test has.
    monkeypatch.setattr("lora_dynamics._sgd.dense.Dense.inputs", lambda *_: X)
    options = {"engine": "dense", "times": [0]}
    resting = ld.simulate(experiment(ld.Stage(0)), **options)
    J, A, teachers = (resting.weights[name][0] for name in ("J", "A", "teachers"))
    B, h = teachers[1], resting.h[0, 0]
    w = first = own.hinted(own.weights() | {"J": J, "A": A, "h": h}, B)

    @jax.jit
    @jax.grad
    def slopes(w):
        def g(rows):
            return jax.scipy.special.erf(X @ rows.T / np.sqrt(2 * N))

        mistakes = g(own.student(w)) @ w["h"][1] + g(B)[:, 0]
        return (mistakes**2).mean() / 2 + own.penalty(w, first, B)

    for _ in range(6):
        w = jax.tree.map(lambda x, v: x + v / N, w, own.velocity(w, slopes(w)))
    model = experiment(stage(6 / N, batch_size=size))
    runs = ld.simulate(model, engine="dense", times=[6 / N])
    assert_reaches(runs.state(), w, teachers[:, 0], 1e-10)


@pytest.mark.optimised
@pytest.mark.slow
def test_reduced_runs_follow_the_ode():
    model = experiment(ld.Stage(1, eta_J=0.3), stage(2, noise=0.5))
    solution = ld.solve(model, times=[0, 3])
    runs = ld.simulate(model, runs=16, N=2000, times=[0, 3])
    for name in "gram", "D", "h", "beta", "error":
        allowed = 5 * runs.spread(name) / 4 + 1e-3
        assert (abs(runs.mean(name) - getattr(solution, name)) <= allowed).all()
    assert abs(solution.gram[1] - solution.gram[0]).max() > 0.1


@pytest.mark.slow
def test_a_penalty_on_the_size_is_weight_decay():
    params = ld.LoRAParams(
        K=2, M=1, source_duration=20, target_duration=20, init_std=0.3
    )
    own_way = ld.solve_lora(params.replace(penalties=[Small(0.05)]), rtol=1e-9)
    built_in = ld.solve_lora(params.replace(adapter_decay=0.9 * 0.05), rtol=1e-9)
    np.testing.assert_allclose(own_way.gram, built_in.gram, atol=1e-7)
    np.testing.assert_allclose(own_way.D, built_in.D, atol=1e-7)


@pytest.mark.slow
def test_merging_leaves_any_adapter_its_error():
    merged = ld.Stage(1, on_entry=ld.MergeAdapter())
    solution = ld.solve(experiment(ld.Stage(1, beta=2), merged))
    np.testing.assert_allclose(*solution.stage_error, rtol=1e-10)
    assert not solution.Phi[-1].any()


@pytest.mark.slow
def test_a_stiff_penalty_has_the_right_gradient_at_rest():
    """A and D are zero and stay so, and a derivative in them decays at the rate 400."""

    def size(scale):
        start = ld.OrderParameters.from_blocks(
            Q=[[1.0]], R=[[0.0]], h=[[0.0]], D=scale * jnp.ones((1, 1))
        )
        resting = ld.Stage(5, eta_D=1, beta=0, penalties=Small(400.0))
        return ld.solve(ld.Experiment(start, [resting]), times=[0.01, 5]).D[:, 0, 0]

    np.testing.assert_allclose(jax.jacfwd(size)(0.0), [np.exp(-4), 0], atol=2e-2)
