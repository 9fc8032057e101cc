"""A bound on the solver's step, for the errors that step control cannot see."""

import jax.numpy as jnp
from jaxtyping import Array

from .._experiment.rule import Rule
from .._state.order_parameters import OrderParameters
from .integrate import Accuracy


def longest_step(state: OrderParameters, rule: Rule, accuracy: Accuracy) -> Array:
    """As a fraction of the stage.

    Step control sees the state and not its derivatives. At a fixed point it would take
    huge steps, which give the right value and the wrong gradient. So the step is held
    to the time scale of the fastest motion nearby, and to a small part of the stage.
    """
    time_scales = _fastest_rate(state, rule) * rule.duration
    fewest = 32 * jnp.maximum(1, (1e-6 / accuracy.rtol) ** 0.2)
    # Few units soon reach a small ε, in which the error between long steps shows. They
    # get shorter ones, as far as there are steps to spare.
    finer = jnp.minimum(time_scales / (1.25 + state.K / 5), accuracy.max_steps / 4)
    return 1 / jnp.maximum(fewest, jnp.maximum(time_scales / 3, finer))


def _fastest_rate(state: OrderParameters, rule: Rule) -> Array:
    h, γ = rule.lesson.head @ state.h, state.gamma
    rates = [
        rule.eta_J * (state.plastic @ h**2),
        rule.eta_A * γ**2 * jnp.sum((h @ state.D) ** 2),
        rule.eta_D * γ**2 * (h @ h) * jnp.trace(state.Phi),
        jnp.sqrt(rule.eta_A * rule.eta_D * γ**2 * (h @ h)),
        rule.eta_h,
        rule.weight_decay,
    ]
    rates += [rate for rate in (rule.decay_A, rule.decay_D) if rate is not None]
    if rule.consolidation is not None:
        row_rate = rule.eta_J + rule.eta_A * γ**2 * jnp.sum(state.D**2)
        rates.append(2 * row_rate * rule.consolidation.max())
    return jnp.stack(rates).max()
