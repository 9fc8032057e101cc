"""The order parameters through a sequence of stages."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from .._activations.activation import Activation
from .._backend import Accuracy
from .._experiment.times import Clock
from .._experiment.timetable import Timetable
from .._experiment.trees import pick
from .._state.order_parameters import OrderParameters
from .entering import Chance, enter
from .flow import Report, flow


class Trajectory(NamedTuple):
    saved: OrderParameters
    """The state at each save time."""
    entered: OrderParameters
    """The state at the start of each stage, after its entries."""
    ends: OrderParameters
    """The state at the end of each stage."""
    reports: Report


def follow(
    start: OrderParameters,
    timetable: Timetable,
    clock: Clock,
    chance: Chance,
    g: Activation,
    accuracy: Accuracy,
    varied: Float[Array, " stage"],
) -> Trajectory:
    """Run the stages. Those where `varied` is 0 are left out of all derivatives."""
    # Flat arrays throughout: each separate one would be another kernel to compile.
    flat_start, unravel = ravel_pytree(start)
    _, unravel_rule = ravel_pytree(pick(timetable.rules, 0))

    def run_stage(flat_state: Array, inputs: tuple) -> tuple[Array, tuple]:
        stage, flat_rule, fractions, varied = inputs
        state = enter(unravel(flat_state), timetable, stage, chance)
        rule, fractions = unravel_rule(flat_rule), jnp.append(fractions, 1.0)
        states, report = flow(state, rule, fractions, g, accuracy, varied)
        flat = _flatten_each(states)
        return flat[-1], (flat[:-1], ravel_pytree(state)[0], flat[-1], report)

    stages = jnp.arange(len(timetable.kind))
    firsts, fractions = clock.windows(chance.first_stage + stages)
    inputs = stages, _flatten_each(timetable.rules), fractions, varied
    _, (windows, entered, ends, reports) = jax.lax.scan(run_stage, flat_start, inputs)

    own = jnp.clip(clock.stage - chance.first_stage, 0, len(stages) - 1)
    place = jnp.clip(jnp.arange(len(own)) - firsts[own], 0, clock.most - 1)
    states = map(jax.vmap(unravel), (windows[own, place], entered, ends))
    return Trajectory(*states, reports=reports)


def joined(first: Trajectory, second: Trajectory, in_first: Array) -> Trajectory:
    """One after the other. `first` may lack the later save times."""

    def choose(early: Array, late: Array) -> Array:
        early = jnp.concatenate([early, late[len(early) :]])
        return _where(in_first, early, late)

    per_stage = jax.tree.map(lambda *x: jnp.concatenate(x), first[1:], second[1:])
    return Trajectory(jax.tree.map(choose, first.saved, second.saved), *per_stage)


def shown(trajectory: Trajectory, clock: Clock) -> OrderParameters:
    """The state at each save time, after the stages of no length at that time."""
    saved, entered, ends, _ = trajectory

    def after_them(saved: Array, entered: Array, ends: Array) -> Array:
        # The difference is rounding, but has the derivative in the time.
        moved = entered[clock.last] + (saved - ends[clock.stage])
        return _where(clock.last > clock.stage, moved, saved)

    state = jax.lax.cond(
        jnp.any(clock.last > clock.stage),
        lambda: jax.tree.map(after_them, saved, entered, ends),
        lambda: saved,
    )
    return state.replace(beta=jnp.where(clock.over, ends.beta[clock.last], state.beta))


def _where(rows: Array, chosen: Array, other: Array) -> Array:
    return jnp.where(jnp.expand_dims(rows, range(1, other.ndim)), chosen, other)


@jax.vmap
def _flatten_each(tree: Any) -> Array:
    return ravel_pytree(tree)[0]
