"""Adaptive integration of one ODE, with failure as a status."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._status import GROWTH_LIMIT, Status
from .._xla.one_kernel import one_kernel
from .._xla.unchecked import unchecked
from . import replay
from .controller import Controller
from .replay import STEPS_PER_BLOCK, Problem, Tape
from .step_error import Units, step_error
from .steps import SOLVER, Field
from .two_way import two_way

Bound = Callable[[Array, Array, Array, Array, "Accuracy", Array], Array]
"""The longest step from (t, y, args), given y₀ and whether a derivative depends on it."""


class Accuracy(eqx.Module):
    rtol: Array
    atol: Array
    max_steps: int = eqx.field(static=True)
    stop: Float[Array, " flags"]
    """Those of a `Stop`."""


class Outcome(NamedTuple):
    saved: Float[Array, "time y"]
    status: Int[Array, ""]
    steps: Int[Array, ""]


def integrate(
    field: Field,
    problem: Problem,
    accuracy: Accuracy,
    longest_step: Bound,
    varied: Array,
    knots: Float[Array, " edge"] | None = None,
    Q: Units | None = None,
) -> Outcome:
    """Solve `problem`. If that fails, the saved states are finite and meaningless.

    Its times must be in order. Where `varied` is 0, no derivative depends on this
    solve, and none is computed. The field may jump at `knots`, which stand still.
    """

    def run(inputs: tuple, taped: bool) -> tuple[Outcome, Tape | None]:
        solve = partial(_solve, field, longest_step, Q, taped=taped)
        return one_kernel(unchecked(solve))(*inputs)

    def push(inputs: tuple, tape: Tape, change: tuple) -> Outcome:
        saved = replay.push(field, inputs[0], tape, change[0], inputs[1].stop)
        return Outcome(saved, jnp.zeros(()), jnp.zeros(()))

    def pull(inputs: tuple, tape: Tape, weights: Outcome) -> tuple:
        gradient = replay.pull(field, inputs[0], tape, weights.saved, inputs[1].stop)
        # A failed solve replays nothing, and must still pass on a NaN weight.
        taint = 0 * jnp.sum(weights.saved)
        gradient = jax.tree.map(lambda leaf: leaf + taint, gradient)
        return gradient, *jax.tree.map(jnp.zeros_like, inputs[1:])

    inputs = jax.tree.map(_strong, (problem, accuracy, varied, knots))
    saved, status, steps = two_way(run, push, pull)(inputs)
    return Outcome(saved, status.astype(int), steps.astype(int))


def _strong(leaf: Array) -> Array:
    return jax.lax.convert_element_type(leaf, jnp.result_type(float))


def _solve(
    field: Field,
    longest_step: Bound,
    Q: Units | None,
    problem: Problem,
    accuracy: Accuracy,
    varied: Array,
    knots: Array | None,
    taped: bool,
) -> tuple[Outcome, Tape | None]:
    settings = jnp.stack([accuracy.rtol, accuracy.atol])
    valid = jnp.isfinite(jnp.concatenate([*problem, settings])).all()
    problem = Problem(*(jnp.where(valid, part, 0) for part in problem))
    rtol, atol = jax.lax.stop_gradient(jnp.where(valid, settings, 1))
    limit = GROWTH_LIMIT**2 * (1 + problem.y0 @ problem.y0)

    def longest(t: Array, y: Array, args: Array) -> Array:
        here = t, y, args, problem.y0, accuracy, taped & (varied > 0)
        return jnp.where(valid, longest_step(*jax.lax.stop_gradient(here)), 1)

    judge = partial(step_error, rtol=rtol, atol=atol, Q=Q)
    knots = jax.lax.stop_gradient(knots)
    saves = [diffrax.SubSaveAt(ts=problem.times)]
    if taped:
        saves += [
            diffrax.SubSaveAt(t0=True, steps=True, fn=lambda t, y, args: None),
            diffrax.SubSaveAt(t0=True, steps=STEPS_PER_BLOCK),
        ]
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(field),  # pyright: ignore[reportArgumentType]
        SOLVER,
        t0=0.0,
        t1=1.0,
        dt0=1.0,
        y0=problem.y0,
        args=problem.args,
        saveat=diffrax.SaveAt(subs=saves),
        stepsize_controller=Controller(judge, longest, knots, accuracy.stop),
        event=diffrax.Event(lambda t, y, args, **_: y @ y > limit),
        adjoint=diffrax.ForwardMode(),
        max_steps=accuracy.max_steps,
        throw=False,
    )
    assert solution.ys is not None
    assert solution.ts is not None
    ok = valid & (solution.result == diffrax.RESULTS.successful)
    status = jnp.select(
        [ok, ~valid, solution.result == diffrax.RESULTS.max_steps_reached],
        [float(code) for code in (Status.OK, Status.INVALID, Status.TOO_MANY_STEPS)],
        float(Status.DIVERGED),
    )
    saved = jnp.where(ok, solution.ys[0], problem.y0[None])
    outcome = Outcome(saved, _strong(status), _strong(solution.stats["num_steps"]))
    if not taped:
        return outcome, None
    steps = jnp.where(ok & (varied > 0), solution.stats["num_accepted_steps"], 0)
    return outcome, Tape(solution.ts[1], solution.ys[2], _strong(steps))
