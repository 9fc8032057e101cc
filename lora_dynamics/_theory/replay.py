"""The derivative of a finished solve, found by replaying its accepted steps.

diffrax's adjoints each serve one mode, and its reverse mode costs about twice as much
to compile and to run. Here the steps are known, so a block of them is a plain scan that
JAX differentiates, and the blocks are visited forwards or backwards.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Field = Callable[[Array, Array, Array], Array]

SOLVER = diffrax.Tsit5()
STEPS_PER_BLOCK = 8


class Problem(NamedTuple):
    """dy/dt = field(t, y, args) from `y0` on [0, 1], to be saved at `times`."""

    y0: Float[Array, " y"]
    times: Float[Array, " time"]
    args: Float[Array, " args"]


class Tape(NamedTuple):
    times: Float[Array, " step"]
    """The start of each accepted step; infinite after the end of the last."""
    states: Float[Array, "block y"]
    """The state at the start of each block."""
    blocks: Float[Array, ""]


def push(field: Field, problem: Problem, tape: Tape, change: Problem) -> Array:
    """The change in the saved states that a change in the problem makes."""

    def advance(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        dy, total = carry
        block, start = _block(field, problem, tape, index)
        _, (dy, saved) = jax.jvp(block, (start,), (change._replace(y0=dy),))
        return dy, total + saved

    zeros = jnp.zeros((len(problem.times), len(problem.y0)))
    return jax.lax.fori_loop(0, tape.blocks.astype(int), advance, (change.y0, zeros))[1]


def pull(field: Field, problem: Problem, tape: Tape, weights: Array) -> Problem:
    """The gradient of the saved states, summed with `weights`."""
    blocks = tape.blocks.astype(int)

    def retreat(done: Array, total: Problem) -> Problem:
        block, start = _block(field, problem, tape, blocks - 1 - done)
        (gradient,) = jax.vjp(block, start)[1]((total.y0, weights))
        return jax.tree.map(jnp.add, total, gradient)._replace(y0=gradient.y0)

    return jax.lax.fori_loop(0, blocks, retreat, jax.tree.map(jnp.zeros_like, problem))


def _block(
    field: Field, problem: Problem, tape: Tape, index: Array
) -> tuple[Callable[[Problem], tuple[Array, Array]], Problem]:
    """A block as a function, and the problem from the block's first state.

    The function gives the block's last state and its share of the saved states.
    """
    edges = jnp.minimum(jnp.pad(tape.times, (1, STEPS_PER_BLOCK), "edge"), 1)
    edges = jax.lax.dynamic_slice(
        edges, (index * STEPS_PER_BLOCK,), (STEPS_PER_BLOCK + 2,)
    )

    def block(problem: Problem) -> tuple[Array, Array]:
        def step(y: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            terms = _step_terms(field, y, *ends, problem.args)
            return _combination(_SOLUTION, ends[1] - ends[0]) @ terms, terms

        y, terms = jax.lax.scan(step, problem.y0, (edges[1:-1], edges[2:]))
        weights = _interpolation_weights(edges, problem.times)
        return y, jnp.tensordot(weights, terms, ((0, 2), (0, 1)))

    return block, problem._replace(y0=tape.states[index])


# The seventh slope of a step is the first of the next, so a step here has six.
_TABLEAU = SOLVER.tableau
_NODES = np.append(0, _TABLEAU.c[:-1])
*_STAGES, _SOLUTION = (
    np.pad(row, (0, 6 - len(row))) for row in (np.zeros(0), *_TABLEAU.a_lower)
)


def _combination(coefficients: Any, size: Array) -> Array:
    return jnp.append(1.0, size * jnp.asarray(coefficients, size.dtype))


def _step_terms(field: Field, y: Array, t0: Array, t1: Array, args: Array) -> Array:
    """The state and the six slopes of one step, stacked."""
    # Storing the field's intermediate values is slower than computing them again.
    recomputed = jax.checkpoint(field, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]

    def stage(terms: Array, row: tuple[Array, ...]) -> tuple[Array, None]:
        index, node, coefficients = row
        state = _combination(coefficients, t1 - t0) @ terms
        slope = recomputed(t0 + node * (t1 - t0), state, args)
        return jax.lax.dynamic_update_index_in_dim(terms, slope, index, 0), None

    rows = (jnp.arange(1, 7), jnp.asarray(_NODES, float), jnp.asarray(_STAGES, float))
    return jax.lax.scan(stage, jnp.pad(y[None], [(0, 6), (0, 0)]), rows)[0]


def _interpolation_weights(edges: Array, times: Array) -> Float[Array, "step time 7"]:
    """What each term of each step adds to each saved state.

    `edges` begins one step early, for the seventh slope of the step before the block.
    """

    def weights(t0: Array, t1: Array, t: Array) -> Array:
        polynomial = SOLVER.interpolation_cls(
            t0=t0, t1=t1, y0=jnp.zeros(7), y1=None, k=(t1 - t0) * jnp.eye(7)
        )
        inside = (t0 < t1) & (t0 <= t) & ((t < t1) | (t1 == 1))
        slopes = polynomial.evaluate(jnp.where(inside, t, t0))
        return jnp.where(inside, jnp.append(1.0, slopes), 0)

    over_times = jax.vmap(weights, (None, None, 0))
    table = jax.vmap(over_times, (0, 0, None))(edges[:-1], edges[1:], times)
    return table[1:, :, :7].at[:, :, 1].add(table[:-1, :, 7])
