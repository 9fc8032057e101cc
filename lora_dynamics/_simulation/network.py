"""The network, and one step of SGD on the loss ½Δ².

With z the fields of the rows [J; A], the student's units have the fields
u = z_J + γ D z_A, its mistake is Δ = h·g(u) − label, and δ_i = Δ h_i g'(u_i):

    J −= (η_J/√N) δ ξᵀ + (wd/N) J        h −= (η_h/N) Δ g(u)
    A −= (η_A/√N) γ Dᵀδ ξᵀ               D −= (η_D/N) γ δ z_Aᵀ
    β −= (η_β/N) δᵀD z_A/√r

Every array here has the batch as its last axis, along which XLA vectorises.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._experiment.rule import Rule
from .._integrals.activation import Activation
from .._state.overlaps import adapter_scale

_LONGEST_UNROLLED_SUM = 32


class Readout(NamedTuple):
    """All of the student that lies between the fields of its rows and its answer."""

    D: Float[Array, "K rank batch"]
    h: Float[Array, "task K batch"]
    gamma: Float[Array, " batch"]


def gamma_shift(rule: Rule, rank: int) -> Array | int:
    """How far a schedule of β has moved γ from that of the readout."""
    return 0 if rule.beta_shift is None else adapter_scale(rule.beta_shift, rank)


def hidden_fields(
    readout: Readout, z: Float[Array, "K+rank batch"]
) -> Float[Array, "K batch"]:
    K = len(readout.D)
    return z[:K] + readout.gamma[None] * total(readout.D * z[None, K:], axis=1)


def answer(
    head: Float[Array, "units batch"], activity: Float[Array, "units batch"]
) -> Float[Array, " batch"]:
    """The output of a student or a teacher, given g of its units' fields."""
    return total(head * activity)


def retention(
    plastic: Float[Array, "K batch"], rank: int, rule: Rule, N: Array
) -> Float[Array, "K+rank batch"]:
    """The share of each row that weight decay leaves in one step."""
    of_A = jnp.full(
        (rank, plastic.shape[1]), 0.0 if rule.decay_A is None else rule.decay_A
    )
    return 1 - jnp.concatenate([rule.weight_decay * plastic, of_A]) / N


def sgd_step(
    readout: Readout,
    plastic: Float[Array, "K batch"],
    z: Float[Array, "K+rank batch"],
    label: Float[Array, " batch"],
    shown: Float[Array, "task #batch"],
    rule: Rule,
    g: Activation,
    N: Array,
) -> tuple[Readout, Float[Array, "K+rank batch"]]:
    """The new readout, and the push in [J; A] ← retention [J; A] − push ξᵀ/√N.

    `shown` is one-hot: the task that the input belongs to.
    """
    head, u = total(shown[:, None] * readout.h), hidden_fields(readout, z)
    activity, slope = jax.jvp(g, (u,), (jnp.ones_like(u),))
    Δ = (answer(head, activity) - label)[None]
    (D, h, γ), push = backpropagate(readout, plastic, z, Δ * head * slope, rule, N)
    if rule.decay_D is not None:
        D -= rule.decay_D / N * readout.D
    h -= rule.eta_h / N * shown[:, None] * (Δ * activity)[None]
    return Readout(D, h, γ), push


def backpropagate(
    readout: Readout,
    plastic: Float[Array, "K batch"],
    z: Float[Array, "K+rank batch"],
    δ: Float[Array, "K batch"],
    rule: Rule,
    N: Array,
) -> tuple[Readout, Float[Array, "K+rank batch"]]:
    """The step of all that lies below the units, where the loss has the slopes δ."""
    D, h, γ = readout
    (K, rank, _), γδ = D.shape, (γ[None] * δ)[:, None]
    push = jnp.concatenate([rule.eta_J * plastic * δ, rule.eta_A * total(D * γδ)])
    if rule.eta_beta is not None:
        slope = total(δ * total(D * z[None, K:], axis=1))
        γ -= rule.eta_beta / (N * max(rank, 1)) * slope
    return Readout(D - rule.eta_D / N * γδ * z[None, K:], h, γ), push


def total(terms: Array, axis: int = 0) -> Array:
    """A sum, written out when short: XLA does not vectorise one over a major axis."""
    if 0 < terms.shape[axis] <= _LONGEST_UNROLLED_SUM:
        first, *rest = jnp.unstack(terms, axis=axis)
        return sum(rest, first)
    return terms.sum(axis)
