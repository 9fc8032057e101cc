"""What happens to a batch of runs: steps of SGD, and the entries of a stage."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._experiment.entries import Entry
from .._experiment.protocol import Protocol
from .._experiment.rule import Rule
from .._integrals.activation import Activation
from .anchors import consolidated
from .engine import Engine, Weights, widened
from .examples import Examples, draw_examples
from .network import gamma_shift, retention, sgd_step, total
from .randomness import Key, subkey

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
    replayed: Engine | None = None,
) -> Weights:
    """Make `steps` steps, from the start of block `first_block` of a stage."""

    def one_block(block: Array, weights: Weights) -> Weights:
        count = jnp.minimum(steps - block * engine.steps, engine.steps)
        streams = jnp.array([[_INPUTS], [_NOISE]])
        shape = (2, len(keys))
        for_inputs, for_noise = subkey(
            jnp.broadcast_to(keys, (*shape, 2)),
            jnp.broadcast_to(streams, shape),
            first_block + block,
        )
        first_step = (first_block + block).astype(float) * engine.steps

        def rule_at(step: Array) -> Rule:
            return rule.at(
                (first_step + step.astype(float)) / (rule.duration * engine.N)
            )

        examples = draw_examples(
            weights, for_inputs, for_noise, rule_at, engine, replayed, g
        )
        return _block(weights, examples, count, rule_at, engine, g)

    return jax.lax.fori_loop(0, -(-steps // engine.steps), one_block, weights)


def _block(
    weights: Weights,
    examples: Examples,
    count: Array,
    rule_at: Callable[[Array], Rule],
    engine: Engine,
    g: Activation,
) -> Weights:
    """SGD on the first `count` steps of a block.

    A step adds a multiple of its inputs to each row, and so changes the fields of the
    later inputs by a multiple of their overlaps with them. The steps follow only those
    fields, and the rows take all their pushes at the end, in one matrix product.
    """
    W, N, (K, rank) = weights.W, engine.N, weights.D.shape[1:]
    X, size, first = examples.X, engine.batch_size, rule_at(jnp.array(0))
    overlaps, labels, plastic = _runs_last(
        (X @ X.mT / N, examples.labels, weights.plastic)
    )
    kept = retention(plastic, rank, first, N)

    def step(b: Array, carry: tuple) -> tuple:
        readout, now, z, pushes = carry
        rule = rule_at(b)
        shift = gamma_shift(rule, rank)
        shifted = readout._replace(gamma=readout.gamma + shift)
        shown = (
            examples.shown[0] if rule.replay is None else _rows(examples.shown, b, 1)[0]
        )
        one = partial(sgd_step, shifted, plastic, shown=shown, rule=rule, g=g, N=N)
        if size == 1:  # XLA fuses this far better than a batch of one.
            readout, push = one(now[0], _rows(labels, b, 1)[0])
            z = kept[None] * z - push[None] * _rows(overlaps, b, 1)[0][:, None]
            push = push[None]
        else:
            readouts, push = jax.vmap(one)(now, _rows(labels, b, size))
            readout, push = jax.tree.map(lambda x: x.mean(0), readouts), push / size
            z = kept[None] * z - total(
                push[:, None] * _rows(overlaps, b, size)[:, :, None]
            )
        pushes = jax.lax.dynamic_update_slice_in_dim(
            pushes, push, b * size, 0, allow_negative_indices=False
        )
        # Carrying the next fields apart lets XLA update z in place.
        return (
            readout._replace(gamma=readout.gamma - shift),
            _rows(z, b + 1, size),
            z,
            pushes,
        )

    z = examples.fields[:, : K + rank].T
    readout, *_, pushes = jax.lax.fori_loop(
        0, count, step, (weights.readout(), z[:size], z, jnp.zeros_like(z))
    )

    # Each push decays for the steps that follow it, and the old rows for all of them.
    later = np.append(0, 1 + np.arange(engine.block) // size).astype(count.dtype)
    constant_rows = [(0, 0), (0, W.shape[1] - K - rank), (0, 0)]
    decay = jnp.pad(kept.T[..., None], constant_rows, constant_values=1)
    decay = _powers(decay, jnp.maximum(count - later, 0), engine.steps)
    pushes = jnp.pad(pushes.T, constant_rows) * decay[..., 1:]
    W = decay[..., :1] * W
    after = weights.with_readout(
        readout, learnt_beta=first.eta_beta is not None
    )._replace(W=W)
    if first.consolidation is not None:
        after = consolidated(after, weights, first, N)
    W = jax.vmap(widened)(after.W, X) - (pushes / jnp.sqrt(N)) @ X
    return after._replace(
        W=jax.vmap(partial(engine.compact, teachers=weights.v[0].size))(W)
    )


def _powers(base: Array, exponents: Array, largest: int) -> Array:
    """`base ** exponents` by squaring, which XLA vectorises as it does not `pow`."""
    result = jnp.ones((*base.shape[:-1], len(exponents)))
    for bit in range(largest.bit_length()):
        result *= jnp.where((exponents >> bit & 1 > 0)[None, None], base, 1)
        base *= base
    return result


def _rows(array: Array, step: Array, size: int) -> Array:
    return jax.lax.dynamic_slice_in_dim(
        array, step * size, size, allow_negative_indices=False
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
        mix, fresh, updates, _ = entry.change(weights.overlaps(engine.N))
        own = len(W) - teachers
        if mix is not None:
            W = W.at[:own].set(mix @ W[:own])
        if fresh is not None:
            P = engine.gaussians(subkey(key, _ENTRIES, draws), own, W)
            W = engine.compact(widened(W, P).at[:own].add(fresh[:, None] * P), teachers)
        return weights._replace(W=W, **updates), draws + 1

    return protocol.enter(stage, (weights, jnp.zeros((), "uint32")), apply)[0]
