"""Derivatives against finite differences. The tests share a few compiled functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import lora_dynamics as ld
from lora_dynamics._backend import Accuracy, Problem, System, integrate
from lora_dynamics._backend.fast.tape import STEPS_PER_BLOCK

PARAMS = ld.LoRAParams(
    K=3,
    rank=2,
    source_duration=12,
    target_duration=9,
    init_std=0.3,
    noise=0.2,
    weight_decay=0.01,
    v=[[1, 0.8], [-1, -1.2]],
    D=[[0.3, -0.5], [0.8, 0.1], [-0.2, 0.6]],
)
TIGHT = {"rtol": 1e-11, "atol": 1e-14}


def summary(solution):
    # The row at the switch jumps as the target stage shrinks to no length.
    errors = jnp.delete(solution.error, 100, axis=0)
    return solution.log_forgetting[-1] + solution.transfer[137] + errors.mean()


def loss(params, tolerances):
    return summary(ld.solve_lora(params, **tolerances))


gradient = jax.jit(jax.grad(loss))


def slope(function, step=1e-5):
    """The derivative at 0, from one side, so that it serves at the edge of a domain."""
    return float(4 * function(step) - 3 * function(0.0) - function(2 * step)) / (
        2 * step
    )


def finite_difference(params, name, direction=1.0):
    def shifted(step):
        return loss(
            params.replace(**{name: getattr(params, name) + step * direction}), TIGHT
        )

    return slope(shifted)


REALS = [
    "similarity",
    "beta",
    "eta_J",
    "eta_h",
    "eta_A",
    "eta_D",
    "noise",
    "weight_decay",
    "init_std",
    "v",
    "D",
]
REALS += ["source_duration", "target_duration"]


@pytest.mark.core
@pytest.mark.parametrize("name", REALS)
def test_gradient_in_each_real_parameter(name):
    found = getattr(gradient(PARAMS, {"rtol": 1e-6, "atol": 1e-12}), name)
    direction = np.random.default_rng(0).uniform(0.5, 1, found.shape)
    expected = finite_difference(PARAMS, name, direction)
    assert np.sum(found * direction) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("edge", "name"),
    [
        ({"D": np.zeros((3, 2))}, "D"),
        ({"beta": 0}, "beta"),
        ({"similarity": 1}, "beta"),
        ({"similarity": -1}, "eta_J"),
        ({"source_duration": 0}, "source_duration"),
        ({"target_duration": 0, "beta": 0.5}, "target_duration"),
        ({"noise": 0, "weight_decay": 0}, "weight_decay"),
        ({"eta_J": 0, "eta_h": 0}, "eta_h"),
        ({"eta_A": 0, "eta_D": 0}, "eta_A"),
    ],
)
def test_gradient_at_edges(edge, name):
    params = PARAMS.replace(**edge)
    found = gradient(params, TIGHT)
    assert np.isfinite(ravel_pytree(found)[0]).all()
    expected = finite_difference(params, name)
    assert np.sum(getattr(found, name)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.optimised
@pytest.mark.slow
def test_the_plain_program_that_gpus_run_agrees(monkeypatch):
    expected = gradient(PARAMS, TIGHT)
    monkeypatch.setenv("LORA_DYNAMICS_PLAIN_XLA", "1")
    untraced = TIGHT | {"max_steps": 999}
    plain = jax.jit(jax.grad(lambda params: loss(params, untraced))).lower(PARAMS)
    assert "inlineable" not in plain.as_text()
    found = plain.compile()(PARAMS)
    np.testing.assert_allclose(*(ravel_pytree(x)[0] for x in (found, expected)), 1e-8)


def from_start(change, params):
    """Identical units and D = A = 0, moved by `change`; explicit save times."""
    weights = np.random.default_rng(0).normal(size=(7, 12))
    start = ld.OrderParameters.from_weights(
        J=0.3 * weights[0][None] + change[0] * weights[1:3],
        A=change[1] * weights[3:4],
        D=change[2] * np.array([[1.0], [-0.5]]),
        teachers=weights[4:6, None],
        h=0.7 + change[3] * np.array([[1.0, 0], [0.5, -1]]),
    )
    solution = ld.solve_lora(params, start=start, times=[5, 12, 17.3], rtol=1e-9)
    return solution.error.sum() + solution.D[-1].sum() + solution.Gamma[-1].sum()


@pytest.mark.parametrize("eta_h", [0.5, 0])
def test_gradient_in_the_start_at_a_fixed_point(eta_h):
    params = ld.LoRAParams(
        K=2, M=1, source_duration=12, target_duration=30, eta_h=eta_h
    )
    in_start, in_params = start_gradient(np.zeros(4), params)
    expected = [slope(lambda t, e=e: from_start(t * e, params)) for e in np.eye(4)]
    np.testing.assert_allclose(in_start, expected, rtol=1e-4)
    later = slope(
        lambda t: from_start(np.zeros(4), params.replace(source_duration=12 + t))
    )
    assert in_params.source_duration == pytest.approx(later, rel=1e-4, abs=1e-8)


start_gradient = jax.jit(jax.grad(from_start, (0, 1)))


@pytest.mark.slow
def test_mixed_second_derivative_across_stages():
    def in_beta(eta_J):
        return jax.grad(
            lambda beta: loss(PARAMS.replace(beta=beta, eta_J=eta_J), TIGHT)
        )(1.0)

    first, second = jax.jit(lambda x: jax.jvp(in_beta, (x,), (1.0,)))(0.9)
    assert first == pytest.approx(float(gradient(PARAMS, TIGHT).beta))
    expected = slope(lambda t: gradient(PARAMS.replace(eta_J=0.9 + t), TIGHT).beta)
    assert second == pytest.approx(expected, rel=1e-4)


def logistic(x, times, longest_step=0.1, rtol=1e-10):
    problem = Problem(x[:1], times, jnp.append(x[1], longest_step))
    accuracy = Accuracy(jnp.array(rtol), jnp.array(1e-12), 500, jnp.zeros(1))
    field = lambda t, y, args: args[0] * y * (1 - y)  # noqa: E731
    longest = lambda t, y, args, *_: args[1]  # noqa: E731
    return integrate(System(field, longest), problem, accuracy, jnp.array(1.0))


def exact_logistic(x, times):
    return 1 / (1 + (1 / x[0] - 1) * jnp.exp(-x[1] * times))


@pytest.mark.slow
@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_save_times_anywhere_in_a_block_of_steps(jacobian):
    at = jnp.array([0.1, 3.0]), jnp.sort(jnp.append(jnp.linspace(0, 1, 70), 0.5))

    def slopes(longest_step):
        def saved(*at):
            outcome = logistic(*at, longest_step, rtol=1e-3)
            return outcome.saved[:, 0], outcome.steps

        return jacobian(saved, (0, 1), has_aux=True)(*at)

    found, steps = jax.jit(jax.vmap(slopes))(1 / jnp.arange(40.5, 40 + STEPS_PER_BLOCK))
    assert len(set(steps.tolist())) == STEPS_PER_BLOCK
    for ours, exact in zip(found, jacobian(exact_logistic, (0, 1))(*at), strict=True):
        np.testing.assert_allclose(ours, np.broadcast_to(exact, ours.shape), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_every_mixture_of_modes_against_a_closed_form(outer, inner):
    x, times = jnp.array([0.1, 3.0]), jnp.array([0.3, 1.0])
    found = jax.jit(outer(inner(lambda x: logistic(x, times).saved.prod())))(x)
    expected = jax.hessian(lambda x: exact_logistic(x, times).prod())(x)
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def noise_floor(eta, noise=1.0):
    model = ld.perceptron(duration=80, eta_J=eta, activation="linear", noise=noise)
    return ld.solve(model, rtol=1e-9).error[-1, 0]


def exact_noise_floor(eta, noise=1.0):
    return noise**2 * eta / (2 * (2 - eta))


@pytest.mark.slow
@pytest.mark.parametrize("at", [(0.5,), (0.5, 0.7)], ids=["one number", "two"])
def test_reverse_mode_twice_through_the_stages(at):
    def twice(function):
        return jax.jit(jax.jacrev(jax.grad(lambda x: function(*x))))(at)

    np.testing.assert_allclose(twice(noise_floor), twice(exact_noise_floor), rtol=1e-6)


@pytest.mark.slow
def test_a_schedule_may_close_over_a_batched_integer():
    def last_error(noise, halvings):
        return noise_floor(lambda tau: 0.5**halvings + 0 * tau, noise)

    both = jax.vmap(jax.value_and_grad(last_error), (None, 0))
    errors, slopes = jax.jit(both)(1.0, jnp.arange(2))
    np.testing.assert_allclose(errors, exact_noise_floor(np.array([1, 0.5])), rtol=1e-6)
    np.testing.assert_allclose(slopes, 2 * errors, rtol=1e-6)
