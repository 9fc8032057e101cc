"""Random valid input against NumPy and SciPy, and random invalid input."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose
from random_cases import cases, pick, refused

import lora_dynamics as ld
from linear.test_networks import INPUTS, PARAMS, committee
from linear.test_ridge import WORKED, dense_weights
from linear.test_theory import LOSSES
from lora_dynamics import _checks
from lora_dynamics.linear._svd import WIDE, decompose


def shape_of(case, *shapes):
    """Each shape compiles, so a quick run meets only the first."""
    return shapes[case // 50 % len(shapes)]


def scale(rng, decades=30):
    return 10.0 ** pick(rng, 0, rng.uniform(-3, 3), rng.uniform(-decades, decades))


def matrix(rng, rows, features, rank=None):
    """Of any rank, with singular values from 0.1 to 1."""
    rank = rng.integers(min(rows, features) + 1) if rank is None else rank
    U, V = (np.linalg.qr(rng.normal(size=(n, rank)))[0] for n in (rows, features))
    return U * rng.uniform(0.1, 1, rank) @ V.T


def as_given(rng, X):
    """The same numbers, in one of the forms that users hold them in."""
    forms = np.asfortranarray, np.ndarray.tolist, jnp.asarray, np.ma.array
    return pick(rng, np.asarray, lambda X: X.astype(">f8"), *forms)(X)


@cases(20)
def test_ridge(case, rng):
    rows, features = shape_of(case, (5, 12), (6, 3), (1, 1), (3, WIDE))
    small = min(features, 12)
    sizes = rng.permutation([rows, *rng.integers(1, rows + 1, 3)])
    tasks = [(matrix(rng, n, small), rng.normal(size=n)) for n in sizes]
    ridge, memory = pick(rng, 0, 10 ** rng.uniform(-3, 2)), pick(rng, 0, 2)
    step = shape_of(case // 4, "constrained", "projected")
    W = dense_weights(tasks, ridge, memory, step)
    a, b = scale(rng, 30 if ridge else 240), scale(rng)
    embedding = np.linalg.qr(rng.normal(size=(features, small)))[0].T
    given = [(as_given(rng, a * X @ embedding), as_given(rng, b * y)) for X, y in tasks]
    result = ld.linear.sequential_ridge(given, ridge * a * a, memory=memory, step=step)

    size = 1 + np.abs(W).max()
    assert_allclose(np.asarray(result.weights) * a / b, W @ embedding, 0, 1e-9 * size)
    direct = np.triu(
        [((X @ (W - W[s]).T) ** 2).sum(0) for s, (X, _) in enumerate(tasks)]
    )
    for table in result.forgetting, result.forgetting_by_overlap:
        assert_allclose(np.asarray(table) / b**2, direct, 0, 1e-9 * size**2)
    assert (direct <= np.asarray(result.bound) / b**2 + 1e-9 * size**2).all()


@cases(10)
def test_angles(case, rng):
    features, *ranks = shape_of(case, (9, 3, 2), (3, 3, 2), (4, 1, 1), (WIDE, 2, 2))
    X1, X2 = (
        matrix(rng, *each) for each in zip((5, 2), [features] * 2, ranks, strict=True)
    )
    given = [as_given(rng, scale(rng, 280) * X) for X in (X1, X2)]
    V1, V2 = (scipy.linalg.orth(X.T, 1e-10) for X in (X1, X2))
    cosines = scipy.linalg.svdvals(V1.T @ V2)
    assert_allclose(np.cos(ld.linear.principal_angles(*given)), cosines, 0, 1e-10)
    assert_allclose(np.cos(ld.linear.dixmier_angle(*given)), cosines[0], 0, 1e-10)
    assert_allclose(np.abs(ld.linear.overlap(*given)), np.abs(V1.T @ V2), 0, 1e-8)


@cases(20)
def test_revisit(case, rng):
    count, rows, features = shape_of(case, (3, 2, 4), (5, 4, 3), (1, 1, 1))
    solution = scale(rng) * rng.normal(size=features)
    sizes = rng.permutation([rows, *rng.integers(1, rows + 1, count - 1)])
    inputs = [scale(rng) * matrix(rng, n, features) for n in sizes]
    tasks = [(as_given(rng, X), X @ solution) for X in inputs]
    visits = ld.linear.revisit(tasks, 300, pick(rng, "cyclic", "random"), seed=case)

    error, seen, losses = -solution, np.zeros(count), []
    projectors = [np.linalg.pinv(X, 1e-10) @ X for X in inputs]
    for k in np.asarray(visits.order):
        error, seen[k] = error - projectors[k] @ error, seen[k] + 1
        losses.append(seen @ [np.sum((X @ error) ** 2) for X in inputs] / seen.sum())
    length = np.linalg.norm(solution)
    assert_allclose(visits.weights, solution + error, 0, 1e-9 * length)
    most = max(np.linalg.norm(X) for X in inputs) * length
    assert_allclose(visits.forgetting, losses, 0, 1e-9 * most**2)


@cases(20)
def test_online_descent(case, rng):
    steps, features, loss = shape_of(
        case, (40, 3, "huber"), (40, 3, "hinge"), (3, 8, "absolute"), (1, 1, "hinge")
    )
    a, y = scale(rng), 3 * rng.normal(size=steps)
    X, y = a * matrix(rng, steps, features), np.sign(y) if loss == "hinge" else y
    radius, rate = 10 ** rng.uniform(-2, 2, 2) / [a, a**2]
    result = ld.linear.online_gradient_descent(
        as_given(rng, X), as_given(rng, y), radius=radius, rate=rate, loss=loss
    )
    W, best, value = (
        np.asarray(result.weights),
        np.asarray(result.comparator),
        LOSSES[loss],
    )
    z = np.sum(W[:-1] * X, axis=1)
    slopes = (value(z + 1e-7, y) - value(z - 1e-7, y)) / 2e-7
    assert_allclose(np.diff(W, axis=0), -rate * slopes[:, None] * X, 0, 1e-5 * rate * a)
    assert_allclose(result.regret, np.sum(value(z, y) - value(X @ best, y)), 0, 1e-9)
    assert result.regret <= result.bound
    rivals = best + radius * 10 ** rng.uniform(-4, 0, (99, 1)) * rng.normal(
        size=(99, features)
    )
    rivals /= np.maximum(1, np.linalg.norm(rivals, axis=1, keepdims=True) / radius)
    least = min(value(X @ w, y).sum() for w in rivals)
    assert value(X @ best, y).sum() <= least + float(result.gap) + 1e-9


@cases(10)
def test_tangent_features(case, rng):
    params = {name: rng.normal(size=x.shape) for name, x in PARAMS.items()}
    x = 10 ** rng.uniform(-3, 3) * rng.normal(size=(shape_of(case, 6, 1, 7), 4))
    features = ld.linear.tangent_features(committee, as_given(rng, x), params=params)
    hidden = np.tanh(x @ params["W"].T)
    in_W = (params["a"] * (1 - hidden**2))[:, :, None] * x[:, None]
    expected = np.hstack([in_W.reshape(len(x), -1), hidden])
    assert_allclose(features, expected, 1e-9, 1e-13 * np.abs(x).max())


@cases(10)
def test_optimizers(case, rng):
    method, dtype, tolerance = shape_of(
        case,
        ("pca_ogd", np.float32, 1e-3),
        ("ogd", float, 1e-10),
        ("pca_ogd", float, 1e-10),
    )
    optimizer = getattr(ld.linear, method)(3, tasks=2)
    update = rng.normal(size=20).astype(dtype)
    state, inputs = optimizer.init(update), [matrix(rng, 3, 20) for _ in range(2)]
    for X in inputs:
        state = ld.linear.remember(state, as_given(rng, scale(rng, 280) * X))
    free = scipy.linalg.null_space(np.vstack(inputs), 1e-10)
    assert_allclose(
        optimizer.update(update, state)[0], free @ free.T @ update, 0, tolerance
    )


def test_features_in_half_precision_can_be_remembered():
    optimizer, update = ld.linear.pca_ogd(1, tasks=1), jnp.ones(2, jnp.bfloat16)
    features = np.array([[3, 0]], jnp.bfloat16)
    state = ld.linear.remember(optimizer.init(update), features)
    assert optimizer.update(update, state)[0].tolist() == [0, 1]


@pytest.mark.parametrize("function", [ld.linear.sequential_ridge, ld.linear.revisit])
def test_endless_tasks_are_not_read_to_the_end(function, monkeypatch):
    monkeypatch.setattr(_checks, "MAX_BYTES", 48_000)
    tasks = itertools.repeat((X, Y), 10**4)
    with refused("at most 1000 tasks"):
        function(tasks)
    assert next(tasks)


@pytest.mark.parametrize("a", [1e-200, 1e200])
def test_scales_whose_squares_are_out_of_range(a):
    rows = a * np.eye(8, WIDE) * np.arange(8, 0, -1)[:, None]
    assert_allclose(decompose(rows).S / a, np.arange(8, 0, -1))
    result = ld.linear.sequential_ridge([(a * np.array(X), y) for X, y in WORKED])
    assert_allclose(result.bound[0, 1], 25 / 4)
    result = ld.linear.online_gradient_descent(a * X, Y)
    assert_allclose([result.weights[1, 0], result.bound / a], [1, 2])


def test_room_for_any_number_of_tasks():
    optimizer = ld.linear.pca_ogd(1, tasks=2**70)
    state = ld.linear.remember(optimizer.init(X), X)
    assert optimizer.update(np.ones(3), state)[0].tolist() == [0, 1, 1]


def test_a_small_task_counts_as_much_as_a_large_one():
    large, small = ([[1, 0]], [1]), ([[0, 1e-20]], [2e-20])
    assert_allclose(ld.linear.revisit([large, small]).weights, [1, 2])
    with refused("share an exact solution"):
        ld.linear.revisit([large, ([[1e-10, 0]], [2e-10])])


X, Y = np.array([[2.0, 0, 0]]), np.array([5.0])
OPTIMIZER = ld.linear.pca_ogd(1, tasks=1)
JUNK = ["1", {}, {1, 2}, object(), 1j, print]


def spoilt(rng, array):
    """Not a finite, real array of this one's shape."""
    holed = np.array(array, float)
    holed.flat[rng.integers(holed.size)] = pick(rng, np.nan, np.inf, -np.inf)
    wrong = array[None], array[:0], array + 1j, array.astype(str), [array.tolist(), 1]
    return pick(rng, holed, holed.tolist(), pick(rng, None, *JUNK), *wrong)


def bad_matrix(rng):
    return pick(rng, spoilt(rng, X), spoilt(rng, X), X[0])


def bad_number(rng):
    return pick(rng, -rng.uniform(), np.nan, np.inf, [1, 2], True, pick(rng, *JUNK))


def bad_count(rng):
    return pick(rng, -rng.integers(1, 99), rng.uniform(1, 9), np.nan, True, [1], *JUNK)


def bad_seed(rng):
    return pick(rng, bad_count(rng), 2**32 + rng.integers(99), None)


def bad_word(rng):
    return pick(rng, "", "OGD", 0, None, ["ogd"], np.array(["ogd", "hinge"]))


def bad_tasks(rng):
    task = pick(
        rng,
        *[(bad_matrix(rng), Y), (X, spoilt(rng, Y)), (X, [1, 2]), (X[:, :2], Y)],
        *[(X,), X, None],
    )
    whole = [], None, "XY", (X, Y), np.array(1.0), {"X": X}
    return pick(rng, [(X, Y), task], [task, (X, Y)], pick(rng, *whole))


def bad_model(rng):
    return pick(
        rng,
        *[
            None,
            "net",
            lambda w, x: (x, x),
            lambda w, x: x.argmax(),
            lambda w, x: x[:0],
        ],
        *[lambda x: x, lambda w, x: w["a"] @ x, lambda w, x: np.tanh(x)],
    )


def bad_params(rng):
    return pick(
        rng, {}, 1.0, np.arange(3), np.zeros(0), PARAMS | {"a": np.full(2, np.nan)}
    )


TASKS = {"tasks": ([(X, Y)] * 3, bad_tasks)}
PAIR = {"X1": (X, bad_matrix), "X2": (X, bad_matrix)}
ROOM = {
    "memory": (1, bad_count),
    "tasks": (1, lambda rng: pick(rng, bad_count(rng), 0)),
}
ARGUMENTS = {
    ld.linear.sequential_ridge: TASKS
    | {
        "ridge": (1, bad_number),
        "memory": (0, bad_count),
        "method": ("pca_ogd", bad_word),
        "step": ("constrained", bad_word),
        "seed": (0, bad_seed),
    },
    ld.linear.revisit: TASKS
    | {"steps": (3, bad_count), "order": ("cyclic", bad_word), "seed": (0, bad_seed)},
    ld.linear.overlap: PAIR,
    ld.linear.principal_angles: PAIR,
    ld.linear.dixmier_angle: PAIR,
    ld.linear.adversarial_tasks: {"count": (3, bad_count)},
    ld.linear.online_gradient_descent: {
        "X": (X, bad_matrix),
        "y": (Y, lambda rng: spoilt(rng, Y)),
        "radius": (1, bad_number),
        "rate": (1, bad_number),
        "loss": ("huber", bad_word),
    },
    ld.linear.tangent_features: {
        "model": (committee, bad_model),
        "inputs": (INPUTS, lambda rng: pick(rng, spoilt(rng, INPUTS), INPUTS.T)),
        "params": (PARAMS, bad_params),
        "output": (None, lambda rng: pick(rng, bad_number(rng), 1, 0.5)),
    },
    ld.linear.ogd: ROOM | {"seed": (0, bad_seed)},
    ld.linear.pca_ogd: ROOM,
    ld.linear.remember: {
        "state": (OPTIMIZER.init(X), lambda rng: pick(rng, OPTIMIZER, None, *JUNK)),
        "features": (X, lambda rng: pick(rng, bad_matrix(rng), X.T)),
    },
}
"""For each argument, a valid value and a maker of invalid ones."""
SLOTS = [(function, name) for function, names in ARGUMENTS.items() for name in names]


@cases(5 * len(SLOTS))
def test_invalid_argument_is_named(case, rng):
    function, name = SLOTS[case % len(SLOTS)]
    arguments = {key: valid for key, (valid, _) in ARGUMENTS[function].items()}
    with refused(rf"\b{name.removesuffix('s')}s?\b"):
        function(**arguments | {name: ARGUMENTS[function][name][1](rng)})


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ld.linear.sequential_ridge([(X, 1e200 * Y)] * 3, 1), "overflow"),
        (lambda: ld.linear.revisit([(X, 1e200 * Y)] * 3), "overflow"),
        (lambda: ld.linear.online_gradient_descent(X, Y, radius=1e308), "overflow"),
        (lambda: OPTIMIZER.update(Y, OPTIMIZER.init(X)), "updates.*3.*got 1"),
        (
            lambda: ld.linear.tangent_features(lambda w, x: w**0.5, X, params=0 * Y),
            "not finite at example 0",
        ),
    ],
)
def test_what_would_be_silently_wrong_is_refused(call, words):
    with refused(words):
        call()
