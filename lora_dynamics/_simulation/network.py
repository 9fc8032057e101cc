"""The network, and one step of SGD on the loss ½Δ².

With z the fields of the rows [J; A], the student's units have the fields
u = z_J + γ D z_A, its mistake is Δ = h·g(u) − label, and δ_i = Δ h_i g'(u_i):

    J −= (η_J/√N) δ ξᵀ + (wd/N) J        h −= (η_h/N) Δ g(u)
    A −= (η_A/√N) γ Dᵀδ ξᵀ               D −= (η_D/N) γ δ z_Aᵀ

Every array here has the batch as its last axis, along which XLA vectorises.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._experiment.protocol import Rule
from .._integrals.activation import Activation

_LONGEST_UNROLLED_SUM = 32


class Readout(NamedTuple):
    """All of the student that lies between the fields of its rows and its answer."""

    D: Float[Array, "K rank batch"]
    h: Float[Array, "task K batch"]
    gamma: Float[Array, " batch"]


def hidden_fields(
    readout: Readout, z: Float[Array, "K+rank batch"]
) -> Float[Array, "K batch"]:
    K = len(readout.D)
    return z[:K] + readout.gamma[None] * _total(readout.D * z[None, K:], axis=1)


def answer(
    head: Float[Array, "units batch"], activity: Float[Array, "units batch"]
) -> Float[Array, " batch"]:
    """The output of a student or a teacher, given g of its units' fields."""
    return _total(head * activity)


def retention(
    plastic: Float[Array, "K batch"], rank: int, rule: Rule, N: Array
) -> Float[Array, "K+rank batch"]:
    """The share of each row that weight decay leaves in one step."""
    return 1 - rule.weight_decay / N * jnp.pad(plastic, [(0, rank), (0, 0)])


def sgd_step(
    readout: Readout,
    plastic: Float[Array, "K batch"],
    z: Float[Array, "K+rank batch"],
    label: Float[Array, " batch"],
    rule: Rule,
    g: Activation,
    N: Array,
) -> tuple[Readout, Float[Array, "K+rank batch"]]:
    """The new readout, and the push in [J; A] ← retention [J; A] − push ξᵀ/√N."""
    D, h, γ = readout
    shown = rule.lesson.head[:, None, None]
    head, u = _total(shown * h), hidden_fields(readout, z)
    activity, slope = jax.jvp(g, (u,), (jnp.ones_like(u),))
    Δ = (answer(head, activity) - label)[None]
    δ = Δ * head * slope
    γδ = (γ[None] * δ)[:, None]

    push = jnp.concatenate([rule.eta_J * plastic * δ, rule.eta_A * _total(D * γδ)])
    D -= rule.eta_D / N * γδ * z[None, len(D) :]
    h -= rule.eta_h / N * shown * (Δ * activity)[None]
    return Readout(D, h, γ), push


def _total(terms: Array, axis: int = 0) -> Array:
    """A sum, written out when short: XLA does not vectorise one over a major axis."""
    if 0 < terms.shape[axis] <= _LONGEST_UNROLLED_SUM:
        first, *rest = jnp.unstack(terms, axis=axis)
        return sum(rest, first)
    return terms.sum(axis)
