"""The equations of motion of the order parameters, for every model.

With G the Gram matrix of W = [J; A; teachers], the fields of the student and of the
teacher have covariance C = EGEᵀ, and the student's mistake is Δ = Σ_b c_b g(u_b).
With δ_i = Δ h_i g'(u_i), and z the fields of W:

    ε = ½ cᵀ I2 c        F = ⟨δ zᵀ⟩        S = ⟨δ δᵀ⟩        L = [η_J Π; η_A γ Dᵀ; 0]

    dG/dτ = −LF − (LF)ᵀ + L S Lᵀ − wd (ΠG + GΠ)
    dD/dτ = −η_D γ F[:, A]
    dh/dτ = −η_h (I2 c)[:K]
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._experiment.protocol import Lesson, Rule
from .._integrals.activation import Activation
from .._state.order_parameters import OrderParameters


def vector_field(state: OrderParameters, rule: Rule, g: Activation) -> dict[str, Array]:
    """The rates of change of the parts of `state` that move."""
    G, D, γ, K, rank = state.gram, state.D, state.gamma, state.K, state.rank
    EG, C, c = _fields(state, rule.lesson)
    h = c[:K]

    F = h[:, None] * (g.drift(C, c, K) @ EG)
    S = jnp.outer(h, h) * g.diffusion(C, c, rule.noise, K)
    Π = jnp.pad(state.plastic, (0, len(G) - K))[:, None]
    L = rule.eta_J * Π * jnp.eye(len(G), K)
    L += rule.eta_A * γ * jnp.pad(D.T, [(K, len(G) - K - rank), (0, 0)])

    half = L @ (S @ L.T / 2 - F) - rule.weight_decay * Π * G
    return {
        "gram": half + half.T,
        "D": -rule.eta_D * γ * F[:, K : K + rank],
        "h": -rule.eta_h * jnp.outer(rule.lesson.head, g.correlation(C)[:K] @ c),
    }


def error(state: OrderParameters, lesson: Lesson, g: Activation) -> Float[Array, ""]:
    """The generalisation error ε, without the label noise."""
    _, C, c = _fields(state, lesson)
    ε = c @ g.correlation(C) @ c / 2
    # A difference of terms of order one, which the solver's error can push below zero.
    return jnp.where(ε < 0, 0, ε)


def _fields(state: OrderParameters, lesson: Lesson) -> tuple[Array, Array, Array]:
    teacher = jnp.pad(lesson.teacher, [(0, 0), (state.K + state.rank, 0)])
    E = jnp.concatenate([state.student, teacher])
    EG = E @ state.gram
    return EG, EG @ E.T, jnp.concatenate([lesson.head @ state.h, -lesson.v])
