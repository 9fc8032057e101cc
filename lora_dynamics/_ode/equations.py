"""The equations of motion of the order parameters, for every model.

G is the Gram matrix of the rows W, and the student computes with the rows EW. Its fields
and the teacher's have covariance C, and its mistake is Δ = Σ_b c_b g(u_b). With
δ_i = Δ h_i g'(u_i), z the fields of W, and a rate η and a decay wd for each row:

    ε = ½ cᵀ I2 c        F = ⟨δ zᵀ⟩        S = ⟨δ δᵀ⟩        L = η Eᵀ

    dG/dτ = −LF − (LF)ᵀ + L S Lᵀ − wd G − G wd − η PG − (η PG)ᵀ
    dx/dτ = −η_x ∂ℓ/∂x − wd_x x          for x = D, h, β and the adapter's own numbers

ℓ is ε plus the penalties. Since ∂ε/∂E = F and ∂ε/∂h = I2 c, JAX finds the rest; for LoRA,
∂ε/∂D = γ F[:, A]. P = ∂ℓ/∂G + (∂ℓ/∂G)ᵀ is what penalties and the adapter read of G.
"""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._activations.activation import Activation
from .._experiment.rule import Lesson, Rule
from .._experiment.trees import stack
from .._optimizers.optimizer import Rates
from .._penalties.penalties import slopes_of
from .._penalties.penalty import Anchored
from .._returns import watch
from .._state.numbers import (
    Numbers,
    adapter_reads_gram,
    numbers_of,
    summed,
    with_numbers,
)
from .._state.order_parameters import OrderParameters, adapted


class Averages(NamedTuple):
    """All that the equations need to know of the inputs."""

    F: Float[Array, "K n"]
    S: Float[Array, "K K"]
    I2c: Float[Array, "task K"]


def vector_field(state: Anchored, rule: Rule, g: Activation) -> Numbers:
    """The rates of change of the parts of `state` that move."""
    G, E, η, wd = state.gram, state.student, rule.rates(state), rule.decays(state)
    F, S, I2c = _mixed_averages(state, rule, g)
    L = η.rows[:, None] * E.T

    through_E = _adapter_slopes(state, F, η.numbers)
    penalties = slopes_of(rule.penalties, state, η.numbers)
    descent = descend(G, η, summed(through_E, {"h": I2c}, penalties))

    half = L @ (S @ L.T / 2 - F) - wd.rows[:, None] * G
    return summed(descent, {"gram": half + half.T, "D": -wd.numbers["D"] * state.D})


def descend(G: Array, η: Rates, slopes: Numbers) -> Numbers:
    """The terms −η_x ∂ℓ/∂x, and −η PG − (η PG)ᵀ."""
    rates = {name: -rate * slopes[name] for name, rate in η.numbers.items()}
    if "gram" in slopes:
        half = -η.rows[:, None] * ((slopes["gram"] + slopes["gram"].T) @ G)
        rates["gram"] = half + half.T
    return rates


def error(state: OrderParameters, lesson: Lesson, g: Activation) -> Float[Array, ""]:
    """The generalisation error ε, without the label noise."""
    _, C, c = _fields(state, lesson)
    ε = c @ g.correlation(C) @ c / 2
    # A difference of terms of order one, which the solver's error can push below zero.
    return jnp.where(ε < 0, 0, ε)


def _adapter_slopes(state: OrderParameters, F: Array, names: Iterable[str]) -> Numbers:
    def change_in_error(numbers: Numbers) -> Array:
        return jnp.sum(F * with_numbers(state, numbers).student)

    numbers = numbers_of(state, [*names, *["gram"] * adapter_reads_gram(state)])
    slopes = jax.grad(change_in_error)(numbers)
    watch(state.adapter, "the slope of its rows", (state, F), slopes)
    return slopes


def _mixed_averages(state: OrderParameters, rule: Rule, g: Activation) -> Averages:
    """Replay mixes the averages of two tasks, and a mini-batch divides S."""

    def averages(lesson: Lesson) -> Averages:
        EG, C, c = _fields(state, lesson)
        K, h = state.K, c[: state.K]
        return Averages(
            F=h[:, None] * (g.drift(C, c, K) @ EG),
            S=jnp.outer(h / rule.batch_size, h) * g.diffusion(C, c, rule.noise, K),
            I2c=jnp.outer(lesson.head, g.correlation(C)[:K] @ c),
        )

    if (p := rule.replay) is None:
        return averages(rule.lesson)
    both = jax.lax.map(averages, stack([rule.lesson, rule.replayed]))
    return Averages(*((1 - p) * own + p * replayed for own, replayed in both))


def _fields(state: OrderParameters, lesson: Lesson) -> tuple[Array, Array, Array]:
    """The covariances of the units' fields with z and with each other, and c."""
    rows = state.layout

    def units(X: Array) -> Array:
        student = adapted(state, X[rows.J], X[rows.A])
        return jnp.concatenate([student, lesson.teacher @ X[rows.teachers]])

    EG = units(lesson.inputs.covariance(state.gram))
    return EG, units(EG.T), jnp.concatenate([lesson.head @ state.h, -lesson.v])
