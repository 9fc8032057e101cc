"""A bound on the solver's step, for the errors that step control cannot see."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from .._activations.activation import Activation
from .._activations.symmetric import diagonal
from .._backend import Accuracy
from .._experiment.rule import Rule
from .._penalties.penalties import Term, slopes_of
from .._penalties.penalty import Anchored
from .._state.numbers import Numbers, numbers_of, with_numbers
from .equations import descend

_POWER_STEPS = 8


class _Curvature(NamedTuple):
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


def fastest_rate(state: Anchored, first: Anchored, rule: Rule, g: Activation) -> Array:
    # The curvature that a stage builds up after its `first` state shows in the error.
    pair = (_curvature(each, rule, g) for each in (first, state))
    curvature = jax.tree.map(jnp.minimum, *pair)
    rates = [
        rule.eta_J * curvature.J,
        rule.eta_A * curvature.A,
        rule.eta_D * curvature.D,
        jnp.sqrt(rule.eta_A * rule.eta_D * curvature.A_with_D),
        *(rule.eta_h, rule.weight_decay, rule.decay_A, rule.decay_D),
    ]
    stated = [(term, term.stiffness(state)) for term in rule.penalties]
    row_rate = rule.eta_J + rule.eta_A * curvature.adapter_in_rows
    rates.append(2 * row_rate * sum(x for _, x in stated if x is not None))
    if unknown := [term for term, stiffness in stated if stiffness is None]:
        rates.append(_measured_rate(unknown, state, rule))
    return functools.reduce(jnp.fmax, rates)


def _curvature(state: Anchored, rule: Rule, g: Activation) -> _Curvature:
    E, rows = state.student, state.layout

    def variances(E: Array) -> Array:
        return jnp.sum((E @ state.gram) * E, axis=1)

    def moved_by(*names: str) -> Array:
        numbers = numbers_of(state, names)
        ones = jax.tree.map(jnp.ones_like, numbers)
        return jax.jvp(lambda x: with_numbers(state, x).student, (numbers,), (ones,))[1]

    # A unit that saturates passes less on; erf's ⟨g'²⟩ is a third at variance 1.3.
    passed = jnp.minimum(1, 3 * g.mean_square_slope(variances(E)))
    felt = rule.lesson.head @ state.h * jnp.sqrt(passed)
    squares = (felt @ E) ** 2
    leverage = jnp.sum((felt[:, None] * moved_by("D")[:, rows.A]) ** 2) / max(
        rows.rank, 1
    )
    own = [f"adapter.{name}" for name in state.adapter.trained]
    return _Curvature(
        J=state.plastic @ squares[rows.J],
        A=jnp.sum(squares[rows.A]),
        D=leverage * jnp.sum(diagonal(state.gram)[rows.A])
        + sum(felt**2 @ variances(moved_by(name)) for name in own),
        A_with_D=leverage,
        adapter_in_rows=jnp.sum(E[:, rows.A] ** 2),
    )


def _measured_rate(terms: list[Term], state: Anchored, rule: Rule) -> Array:
    """That of the motion under these penalties alone, by the power method."""
    η = rule.rates(state)
    here, unravel = ravel_pytree(numbers_of(state, ["gram", *η.numbers]))

    def motion(y: Array) -> Array:
        numbers: Numbers = unravel(y)
        slopes = slopes_of(terms, with_numbers(state, numbers), η.numbers)
        return ravel_pytree(descend(numbers["gram"], η, slopes))[0]

    def step(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        _, moved = jax.jvp(motion, (here,), (carry[0],))
        rate = jnp.sqrt(moved @ moved)
        return moved / jnp.where(rate > 0, rate, 1), rate

    arbitrary = jnp.asarray(np.cos(np.arange(len(here)) ** 2), here.dtype)
    return jax.lax.fori_loop(0, _POWER_STEPS, step, (arbitrary, jnp.zeros(())))[1]
