"""The order parameters through a sequence of stages."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from .._experiment.rule import Rule
from .._experiment.times import Clock
from .._experiment.timetable import Timetable
from .._experiment.trees import pick
from .._state.order_parameters import OrderParameters
from .entering import AddFresh, enter
from .flow import Report


class Trajectory(NamedTuple):
    """States as flat arrays: each separate part would be more kernels to compile."""

    saved: Float[Array, "time state"]
    """At each save time."""
    entered: Float[Array, "stage state"]
    """At the start of each stage, after its entries."""
    ends: Float[Array, "stage state"]
    """At the end of each stage."""
    reports: Report


Flow = Callable[[OrderParameters, Rule, Array, Any], tuple[OrderParameters, Report]]
"""Gives the states at some fractions of a stage."""


def follow(
    start: OrderParameters,
    timetable: Timetable,
    clock: Clock,
    first_stage: int,
    add_fresh: AddFresh,
    flow: Flow,
    settings: Any,
) -> Trajectory:
    """Run the stages. Each gives `flow` its own row of the `settings`."""
    flat_start, unravel = ravel_pytree(start)
    _, unravel_rule = ravel_pytree(pick(timetable.rules, 0))

    def run_stage(flat_state: Array, inputs: tuple) -> tuple[Array, tuple]:
        stage, flat_rule, fractions, setting = inputs
        state = enter(unravel(flat_state), timetable, stage, add_fresh)
        rule, fractions = unravel_rule(flat_rule), jnp.append(fractions, 1.0)
        states, report = flow(state, rule, fractions, setting)
        flat = _flatten_each(states)
        return flat[-1], (flat[:-1], ravel_pytree(state)[0], flat[-1], report)

    stages = jnp.arange(len(timetable.kind))
    firsts, fractions = clock.windows(first_stage + stages)
    inputs = stages, _flatten_each(timetable.rules), fractions, settings
    _, (windows, entered, ends, reports) = jax.lax.scan(run_stage, flat_start, inputs)

    own = jnp.clip(clock.stage - first_stage, 0, len(stages) - 1)
    place = jnp.clip(jnp.arange(len(own)) - firsts[own], 0, clock.most - 1)
    return Trajectory(windows[own, place], entered, ends, reports)


def joined(first: Trajectory, second: Trajectory, in_first: Array) -> Trajectory:
    """One after the other. `first` may lack the later save times."""
    early = jnp.concatenate([first.saved, second.saved[len(first.saved) :]])
    per_stage = jax.tree.map(lambda *x: jnp.concatenate(x), first[1:], second[1:])
    return Trajectory(jnp.where(in_first[:, None], early, second.saved), *per_stage)


def shown(trajectory: Trajectory, clock: Clock, like: OrderParameters) -> Array:
    """The state at each save time, after the stages of no length at that time."""
    saved, entered, ends, _ = trajectory
    # The difference is rounding, but has the derivative in the time.
    moved = entered[clock.last] + (saved - ends[clock.stage])
    saved = jnp.where((clock.last > clock.stage)[:, None], moved, saved)
    beta = int(_places(like).beta)
    over = clock.over[:, None] & (np.arange(saved.shape[1]) == beta)[None]
    return jnp.where(over, ends[clock.last, beta, None], saved)


def unflattened(
    flat: Float[Array, "*batch state"], like: OrderParameters
) -> OrderParameters:
    def part(shaped: Array, first: int) -> Array:
        values = flat[..., first : first + shaped.size]
        return values.reshape(flat.shape[:-1] + shaped.shape)

    return jax.tree.map(part, like, _places(like))


def _places(like: OrderParameters) -> OrderParameters:
    """Where each part begins in a flat state."""
    leaves, structure = jax.tree.flatten(like)
    return structure.unflatten(accumulate((x.size for x in leaves[:-1]), initial=0))


@jax.vmap
def _flatten_each(tree: Any) -> Array:
    return ravel_pytree(tree)[0]
