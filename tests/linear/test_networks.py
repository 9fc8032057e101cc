"""Tangent features, and the optax transformations."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import lora_dynamics as ld

RNG = np.random.default_rng(0)
INPUTS = RNG.normal(size=(6, 4))
NETWORK = eqx.nn.MLP(4, 3, 5, 1, jnp.tanh, key=jax.random.key(0))
PARAMS = {"a": RNG.normal(size=2), "W": RNG.normal(size=(2, 4))}


def committee(params, x):
    return params["a"] @ jnp.tanh(params["W"] @ x)


def test_features_of_a_plain_function_match_the_closed_form():
    hidden = np.tanh(INPUTS @ PARAMS["W"].T)
    in_W = (PARAMS["a"] * (1 - hidden**2))[:, :, None] * INPUTS[:, None]
    features = ld.linear.tangent_features(committee, INPUTS.tolist(), params=PARAMS)
    assert_allclose(features, np.hstack([in_W.reshape(6, 8), hidden]), 1e-12)


def test_features_of_a_module_predict_its_change():
    flat, unflatten = ravel_pytree(eqx.filter(NETWORK, eqx.is_inexact_array))
    move = 1e-6 * np.random.default_rng(1).normal(size=flat.size)
    after, before = (
        jax.vmap(eqx.apply_updates(NETWORK, unflatten(sign * move)))(INPUTS)
        for sign in (1, -1)
    )
    change = np.asarray(after - before) / 2
    every = ld.linear.tangent_features(NETWORK, INPUTS)
    assert_allclose(every @ move, change.ravel(), 1e-7)
    for output in 2, [0, 1, 2, 2, 1, 0]:
        chosen = ld.linear.tangent_features(NETWORK, INPUTS, output=output)
        assert_allclose(chosen @ move, change[np.arange(6), output], 1e-7)


def test_integer_inputs_stay_indices():
    table = np.ones((3, 1))
    features = ld.linear.tangent_features(lambda w, i: w[i], [2, 0], params=table)
    assert features.tolist() == [[0, 0, 1], [1, 0, 0]]


@pytest.mark.parametrize(("method", "memory"), [("pca_ogd", 2), ("ogd", 3)])
def test_projected_descent_converges_to_the_closed_form(method, memory):
    rng = np.random.default_rng(0)
    tasks = [(rng.normal(size=(3, 20)), rng.normal(size=3)) for _ in range(3)]
    projection = getattr(ld.linear, method)(memory, tasks=3)
    optimizer = optax.chain(optax.sgd(0.01, momentum=0.5), projection)

    @jax.jit
    def train(w, state, X, y):
        def step(_, carry):
            new, state = carry
            gradient = X.T @ (X @ new - y) + 2 * (new - w)
            updates, state = optimizer.update(gradient, state)
            return new + updates, state

        w, state = jax.lax.fori_loop(0, 1000, step, (w, state))
        return w, ld.linear.remember(state, X)

    w = jnp.zeros(20)
    state = optimizer.init(w)
    exact = ld.linear.sequential_ridge(tasks, 2, memory=memory, method=method).weights
    for task, expected in zip(tasks, exact, strict=True):
        w, state = train(w, state, *task)
        assert_allclose(w, expected, 0, 1e-12)
    with pytest.raises(ValueError, match="room for tasks=3"):
        ld.linear.remember(state, tasks[0][0])
    assert np.isnan(train(*train(w, state, *tasks[0]), *tasks[0])[0]).all()


@pytest.mark.parametrize("memory", [0, 6])
def test_adam_on_a_float32_module_leaves_remembered_outputs_alone(memory):
    model = eqx.nn.MLP(4, 3, 5, 1, dtype=jnp.float32, key=jax.random.key(0))
    weights = eqx.filter(model, eqx.is_inexact_array)
    project = ld.linear.pca_ogd(memory, tasks=1)
    optimizer = optax.chain(project, optax.adamw(1.0), project)
    features = ld.linear.tangent_features(model, INPUTS.astype(np.float32), output=0)
    state = ld.linear.remember(optimizer.init(weights), features)
    updates, _ = jax.jit(optimizer.update)(weights, state, weights)
    move = ravel_pytree(updates)[0]
    assert move.dtype == np.float32
    assert np.linalg.norm(move) > 1
    change = np.abs(features @ move).max()
    assert change < 1e-5 if memory else change > 0.1


def fresh_state():
    return ld.linear.ogd(1, tasks=1).init(np.zeros(3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ld.linear.ogd(-1, 2), "memory must be at least 0"),
        (lambda: ld.linear.pca_ogd(1, 0), "tasks must be at least 1"),
        (lambda: ld.linear.ogd(10**4, 9).init(np.zeros(10**5)), "limit is 4 GiB"),
        (lambda: ld.linear.remember((), [[1]]), "one ogd or pca_ogd"),
        (lambda: ld.linear.remember(fresh_state(), [[1]]), "each of the 3 trained"),
        (lambda: ld.linear.remember(fresh_state(), [[np.nan] * 3]), "features must"),
        (lambda: ld.linear.tangent_features(committee, INPUTS), "as params="),
        (lambda: ld.linear.tangent_features(NETWORK, []), "inputs must have shape"),
        (lambda: ld.linear.tangent_features(NETWORK, [[np.nan] * 4]), "inputs must"),
        (lambda: ld.linear.tangent_features(NETWORK, INPUTS, output=3), "from 0 to 2"),
        (lambda: ld.linear.tangent_features(NETWORK, INPUTS, output=[0]), "of the 6"),
        (
            lambda: ld.linear.tangent_features(
                lambda w, x: w.sum() * x, np.ones(10**4), params=np.ones(10**5)
            ),
            "limit is 4 GiB",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
