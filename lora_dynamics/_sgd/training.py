"""What happens to a batch of runs: steps of SGD, and the entries of a stage."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._activations.activation import Activation
from .._entries.entry import Entry, effect_of
from .._experiment.rule import Rule
from .._experiment.timetable import Timetable
from .._experiment.trees import pick
from .._penalties.penalties import Term, rows_with_anchors, slopes_of
from .._penalties.penalty import Anchored
from .._state.numbers import (
    adapter_reads_gram,
    numbers_of,
    summed,
    with_numbers,
)
from .engine import Engine, Weights, widened
from .examples import Examples, draw_examples
from .network import gradient, in_each_run, runs_first, runs_last, total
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

    With P = ∂ℓ/∂G + (∂ℓ/∂G)ᵀ, which is 0 unless a component reads the overlaps:

        W −= η (∂ℓ/∂z ξᵀ/√N + PW/N) + wd W/N        x −= (η_x ∂ℓ/∂x + wd_x x)/N

    A step adds a multiple of its inputs to each row, and so changes the fields of the
    later inputs by a multiple of their overlaps with them. The steps follow only those
    fields, and the rows take all their pushes at the end, in one matrix product. So the
    overlaps are up to date only at the first step, and where they are read it is the last.
    """
    W, N, rows = weights.W, engine.N, weights.layout
    X, size, first = examples.X, engine.batch_size, rule_at(jnp.array(0))
    state = weights.overlaps(N, Anchored)
    reads_gram = adapter_reads_gram(pick(state, 0))
    state, overlaps, labels = runs_last((state, X @ X.mT / N, examples.labels))
    η, wd = in_each_run(first.rates)(state), in_each_run(first.decays)(state)
    names, kept = list(η.numbers), 1 - wd.rows / N

    def step(b: Array, carry: tuple) -> tuple:
        numbers, now, z, pushes, _ = carry
        rule = rule_at(b)
        here = rule.shifted(with_numbers(state, numbers))
        shown = (
            examples.shown[0] if rule.replay is None else _rows(examples.shown, b, 1)[0]
        )
        one = partial(gradient, here, names + ["gram"] * reads_gram, shown=shown, g=g)
        η = in_each_run(rule.rates)(here)
        if size == 1:  # XLA fuses this far better than a batch of one.
            slopes, in_z = one(now[0], _rows(labels, b, 1)[0])
            push = (η.rows[rows.own] * in_z)[None]
            moved = push * _rows(overlaps, b, 1)[0][:, None]
        else:
            slopes, in_z = jax.vmap(one)(now, _rows(labels, b, size))
            slopes = jax.tree.map(lambda x: x.mean(0), slopes)
            push = η.rows[None, rows.own] * in_z / size
            moved = total(push[:, None] * _rows(overlaps, b, size)[:, :, None])
        penalties = in_each_run(partial(slopes_of, rule.penalties, names=names))(here)
        slopes = summed(slopes, penalties)
        steps = {name: -η.numbers[name] / N * slopes[name] for name in names}
        numbers = summed(numbers, steps, {"D": -wd.numbers["D"] / N * numbers["D"]})
        z = kept[None, rows.own] * z - moved
        pushes = jax.lax.dynamic_update_slice_in_dim(
            pushes, push, b * size, 0, allow_negative_indices=False
        )
        # Carrying the next fields apart lets XLA update z in place.
        return numbers, _rows(z, b + 1, size), z, pushes, slopes.get("gram")

    z = examples.fields[:, rows.own].T
    carry = numbers_of(state, names), z[:size], z, jnp.zeros_like(z), None
    coupled = reads_gram or first.penalties
    assert engine.steps == 1 or not coupled
    numbers, _, _, pushes, in_gram = (
        step(jnp.array(0), carry)
        if coupled
        else jax.lax.fori_loop(0, count, step, carry)
    )

    # Each push decays for the steps that follow it, and the old rows for all of them.
    later = np.append(0, 1 + np.arange(engine.block) // size).astype(count.dtype)
    decay = _powers(kept.T[..., None], jnp.maximum(count - later, 0), engine.steps)
    still = [(0, 0), (0, rows.size - rows.own.stop), (0, 0)]
    pushes = jnp.pad(pushes.T, still) * decay[..., 1:]
    after = decay[..., :1] * W
    if in_gram is not None:
        P = runs_first(η.rows[:, None] * (in_gram + in_gram.swapaxes(0, 1)))
        after -= jnp.pad(P[:, rows.own] / N @ W, still)
    after = jax.vmap(widened)(after, X) - (pushes / jnp.sqrt(N)) @ X
    state = with_numbers(weights.overlaps(N, Anchored), runs_first(numbers))
    return Weights.of(_compacted(after, weights, engine), state)


def _compacted(W: Array, weights: Weights, engine: Engine) -> Array:
    return jax.vmap(partial(engine.compact, teachers=weights.v[0].size))(W)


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


@jax.jit
@partial(jax.vmap, in_axes=(0, 0, None, None, None))
def enter(
    weights: Weights, key: Key, timetable: Timetable, stage: Array, engine: Engine
) -> Weights:
    """Apply the entries of a stage to each run."""

    def apply(carry: tuple[Weights, Array], entry: Entry) -> tuple[Weights, Array]:
        weights, draws = carry
        W, own, state = weights.W, weights.layout.own, weights.overlaps(engine.N)
        mix, fresh, updates, _ = effect_of(entry, state, timetable.teachers)
        if mix is not None:
            W = W.at[own].set(mix @ W)
        if fresh is not None:
            P = engine.gaussians(subkey(key, _ENTRIES, draws), len(fresh), W)
            W = widened(W, P).at[own].add(fresh[:, None] * P)
            W = engine.compact(W, weights.v.size)
        return weights._replace(W=W, **updates), draws + 1

    return timetable.enter(stage, (weights, jnp.zeros((), "uint32")), apply)[0]


@jax.jit
def with_anchors(weights: Weights, terms: list[Term], engine: Engine) -> Weights:
    rows = jax.vmap(partial(rows_with_anchors, terms))(weights.overlaps(engine.N))
    return weights._replace(W=_compacted(rows @ weights.W, weights, engine))


@jax.jit
def without_anchors(weights: Weights, engine: Engine) -> Weights:
    W = weights.W[:, np.r_[weights.layout.own, weights.layout.teachers]]
    return weights._replace(W=_compacted(W, weights, engine))
