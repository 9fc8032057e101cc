"""The derivative of a finished solve, found by replaying its accepted steps.

diffrax's adjoints each serve one mode, and its reverse mode costs about twice as much
to compile and to run. Here the steps are known, so a block of them is a plain scan that
JAX differentiates, and the blocks are visited forwards or backwards. The saved states
are sums over a few of each block's states and slopes, with weights set by the times.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._xla.one_kernel import one_kernel

Field = Callable[[Array, Array, Array], Array]

SOLVER = diffrax.Tsit5()
STEPS_PER_BLOCK = 16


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
    steps: Float[Array, ""]
    """How many steps to replay."""


def push(field: Field, problem: Problem, tape: Tape, change: Problem) -> Array:
    """The change in the saved states that a change in the problem makes."""
    steps = _steps_of(tape, problem.times)
    weights = jax.jvp(partial(_weights, tape, steps), (problem.times,), (change.times,))

    @one_kernel
    def advance(block: _Block, args: tuple, weights: tuple, carry: tuple) -> tuple:
        dy, saved = carry
        run = partial(_run, field, block.edges)
        (_, terms), (dy, dterms) = jax.jvp(run, (block.y, args[0]), (dy, args[1]))

        def add(time: Array, saved: Array) -> Array:
            w, dw = (each[time] for each in weights)
            change = w @ block.window(dterms, time) + dw @ block.window(terms, time)
            return _add_at(saved, time, change[None])

        return dy, lax.fori_loop(*block.times, add, saved)

    def visit(index: Array, carry: tuple) -> tuple:
        args = problem.args, change.args
        return advance(_block(tape, steps, index), args, weights, carry)

    zeros = jnp.zeros((len(problem.times), len(problem.y0)))
    return lax.fori_loop(0, _blocks(tape), visit, (change.y0, zeros))[1]


def pull(field: Field, problem: Problem, tape: Tape, cotangent: Array) -> Problem:
    """The gradient of the saved states, summed with `cotangent`."""
    steps, blocks = _steps_of(tape, problem.times), _blocks(tape)
    weights, to_times = jax.vjp(partial(_weights, tape, steps), problem.times)

    @one_kernel
    def retreat(block: _Block, fixed: tuple, carry: tuple) -> tuple:
        (args, weights, cotangent), (by_y, by_weights, by_args) = fixed, carry
        (_, terms), back = jax.vjp(partial(_run, field, block.edges), block.y, args)

        def add(time: Array, sums: tuple) -> tuple:
            by_window = jnp.outer(weights[time], cotangent[time])
            by_weight = block.window(terms, time) @ cotangent[time]
            return (
                _add_at(sums[0], block.rows[time], by_window),
                _add_at(sums[1], time, by_weight[None]),
            )

        sums = jnp.zeros_like(terms), by_weights
        by_terms, by_weights = lax.fori_loop(*block.times, add, sums)
        by_y, more = back((by_y, by_terms))
        return by_y, by_weights, by_args + more

    def visit(done: Array, carry: tuple) -> tuple:
        fixed = problem.args, weights, cotangent
        return retreat(_block(tape, steps, blocks - 1 - done), fixed, carry)

    zeros = jax.tree.map(jnp.zeros_like, (problem.y0, weights, problem.args))
    by_y, by_weights, by_args = lax.fori_loop(0, blocks, visit, zeros)
    return Problem(by_y, to_times(by_weights)[0], by_args)


# The terms of a step are its state and six slopes. Its seventh slope is the first of
# the next step, so a saved state is a weighted sum over a window of nine terms.
_TERMS, _WINDOW = 7, 9


class _Block(NamedTuple):
    y: Float[Array, " y"]
    edges: Float[Array, " step+1"]
    times: tuple[Array, Array]
    """The range of the save times whose windows meet this block."""
    rows: Int[Array, " time"]
    """Where each window begins, in the terms that `_run` gives."""

    def window(self, terms: Float[Array, "term y"], time: Array) -> Array:
        return lax.dynamic_slice_in_dim(terms, self.rows[time], _WINDOW)


def _blocks(tape: Tape) -> Array:
    # One step past the last is replayed too, for the last slope.
    return jnp.where(tape.steps > 0, tape.steps.astype(int) // STEPS_PER_BLOCK + 1, 0)


def _block(tape: Tape, steps: Int[Array, " time"], index: Array) -> _Block:
    first = index * STEPS_PER_BLOCK
    edges = tape.times.at[first + jnp.arange(STEPS_PER_BLOCK + 1)].get(fill_value=1)
    times = jnp.sum(steps < first - 1), jnp.sum(steps < first + STEPS_PER_BLOCK)
    rows = _TERMS * (steps - first + 1)
    return _Block(tape.states[index], jnp.minimum(edges, 1), times, rows)


def _steps_of(tape: Tape, times: Array) -> Int[Array, " time"]:
    steps = jnp.searchsorted(tape.times, times, side="right").astype(int) - 1
    return jnp.maximum(jnp.minimum(steps, tape.steps.astype(int) - 1), 0)


def _weights(tape: Tape, steps: Array, times: Array) -> Float[Array, "time window"]:
    def interpolate(step: Array, t: Array) -> Array:
        t0, t1 = jnp.minimum(tape.times[step + jnp.arange(2)], 1)
        terms = jnp.eye(_WINDOW)
        slopes = (t1 - t0) * jnp.concatenate([terms[1:_TERMS], terms[-1:]])
        curve = SOLVER.interpolation_cls(t0=t0, t1=t1, y0=terms[0], y1=None, k=slopes)
        return curve.evaluate(t)

    return jax.vmap(interpolate)(steps, times)


def _add_at(array: Array, first: Array, rows: Array) -> Array:
    """`array.at[first : first + len(rows)].add(rows)`, for a traced `first`."""
    total = lax.dynamic_slice_in_dim(array, first, len(rows)) + rows
    return lax.dynamic_update_slice_in_dim(array, total, first, 0)


_TABLEAU = SOLVER.tableau
_NODES = np.append(0, _TABLEAU.c[:-1])
*_STAGES, _SOLUTION = (
    np.pad(row, (0, 6 - len(row))) for row in (np.zeros(0), *_TABLEAU.a_lower)
)


def _run(field: Field, edges: Array, y: Array, args: Array) -> tuple[Array, Array]:
    """A block's last state, and its terms, with zeros for those of its neighbours."""
    # Storing the field's intermediate values is slower than computing them again.
    recomputed = jax.checkpoint(field, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]

    def step(y: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        t0, size = ends[0], ends[1] - ends[0]

        def stage(slopes: Array, row: tuple[Array, ...]) -> tuple[Array, None]:
            index, node, coefficients = row
            slope = recomputed(t0 + node * size, y + size * coefficients @ slopes, args)
            return lax.dynamic_update_index_in_dim(slopes, slope, index, 0), None

        rows = jnp.arange(6), jnp.asarray(_NODES, float), jnp.asarray(_STAGES, float)
        slopes = lax.scan(stage, jnp.zeros((6, len(y))), rows)[0]
        after = y + size * jnp.asarray(_SOLUTION, float) @ slopes
        return after, jnp.concatenate([y[None], slopes])

    y, terms = lax.scan(step, y, (edges[:-1], edges[1:]))
    return y, jnp.pad(jnp.concatenate(terms), [(_TERMS, _WINDOW - _TERMS), (0, 0)])
