"""Angles, task orders and online regret, against SciPy, plain loops and closed forms."""

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.special
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import lora_dynamics as ld

seeds = st.integers(0, 2**32 - 1)
LOSSES = {
    "absolute": lambda z, y: np.abs(z - y),
    "huber": lambda z, y: scipy.special.huber(1, z - y),
    "hinge": lambda z, y: np.maximum(0, 1 - y * z),
}


@given(seeds)
def test_angles_match_scipy(seed):
    rng = np.random.default_rng(seed)
    X1, X2 = rng.normal(size=(5, 3)) @ rng.normal(size=(3, 9)), rng.normal(size=(2, 9))
    angles = scipy.linalg.subspace_angles(X1.T, X2.T)[::-1]
    assert_allclose(ld.linear.principal_angles(X1, X2), angles, 1e-10)
    assert_allclose(ld.linear.dixmier_angle(X2, X1), angles[0], 1e-10)
    V1, V2 = scipy.linalg.orth(X1.T), scipy.linalg.orth(X2.T)
    assert_allclose(np.abs(ld.linear.overlap(X1, X2)), np.abs(V1.T @ V2), 0, 1e-10)


def test_a_tiny_angle_and_a_zero_matrix():
    assert_allclose(ld.linear.dixmier_angle([[1, 0]], [[1, 1e-11]]), 1e-11, 1e-4)
    assert ld.linear.dixmier_angle([[1, 0]], [[0, 0]]) == np.pi / 2
    assert ld.linear.overlap([[1, 0]], [[0, 0]]).shape == (1, 0)


def solvable_tasks(seed):
    """Three tasks of rank 2, nearly parallel or far apart, on any scale."""
    rng = np.random.default_rng(seed)
    spread, scale = 10 ** rng.uniform(-2, 1, 2)
    inputs = scale * (rng.normal(size=(1, 2, 4)) + spread * rng.normal(size=(3, 2, 4)))
    solution = rng.normal(size=4)
    return [(X, X @ solution) for X in inputs], solution


@given(seeds, st.sampled_from(["cyclic", "random"]))
def test_revisit_matches_a_plain_loop(seed, order):
    tasks, solution = solvable_tasks(seed)
    visits = ld.linear.revisit(tasks, 300, order, seed=seed)
    w, seen = np.zeros(4), []
    for t, k in enumerate(np.asarray(visits.order)[:12]):
        X, y = tasks[k]
        w = w + np.linalg.pinv(X) @ (y - X @ w)
        seen.append(tasks[k])
        mean = np.mean([np.sum((X @ w - y) ** 2) for X, y in seen])
        assert_allclose(visits.forgetting[t], mean, 1e-7, 1e-18)
    scale = max(np.linalg.norm(X, 2) for X, _ in tasks) ** 2 * solution @ solution
    assert_allclose(visits.bound[-1], scale * 9 * 2 / 300)  # T² = 9 too.


@given(seeds)
def test_evrons_bounds_hold(seed):
    tasks, _ = solvable_tasks(seed)
    cycle = ld.linear.revisit(tasks, 300)
    assert cycle.order[:4].tolist() == [0, 1, 2, 0]
    assert (cycle.forgetting <= cycle.bound).all()
    runs = [ld.linear.revisit(tasks, 300, "random", seed=run) for run in range(10)]
    assert (np.mean([run.forgetting for run in runs], axis=0) <= runs[0].bound).all()


def test_the_cyclic_bound_waits_for_a_task_of_full_rank():
    tasks = [([[1, 0]], [0]), ([[1, 1]], [1]), (np.eye(2), [0, 1])]
    visits = ld.linear.revisit(tasks)
    assert_allclose(visits.forgetting, [0, 1 / 8, 0], 0, 1e-15)
    assert_allclose(visits.bound, [2, 2, 0])
    assert_allclose(visits.weights, [0, 1], 0, 1e-15)


@pytest.mark.parametrize(("count", "rounded"), [(16, 0.448), (1000, 0.910)])
def test_adversarial_sequence(count, rounded):
    loss = ld.linear.revisit(ld.linear.adversarial_tasks(count)).forgetting[-1]
    k = np.ceil(np.sqrt(count))
    assert_allclose(loss, np.cos(np.pi / 2 / k) ** (2 * k) * (1 - (k + 1) / 2 / count))
    assert round(float(loss), 3) == rounded


def stream(seed, loss):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(40, 3))
    y = X @ rng.normal(size=3) + rng.normal(size=40)
    return X, np.sign(y) if loss == "hinge" else y


@given(seeds, st.sampled_from(list(LOSSES)), st.floats(0.1, 10), st.floats(1e-3, 3))
def test_online_descent_and_its_bound(seed, loss, radius, rate):
    (X, y), value = stream(seed, loss), LOSSES[loss]
    result = ld.linear.online_gradient_descent(
        X, y, radius=radius, rate=rate, loss=loss
    )
    W, best = np.asarray(result.weights), np.asarray(result.comparator)
    z = np.sum(W[:-1] * X, axis=1)
    slopes = (value(z + 1e-7, y) - value(z - 1e-7, y)) / 2e-7
    assert not W[0].any()
    assert_allclose(np.diff(W, axis=0), -rate * slopes[:, None] * X, 0, 1e-6)
    assert_allclose(result.regret, np.sum(value(z, y) - value(X @ best, y)), 0, 1e-10)
    assert np.linalg.norm(best) <= radius * (1 + 1e-12)
    assert result.gap < 1e-2
    assert result.regret + result.gap <= result.bound


def test_the_comparator_solves_the_linear_programme():
    X, y = stream(0, "absolute")
    result = ld.linear.online_gradient_descent(X, y, radius=10)
    least = -scipy.optimize.linprog(y, A_eq=X.T, b_eq=np.zeros(3), bounds=(-1, 1)).fun
    excess = np.abs(X @ result.comparator - y).sum() - least
    assert -1e-9 <= excess <= result.gap + 1e-9 < 1e-4
    assert_allclose(result.bound, 10 * np.linalg.norm(X, axis=1).max() * np.sqrt(40))


def test_the_comparator_stops_at_the_radius():
    X = np.tile([1.0, 0, 0], (40, 1))
    result = ld.linear.online_gradient_descent(X, np.full(40, 3), rate=1e-4)
    assert_allclose(result.comparator, [1, 0, 0], 0, 1e-6)
    assert_allclose(result.regret, 40 - 1e-4 * 780, 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ld.linear.overlap([[1, 2]], [[1]]), "X2 must have 2 features"),
        (lambda: ld.linear.principal_angles([[np.nan]], [[1]]), "X1 must be finite"),
        (lambda: ld.linear.revisit([([[1]], [0]), ([[1]], [1])]), "share an exact"),
        (lambda: ld.linear.revisit([([[1]], [0])], 0), "steps must be at least 1"),
        (lambda: ld.linear.revisit([([[1]], [0])], 10**10), "limit is 4 GiB"),
        (lambda: ld.linear.revisit([([[1]], [0])], order="any"), "order must be one"),
        (lambda: ld.linear.adversarial_tasks(0), "count must be from 1"),
        (lambda: ld.linear.online_gradient_descent([[1]], [1], rate=0), "rate must"),
        (
            lambda: ld.linear.online_gradient_descent([[1]], [0], loss="hinge"),
            "y must be -1 or 1",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
