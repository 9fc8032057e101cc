"""The order parameters through a sequence of stages."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int

from .._experiment.entries import Entry
from .._experiment.protocol import Protocol
from .._experiment.rule import Rule
from .._experiment.times import Clock
from .._experiment.trees import pick
from .._integrals.activation import Activation
from .._state.order_parameters import OrderParameters, mix_rows
from .anchors import with_anchors, without_anchors
from .equations import vector_field
from .integrate import Accuracy, Outcome, integrate
from .replay import Problem
from .step_bound import longest_step


class Trajectory(NamedTuple):
    saved: OrderParameters
    """The state at each save time."""
    ends: OrderParameters
    """The state at the end of each stage."""
    status: Int[Array, " stage"]
    steps: Int[Array, " stage"]


def follow(
    start: OrderParameters,
    protocol: Protocol,
    clock: Clock,
    g: Activation,
    accuracy: Accuracy,
    varied: Float[Array, " stage"],
) -> Trajectory:
    """Run the stages. Those where `varied` is 0 are left out of all derivatives."""
    # Flat arrays throughout: each separate one would be another kernel to compile.
    flat_start, unravel = ravel_pytree(start)
    _, unravel_rule = ravel_pytree(pick(protocol.rules, 0))

    def run_stage(carry: tuple, inputs: tuple) -> tuple[tuple, tuple]:
        (flat_state, saved), (stage, flat_rule, varied) = carry, inputs
        state = protocol.enter(stage, unravel(flat_state), _apply)
        fractions = jnp.append(clock.fractions_in(stage), 1.0)
        rule = unravel_rule(flat_rule)
        states, outcome = _flow(state, rule, fractions, g, accuracy, varied)
        flat = _flatten_each(states)
        saved = jnp.where((clock.stage == stage)[:, None], flat[:-1], saved)
        return (flat[-1], saved), (flat[-1], outcome.status, outcome.steps)

    blank = jnp.zeros((len(clock.tau), len(flat_start)))
    stages = jnp.arange(len(protocol.kind)), _flatten_each(protocol.rules), varied
    (_, saved), (ends, *rest) = jax.lax.scan(run_stage, (flat_start, blank), stages)
    return Trajectory(jax.vmap(unravel)(saved), jax.vmap(unravel)(ends), *rest)


def joined(first: Trajectory, second: Trajectory, in_first: Array) -> Trajectory:
    """One after the other. `first` may lack the later save times."""

    def choose(early: Array, late: Array) -> Array:
        early = jnp.concatenate([early, late[len(early) :]])
        return jnp.where(jnp.expand_dims(in_first, range(1, late.ndim)), early, late)

    per_stage = jax.tree.map(lambda *x: jnp.concatenate(x), first[1:], second[1:])
    return Trajectory(jax.tree.map(choose, first.saved, second.saved), *per_stage)


@jax.vmap
def _flatten_each(tree: Any) -> Array:
    return ravel_pytree(tree)[0]


def _apply(state: OrderParameters, entry: Entry) -> OrderParameters:
    mix, fresh, updates = entry.change(state)
    if mix is not None:
        state = mix_rows(state, mix, first=0)
    if fresh is not None:
        variances = jnp.pad(fresh**2, (0, state.v.size))
        state = state.replace(gram=state.gram + jnp.diag(variances))
    return state.replace(**updates)


def _flow(
    state: OrderParameters,
    rule: Rule,
    fractions: Array,
    g: Activation,
    accuracy: Accuracy,
    varied: Array,
) -> tuple[OrderParameters, Outcome]:
    """The states at `fractions` of one stage.

    Time is measured in fractions, so the duration is one more factor of the vector
    field, and has the right derivative even when it is zero.
    """
    anchored = rule.consolidation is not None
    state = with_anchors(state) if anchored else state
    names = ["gram", "D", "h"] + ["beta"] * (rule.eta_beta is not None)
    y0, unravel = ravel_pytree({name: getattr(state, name) for name in names})
    args, unravel_args = ravel_pytree((state.replace(**dict.fromkeys(names)), rule))

    def at(fraction: Array, y: Array, args: Array) -> tuple[OrderParameters, Rule]:
        still, rule = unravel_args(args)
        state, rule = still.replace(**unravel(y)), rule.at(fraction)
        if rule.beta_shift is not None:
            state = state.replace(beta=state.beta + rule.beta_shift)
        return state, rule

    @jax.jit  # Traced once, however often the solver asks.
    def field(fraction: Array, y: Array, args: Array) -> Array:
        state, rule = at(fraction, y, args)
        return rule.duration * ravel_pytree(vector_field(state, rule, g))[0]

    def saved(fraction: Array, y: Array) -> OrderParameters:
        state, _ = at(fraction, y, args)
        return without_anchors(state) if anchored else state

    midway = (*at(jnp.array(0.5), y0, args), accuracy)
    longest = longest_step(*jax.lax.stop_gradient(midway))
    outcome = integrate(field, Problem(y0, fractions, args), accuracy, longest, varied)
    return jax.vmap(saved)(fractions, outcome.saved), outcome
