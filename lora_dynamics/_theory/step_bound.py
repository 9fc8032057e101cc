"""A bound on the solver's step, for the errors that step control cannot see."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from .._experiment.rule import Rule
from .._integrals.activation import Activation
from .._integrals.symmetric import diagonal
from .._state.order_parameters import OrderParameters
from .integrate import Accuracy


class Curvature(NamedTuple):
    """Roughly that of the loss, in each group of parameters."""

    J: Array
    A: Array
    D: Array
    A_with_D: Array
    adapter_in_rows: Array


def longest_step(
    time_scales: Array, K: int, accuracy: Accuracy, differentiated: Array
) -> Array:
    """As a fraction of a stage that lasts so many of the fastest motion's `time_scales`.

    Step control sees the state and not its derivatives. At a fixed point it would take
    huge steps, which give the right value and the wrong gradient. So the step is held
    to the time scale of the fastest motion nearby, and to a small part of the stage.
    """
    fewest = 32 * jnp.maximum(1, (1e-6 / accuracy.rtol) ** 0.2)
    stable = time_scales / 3
    # Few units soon reach a small ε, in which the error between long steps shows. They
    # get shorter ones, as far as there are steps to spare.
    finer = jnp.maximum(time_scales / (1.25 + K / 5), stable)
    steps = jnp.maximum(fewest, jnp.minimum(finer, accuracy.max_steps / 4))
    return 1 / jnp.where(differentiated, jnp.maximum(steps, stable), steps)


def curvature(state: OrderParameters, rule: Rule, g: Activation) -> Curvature:
    h, γ = rule.lesson.head @ state.h, state.gamma
    variances = jnp.sum((state.student @ state.gram) * state.student, axis=1)
    # A unit that saturates passes less on; erf's ⟨g'²⟩ is a third at variance 1.3.
    passed = jnp.minimum(1, 3 * g.mean_square_slope(variances))
    felt = h * jnp.sqrt(passed)
    return Curvature(
        J=state.plastic @ felt**2,
        A=γ**2 * jnp.sum((felt @ state.D) ** 2),
        D=γ**2 * (felt @ felt) * jnp.sum(diagonal(state.gram)[state.K :][: state.rank]),
        A_with_D=γ**2 * (felt @ felt),
        adapter_in_rows=γ**2 * jnp.sum(state.D**2),
    )


def fastest_rate(curvature: Curvature, rule: Rule) -> Array:
    rates = [
        rule.eta_J * curvature.J,
        rule.eta_A * curvature.A,
        rule.eta_D * curvature.D,
        jnp.sqrt(rule.eta_A * rule.eta_D * curvature.A_with_D),
        rule.eta_h,
        rule.weight_decay,
    ]
    rates += [rate for rate in (rule.decay_A, rule.decay_D) if rate is not None]
    if rule.consolidation is not None:
        row_rate = rule.eta_J + rule.eta_A * curvature.adapter_in_rows
        rates += list(2 * row_rate * rule.consolidation)
    return functools.reduce(jnp.fmax, rates)
