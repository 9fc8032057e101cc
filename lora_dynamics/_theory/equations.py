"""The equations of motion of the order parameters, for every model.

With G the Gram matrix of W = [J; A; teachers], the fields of the student and of the
teacher have covariance C = EGEᵀ, and the student's mistake is Δ = Σ_b c_b g(u_b).
With δ_i = Δ h_i g'(u_i), and z the fields of W:

    ε = ½ cᵀ I2 c        F = ⟨δ zᵀ⟩        S = ⟨δ δᵀ⟩        L = [η_J Π; η_A γ Dᵀ; 0]

    dG/dτ = −LF − (LF)ᵀ + L S Lᵀ − wd (ΠG + GΠ)
    dD/dτ = −η_D γ F[:, A]
    dh/dτ = −η_h (I2 c)[:K]
    dβ/dτ = −η_β Σ(D ∘ F[:, A])/√r

Replay mixes the averages of two tasks, a mini-batch divides S, and consolidation adds
its pull to F.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._experiment.rule import Lesson, Rule
from .._experiment.trees import stack
from .._integrals.activation import Activation
from .._state.order_parameters import OrderParameters


def vector_field(state: OrderParameters, rule: Rule, g: Activation) -> dict[str, Array]:
    """The rates of change of the parts of `state` that move."""
    G, D, γ, K, rank = state.gram, state.D, state.gamma, state.K, state.rank
    n, A = len(G), slice(K, K + rank)
    F, S, head_gradient = _averages_with_options(state, rule, g)

    Π = jnp.pad(state.plastic, (0, n - K))[:, None]
    L = rule.eta_J * Π * jnp.eye(n, K)
    L += rule.eta_A * γ * jnp.pad(D.T, [(K, n - K - rank), (0, 0)])

    half = L @ (S @ L.T / 2 - F) - rule.weight_decay * Π * G
    rates = {"D": -rule.eta_D * γ * F[:, A], "h": -rule.eta_h * head_gradient}
    if rule.decay_A is not None:
        half -= rule.decay_A * jnp.pad(G[A], [(K, n - K - rank), (0, 0)])
    if rule.decay_D is not None:
        rates["D"] -= rule.decay_D * D
    if rule.eta_beta is not None:
        rates["beta"] = -rule.eta_beta * jnp.sum(D * F[:, A]) / max(rank, 1) ** 0.5
    return rates | {"gram": half + half.T}


def error(state: OrderParameters, lesson: Lesson, g: Activation) -> Float[Array, ""]:
    """The generalisation error ε, without the label noise."""
    _, C, c = _fields(state, lesson)
    ε = c @ g.correlation(C) @ c / 2
    # A difference of terms of order one, which the solver's error can push below zero.
    return jnp.where(ε < 0, 0, ε)


def _averages(
    state: OrderParameters, lesson: Lesson, noise: Array, g: Activation
) -> tuple[Array, Array, Array]:
    """F, S and the gradient of ε in the heads."""
    EG, C, c = _fields(state, lesson)
    K, h = state.K, c[: state.K]
    F = h[:, None] * (g.drift(C, c, K) @ EG)
    S = jnp.outer(h, h) * g.diffusion(C, c, noise, K)
    return F, S, jnp.outer(lesson.head, g.correlation(C)[:K] @ c)


def _averages_with_options(
    state: OrderParameters, rule: Rule, g: Activation
) -> tuple[Array, Array, Array]:
    def averages(lesson: Lesson) -> tuple[Array, Array, Array]:
        return _averages(state, lesson, rule.noise, g)

    if (p := rule.replay) is None:
        F, S, head_gradient = averages(rule.lesson)
    else:
        both = jax.lax.map(averages, stack([rule.lesson, rule.replayed]))
        F, S, head_gradient = ((1 - p) * own + p * replayed for own, replayed in both)
    if rule.batch_size is not None:
        S /= rule.batch_size
    if rule.consolidation is not None:
        anchors = jnp.eye(state.K, len(state.gram), state.K + state.rank)
        F += rule.consolidation[:, None] * ((state.student - anchors) @ state.gram)
    return F, S, head_gradient


def _fields(state: OrderParameters, lesson: Lesson) -> tuple[Array, Array, Array]:
    K, own, first = state.K, state.K + state.rank, len(state.gram) - state.v.size

    def E(X: Array) -> Array:
        student = X[:K] + (state.gamma * state.D) @ X[K:own]
        return jnp.concatenate([student, lesson.teacher @ X[first:]])

    EG = E(state.gram)
    return EG, E(EG.T), jnp.concatenate([lesson.head @ state.h, -lesson.v])
