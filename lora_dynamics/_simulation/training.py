"""What happens to a batch of runs: steps of SGD, and the entries of a stage."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._experiment.entries import Entry
from .._experiment.protocol import Protocol, Rule
from .._integrals.activation import Activation
from .engine import Engine, Weights, widened
from .network import Readout, retention, sgd_step
from .randomness import Key, normals, subkey

_INPUTS, _NOISE, _ENTRIES = range(3)


@jax.jit
def train(
    weights: Weights,
    keys: Key,
    first_block: Array,
    steps: Array,
    rule: Rule,
    engine: Engine,
    g: Activation,
) -> Weights:
    """Make `steps` steps, from the start of block `first_block` of a stage."""

    def one_block(block: Array, weights: Weights) -> Weights:
        count = jnp.minimum(steps - block * engine.block, engine.block)
        streams = jnp.array([[_INPUTS], [_NOISE]])
        shape = (2, len(keys))
        for_inputs, for_noise = subkey(
            jnp.broadcast_to(keys, (*shape, 2)),
            jnp.broadcast_to(streams, shape),
            first_block + block,
        )
        return _block(weights, for_inputs, for_noise, count, rule, engine, g)

    return jax.lax.fori_loop(0, -(-steps // engine.block), one_block, weights)


def _block(
    weights: Weights,
    for_inputs: Key,
    for_noise: Key,
    count: Array,
    rule: Rule,
    engine: Engine,
    g: Activation,
) -> Weights:
    """SGD on the first `count` inputs of a block.

    A step adds a multiple of its input to each row, and so changes the fields of the
    later inputs by a multiple of their overlaps with it. The steps follow only those
    fields, and the rows take all their pushes at the end, in one matrix product.
    """
    W, N, (K, rank) = weights.W, engine.N, weights.D.shape[1:]
    X = jax.vmap(engine.inputs)(for_inputs, W)
    fields = W @ X[..., : W.shape[2]].mT / jnp.sqrt(N)
    labels = jax.vmap(partial(engine.labels, lesson=rule.lesson, g=g))(
        for_inputs, fields[:, K + rank :]
    )
    labels += rule.noise * jax.vmap(lambda key: normals(key, engine.block))(for_noise)
    overlaps, labels, plastic = _runs_last((X @ X.mT / N, labels, weights.plastic))
    kept = retention(plastic, rank, rule, N)

    def step(b: Array, carry: tuple) -> tuple:
        readout, now, z, pushes = carry
        readout, push = sgd_step(readout, plastic, now, _row(labels, b), rule, g, N)
        z = kept[None] * z - push[None] * _row(overlaps, b)[:, None]
        pushes = jax.lax.dynamic_update_index_in_dim(
            pushes, push, b, 0, allow_negative_indices=False
        )
        # Carrying the next fields apart lets XLA update z in place.
        return readout, _row(z, b + 1), z, pushes

    z = fields[:, : K + rank].T
    readout = Readout(*_runs_last((weights.D, weights.h, weights.overlaps(N).gamma)))
    readout, *_, pushes = jax.lax.fori_loop(
        0, count, step, (readout, z[0], z, jnp.zeros_like(z))
    )

    # Each push decays for the steps that follow it, and the old rows for all of them.
    later = jnp.maximum(count - jnp.arange(engine.block + 1, dtype=count.dtype), 0)
    decay = (1 - rule.weight_decay / N) ** later.astype(float)
    decays = jnp.pad(weights.plastic, [(0, 0), (0, W.shape[1] - K)])[..., None]
    decay = jnp.where(decays > 0, decay[None, None], 1)
    teachers = W.shape[1] - K - rank
    pushes = jnp.pad(pushes.T, [(0, 0), (0, teachers), (0, 0)]) * decay[..., 1:]
    W = decay[..., :1] * jax.vmap(widened)(W, X) - (pushes / jnp.sqrt(N)) @ X
    return weights._replace(
        W=jax.vmap(partial(engine.compact, teachers=teachers))(W),
        D=jnp.moveaxis(readout.D, -1, 0),
        h=jnp.moveaxis(readout.h, -1, 0),
    )


def _row(array: Array, index: Array) -> Array:
    return jax.lax.dynamic_index_in_dim(
        array, index, keepdims=False, allow_negative_indices=False
    )


def _runs_last(arrays: tuple[Array, ...]) -> tuple[Array, ...]:
    return tuple(jnp.moveaxis(array, 0, -1) for array in arrays)


@jax.jit
@partial(jax.vmap, in_axes=(0, 0, None, None, None))
def enter(
    weights: Weights, key: Key, protocol: Protocol, stage: Array, engine: Engine
) -> Weights:
    """Apply the entries of a stage to each run."""

    def apply(carry: tuple[Weights, Array], entry: Entry) -> tuple[Weights, Array]:
        weights, draws = carry
        W, teachers = weights.W, weights.v.size
        mix, fresh, updates = entry.change(weights.overlaps(engine.N))
        own = len(W) - teachers
        if mix is not None:
            W = W.at[:own].set(mix @ W[:own])
        if fresh is not None:
            P = engine.gaussians(subkey(key, _ENTRIES, draws), own, W)
            W = engine.compact(widened(W, P).at[:own].add(fresh[:, None] * P), teachers)
        return weights._replace(W=W, **updates), draws + 1

    return protocol.enter(stage, (weights, jnp.zeros((), "uint32")), apply)[0]
