"""Sequential ridge against exact fractions, dense formulas and its own theorems."""

import jax
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import lora_dynamics as ld
from lora_dynamics.linear import _ridge
from lora_dynamics.linear._svd import WIDE, decompose

WORKED = [([[2, 0, 0]], [5]), ([[1, 1, 0]], [5]), ([[1, 2, 2]], [0])]
ROWS, FEATURES = 5, 12
seeds = st.integers(0, 2**32 - 1)
ridges = st.sampled_from([0.0, 1e-3, 0.5, 20.0])


def random_tasks(seed, features=FEATURES):
    """Four tasks of unequal size and any rank, zero included. The longest is fixed."""
    rng = np.random.default_rng(seed)
    tasks = []
    for rows in rng.permutation([ROWS, *rng.integers(1, ROWS + 1, 3)]):
        rank = rng.integers(0, rows + 1)
        X = rng.normal(size=(rows, rank)) @ rng.normal(size=(rank, features))
        tasks.append((X, rng.normal(size=rows)))
    return tasks


def dense_weights(tasks, ridge, memory=0, step="constrained"):
    """Least squares on the stacked problem, in a basis of the allowed directions."""
    features = tasks[0][0].shape[1]
    w, kept, weights = np.zeros(features), np.zeros((1, features)), []
    for X, y in tasks:
        free = scipy.linalg.null_space(kept, rcond=1e-10)
        basis = free if step == "constrained" else np.eye(features)
        A = np.vstack([X @ basis, np.sqrt(ridge) * np.eye(basis.shape[1])])
        move = basis @ scipy.linalg.pinv(A, atol=1e-10)[:, : len(y)] @ (y - X @ w)
        w = w + free @ (free.T @ move)
        weights.append(w)
        kept = np.vstack([kept, scipy.linalg.orth(X.T, rcond=1e-10).T[:memory]])
    return np.array(weights)


def assert_theorem_and_bound(result):
    assert_allclose(result.forgetting_by_overlap, result.forgetting, 1e-10, 1e-20)
    assert (result.forgetting <= result.bound * (1 + 1e-10) + 1e-20).all()


def test_worked_example():
    result = ld.linear.sequential_ridge(WORKED, ridge=1)
    assert_allclose(result.weights, [[2, 0, 0], [3, 1, 0], [2.5, 0, -1]], 0, 1e-14)
    for table in result.forgetting, result.forgetting_by_overlap:
        assert_allclose(table, [[0, 4, 1], [0, 0, 9 / 4], [0, 0, 0]], 0, 1e-14)
    assert_allclose(result.loss[0], [1, 1, 0], 0, 1e-14)
    assert_allclose(result.overlap[0], [0, 0.5**0.5, 1 / 3])
    assert_allclose(result.bound[0], [0, 4, 9])


@pytest.mark.parametrize(
    ("step", "last"), [("constrained", [2, 1.5, -2]), ("projected", [2, 1, -0.8])]
)
def test_worked_example_with_full_memory(step, last):
    result = ld.linear.sequential_ridge(WORKED, ridge=1, memory=1, step=step)
    assert_allclose(result.weights[-1], last)


def test_the_sum_takes_each_steps_own_overlap():
    tasks = [([[1, 0, 0]], [0]), ([[1, 0, 0]], [2]), ([[0, 1, 0]], [0])]
    result = ld.linear.sequential_ridge(tasks, ridge=1)
    assert result.overlap[0, 2] == 0
    assert_allclose([result.forgetting_by_overlap[0, 2], result.bound[0, 2]], 1)


@given(seeds, ridges, st.sampled_from([0, 2]), st.booleans())
def test_random_tasks(seed, ridge, memory, projected):
    tasks = random_tasks(seed)
    step = "projected" if projected and memory else "constrained"
    result = ld.linear.sequential_ridge(tasks, ridge, memory=memory, step=step)
    W = dense_weights(tasks, ridge, memory, step)
    assert_allclose(result.weights, W, 1e-9, 1e-10)
    direct = [((X @ (W - W[s]).T) ** 2).sum(0) for s, (X, _) in enumerate(tasks)]
    assert_allclose(result.forgetting, np.triu(direct), 1e-9, 1e-18)
    loss = [((W @ X.T - y) ** 2).sum(1) for X, y in tasks]
    assert_allclose(result.loss, loss, 1e-9, 1e-18)
    assert_theorem_and_bound(result)


@given(seeds, ridges, st.sampled_from(["ogd", "pca_ogd"]))
def test_full_memory_forgets_nothing(seed, ridge, method):
    tasks = random_tasks(seed)
    result = ld.linear.sequential_ridge(tasks, ridge, memory=99, method=method)
    assert result.forgetting.max() < 1e-20
    assert_allclose(result.weights, dense_weights(tasks, ridge, ROWS), 1e-8, 1e-10)


def test_a_remembered_task_cannot_be_relabelled():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROWS, FEATURES))
    tasks = [(X, rng.normal(size=ROWS)) for _ in range(4)]
    W = ld.linear.sequential_ridge(tasks, 0, memory=ROWS).weights
    assert_allclose(W, np.tile(np.linalg.pinv(X) @ tasks[0][1], (4, 1)), 1e-12)


def test_pca_memory_lowers_the_bound_to_the_next_singular_value():
    X = np.eye(ROWS, FEATURES) * np.arange(ROWS, 0, -1)[:, None]
    tasks = [(X, np.zeros(ROWS)), (X, np.eye(ROWS)[2])] * 2
    result = ld.linear.sequential_ridge(tasks, memory=2)
    assert_allclose([result.forgetting[0, 1], result.bound[0, 1]], 1)


def test_ogd_protects_real_rows_chosen_by_the_seed():
    rng = np.random.default_rng(0)
    tasks = [(rng.normal(size=(n, FEATURES)), rng.normal(size=n)) for n in (3, 5, 4, 2)]
    choices = set()
    for seed in range(8):
        result = ld.linear.sequential_ridge(tasks, memory=2, method="ogd", seed=seed)
        assert_theorem_and_bound(result)
        W = np.asarray(result.weights)
        still = np.abs(tasks[0][0] @ (W[-1] - W[0])) < 1e-12
        assert still.sum() == 2
        choices.add(tuple(still))
    assert len(choices) > 1


def test_duplicate_rows_a_zero_task_and_integers():
    twice = np.array([[1, 1], [1, 1], [0, 0]]), np.array([1, 3, 7])
    tasks = [twice, ([[0, 0]], [4]), ([[1, 0]], [0])]
    result = ld.linear.sequential_ridge(iter(tasks), ridge=0)
    assert_allclose(result.weights, [[1, 1], [1, 1], [0, 1]], 0, 1e-14)
    assert_allclose(result.forgetting[:, 2], [2, 0, 0], 0, 1e-14)
    alone = ld.linear.sequential_ridge([twice], memory=1)
    assert_allclose(alone.weights, [[1, 1]])


@pytest.mark.parametrize("ridge", [0.0, 0.3])
def test_derivative_in_ridge(ridge):
    tasks = [*random_tasks(3)[:2], (np.zeros((ROWS, FEATURES)), np.ones(ROWS))]
    tasks.append(random_tasks(5)[0])

    def totals(ridge):
        result = ld.linear.sequential_ridge(tasks, ridge)
        tables = result.forgetting, result.forgetting_by_overlap, result.bound
        return jax.numpy.stack(tables).sum(axis=(1, 2))

    h = 1e-6
    one_sided = (4 * totals(ridge + h) - totals(ridge + 2 * h) - 3 * totals(ridge)) / 2
    assert np.abs(one_sided).min() > 1e-3 * h
    assert_allclose(jax.jacrev(totals)(ridge), one_sided / h, 1e-6)


def test_traced_ridge_is_batched_and_a_negative_one_is_nan():
    def forgetting(ridge):
        return ld.linear.sequential_ridge(WORKED, ridge).forgetting[0, 1]

    values = jax.jit(jax.vmap(forgetting))(np.array([1.0, 0.0, -0.5]))
    assert_allclose(values, [4, 25 / 4, np.nan])


def test_a_derivative_in_X_is_refused():
    with pytest.raises(TypeError, match="no derivative in a task's X"):
        jax.grad(lambda X: ld.linear.sequential_ridge([(X, [1])]).weights.sum())(
            np.ones((1, 3))
        )


@given(seeds, st.integers(0, 10), st.integers(0, 8))
def test_wide_svd_resolves_small_singular_values(seed, decades, rank):
    rng = np.random.default_rng(seed)
    left = np.linalg.qr(rng.normal(size=(8, 8)))[0]
    right = np.linalg.qr(rng.normal(size=(WIDE, 8)))[0].T
    values = np.logspace(0, -decades, 8) * (np.arange(8) < rank)
    X = left * values @ right
    U, S, V = map(np.asarray, decompose(X))
    assert np.count_nonzero(S) == rank
    assert_allclose(S, values, 0, 1e-14)
    assert_allclose(U * S @ V, X, 0, 1e-14)
    assert_allclose(V @ V.T, np.diag(values > 0), 0, 1e-10)


def test_wide_tasks_in_separate_blocks(monkeypatch):
    """A features × features matrix would take 80 GB."""
    monkeypatch.setattr(_ridge, "_BLOCK", 1)
    rng = np.random.default_rng(0)
    embedding = np.linalg.qr(rng.normal(size=(100_000, FEATURES)))[0].T
    tasks = random_tasks(1)
    wide = [(X @ embedding, y) for X, y in tasks]
    result = ld.linear.sequential_ridge(wide, 0, memory=2)
    assert_allclose(result.weights, dense_weights(tasks, 0, 2) @ embedding, 0, 1e-12)
    assert result.forgetting.max() > 1e-3
    assert_theorem_and_bound(result)


GOOD = ([[1.0, 2.0]], [1.0])


@pytest.mark.parametrize(
    ("tasks", "options", "message"),
    [
        ([], {}, "tasks must hold at least one"),
        (None, {}, "tasks must be a list"),
        ([GOOD, (1, 2, 3)], {}, "task 1 must be a pair"),
        ([GOOD, (np.array([[1, np.nan]]), [1])], {}, "X of task 1 must be finite"),
        ([GOOD, ([[1, 2]], [np.inf])], {}, "y of task 1 must be finite"),
        ([GOOD, ([[1, 2, 3]], [1])], {}, "X of task 1 must have 2 features"),
        ([GOOD, ([[1, 2]], [1, 2])], {}, r"y of task 1 must have shape \(1,\)"),
        ([([1, 2], [1])], {}, r"X of task 0 must have shape \[row, feature\]"),
        ([(np.zeros((0, 2)), [])], {}, "X of task 0 must have shape"),
        ([([[1, 2], [3]], [1, 2])], {}, "X of task 0 must have rows of equal"),
        ([GOOD], {"ridge": -1}, "ridge must be finite and at least 0, got -1"),
        ([GOOD], {"ridge": np.nan}, "ridge must be finite"),
        ([GOOD], {"memory": -1}, "memory must be at least 0"),
        ([GOOD], {"method": "pca"}, "method must be one of"),
        ([GOOD], {"step": "after"}, "step must be one of"),
        ([GOOD] * 1001, {}, "at most 1000 tasks"),
        ([(np.ones((10**6, 2)), np.ones(10**6))] + [GOOD] * 99, {}, "limit is 4 GiB"),
    ],
)
def test_bad_input(tasks, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ld.linear.sequential_ridge(tasks, **options)
