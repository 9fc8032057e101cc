"""Where the projections of OGD must stand in an optax chain."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import lora_dynamics as ld

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PROJECT, ADAM = ld.linear.pca_ogd(1, tasks=1), optax.adam(0.01)
MOMENTUM = optax.sgd(0.01, momentum=0.9)
BOTH_ENDS = optax.chain(PROJECT, ADAM, PROJECT)


def descend(optimizer, features=((1.0, 2.0),), target=(1.0, 1.0)):
    """Where ½|w − target|² leads from 0, with `features` remembered."""
    target = jnp.asarray(target)

    def step(_, carry):
        w, state = carry
        updates, state = optimizer.update(w - target, state, w)
        return w + updates, state

    w = jnp.zeros(len(target))
    state = ld.linear.remember(optimizer.init(w), features)
    return jax.lax.fori_loop(0, 1000, step, (w, state))[0]


@pytest.mark.parametrize(
    "optimizer",
    [
        BOTH_ENDS,
        optax.chain(optax.chain(PROJECT, ADAM), ld.linear.pca_ogd(1, tasks=5)),
        optax.named_chain(("z", PROJECT), ("a", ADAM), ("m", PROJECT)),
        optax.MultiSteps(BOTH_ENDS, 2),
        optax.apply_if_finite(BOTH_ENDS, 2),
        optax.chain(MOMENTUM, PROJECT),
        optax.chain(optax.inject_hyperparams(optax.sgd)(0.01, 0.9), PROJECT),
        optax.chain(PROJECT, optax.sgd(optax.constant_schedule(0.1))),
    ],
)
def test_a_right_order_finds_the_constrained_optimum(optimizer):
    # (1, 1) without its part along (1, 2). The loss there is 0.9.
    assert_allclose(descend(optimizer), [0.4, -0.2], 0, 1e-6)


@settings(max_examples=4)
@given(seed=st.integers(0, 2**32 - 1), method=st.sampled_from(["ogd", "pca_ogd"]))
def test_adam_between_projections_on_random_tasks(seed, method):
    *features, target = np.random.default_rng(seed).normal(size=(3, 5))
    project = getattr(ld.linear, method)(2, tasks=1)
    adam = optax.adam(optax.exponential_decay(0.1, 100, 0.5))
    free = scipy.linalg.null_space(features)
    w = descend(optax.chain(project, adam, project), features, target)
    assert_allclose(w, free @ free.T @ target, 0, 1e-6)


def test_adam_before_the_only_projection_warns_and_runs():
    with pytest.warns(UserWarning, match="raise the loss.*both ends") as caught:
        w = descend(optax.chain(ADAM, PROJECT))
    assert caught[0].filename == __file__
    assert abs(w[0] + 2 * w[1]) < 1e-12


@pytest.mark.parametrize(
    ("links", "words"),
    [
        ((optax.rmsprop(0.1), PROJECT), "not been projected"),
        ((optax.adagrad(0.1), PROJECT), "not been projected"),
        ((optax.lion(0.1), PROJECT), "not been projected"),
        ((optax.inject_hyperparams(optax.adamw)(0.1), PROJECT), "not been projected"),
        ((optax.MultiSteps(optax.chain(ADAM, PROJECT), 2),), "not been projected"),
        ((PROJECT, ADAM), "after the last projection"),
        ((PROJECT, MOMENTUM), "after the last projection"),
        ((PROJECT, ADAM, ld.linear.pca_ogd(2, 1)), "projections differ"),
        (
            (ld.linear.ogd(1, 1), ADAM, ld.linear.ogd(1, 1, seed=1)),
            "projections differ",
        ),
    ],
)
def test_a_wrong_order_warns(links, words):
    state = optax.chain(*links).init(jnp.zeros(2))
    with pytest.warns(UserWarning, match=words):
        ld.linear.remember(state, [[1, 2]])


def test_a_wrong_order_warns_under_jit_and_with_scalar_parameters():
    state = optax.chain(ADAM, PROJECT).init({"a": jnp.zeros(()), "b": jnp.zeros(())})
    with pytest.warns(UserWarning, match="not been projected"):
        jax.eval_shape(ld.linear.remember, state, np.ones((1, 2)))


def test_groups_with_their_own_projections_are_refused():
    optimizer = optax.multi_transform({0: PROJECT, 1: PROJECT}, [0, 1])
    with pytest.raises(ValueError, match="in one chain, got 2 groups"):
        ld.linear.remember(optimizer.init([jnp.zeros(2), jnp.zeros(2)]), [[1, 2]])
