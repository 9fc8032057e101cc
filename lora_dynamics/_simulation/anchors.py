"""Consolidation. During its stage the rows are W = [J; A; anchors; teachers]."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._experiment.rule import Rule
from .engine import Engine, Weights
from .network import Readout, backpropagate, gamma_shift


@jax.jit
def with_anchors(weights: Weights, engine: Engine) -> Weights:
    (K, rank), W = weights.D.shape[1:], weights.W
    anchors = _adapted(weights, weights.readout().gamma)
    W = jnp.concatenate([W[:, : K + rank], anchors, W[:, K + rank :]], axis=1)
    return _compacted(weights, W, engine)


@jax.jit
def without_anchors(weights: Weights, engine: Engine) -> Weights:
    (K, rank), W = weights.D.shape[1:], weights.W
    W = jnp.concatenate([W[:, : K + rank], W[:, 2 * K + rank :]], axis=1)
    return _compacted(weights, W, engine)


def consolidated(after: Weights, before: Weights, rule: Rule, N: Array) -> Weights:
    """`after` one step, with the pull toward the anchors that `before` feels.

    The pull on unit k acts as one more input would, with δ = 1/√N on that unit alone.
    """
    (runs, K, rank), W, readout = before.D.shape, before.W, before.readout()
    readout = readout._replace(gamma=readout.gamma + gamma_shift(rule, rank))
    assert rule.consolidation is not None
    gaps = _adapted(before, readout.gamma) - W[:, K + rank : 2 * K + rank]
    pulls = rule.consolidation[None, :, None] * gaps
    z = (W[:, : K + rank] @ pulls.mT).T / jnp.sqrt(N)
    δ = jnp.broadcast_to(jnp.eye(K)[..., None] / jnp.sqrt(N), (K, K, runs))
    step = partial(backpropagate, readout, before.plastic.T, rule=rule, N=N)
    stepped, pushes = jax.vmap(step)(z, δ)
    moved = Readout(
        *(
            x + (new - old[None]).sum(0)
            for x, new, old in zip(after.readout(), stepped, readout, strict=True)
        )
    )
    W = after.W.at[:, : K + rank].add(-pushes.T @ pulls / jnp.sqrt(N))
    return after.with_readout(moved, rule.eta_beta is not None)._replace(W=W)


def _adapted(weights: Weights, gamma: Array) -> Array:
    (K, rank), W = weights.D.shape[1:], weights.W
    return W[:, :K] + gamma[:, None, None] * weights.D @ W[:, K : K + rank]


def _compacted(weights: Weights, W: Array, engine: Engine) -> Weights:
    compact = partial(engine.compact, teachers=weights.v[0].size)
    return weights._replace(W=jax.vmap(compact)(W))
