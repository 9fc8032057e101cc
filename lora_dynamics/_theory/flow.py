"""The order parameters through one stage."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int

from .._experiment.rule import Rule
from .._integrals.activation import Activation
from .._state.order_parameters import OrderParameters
from .anchors import with_anchors, without_anchors
from .breaks import breaks_of
from .equations import vector_field
from .integrate import Accuracy, integrate
from .pieces import pieces_of
from .replay import Problem
from .step_bound import curvature, fastest_rate, longest_step


class Report(NamedTuple):
    status: Int[Array, "*stage"]
    steps: Int[Array, "*stage"]
    doubts: Int[Array, "*stage"]


def flow(
    state: OrderParameters,
    rule: Rule,
    fractions: Float[Array, " time"],
    g: Activation,
    accuracy: Accuracy,
    varied: Array,
) -> tuple[OrderParameters, Report]:
    """The states at `fractions` of one stage.

    The solver's time runs from 0 to 1, so the duration is one more factor of the vector
    field, and has the right derivative even when it is zero.
    """
    anchored = rule.consolidation is not None
    state = with_anchors(state) if anchored else state
    names = ["gram", "D", "h"] + ["beta"] * (rule.eta_beta is not None)
    y0, unravel = ravel_pytree({name: getattr(state, name) for name in names})
    still = state.replace(**dict.fromkeys(names))

    breaks = breaks_of(rule.functions, rule.duration)
    pieces = pieces_of(breaks, rule.duration) if len(breaks.times) else None
    args, unravel_args = ravel_pytree((still, rule, pieces))

    def state_of(y: Array, still: OrderParameters, now: Rule) -> OrderParameters:
        state = still.replace(**unravel(y))
        shift = now.beta_shift
        return state if shift is None else state.replace(beta=state.beta + shift)

    def at(time: Array, y: Array, args: Array) -> tuple[OrderParameters, Rule]:
        still, rule, pieces = unravel_args(args)
        if pieces is None:
            now = rule.at(time)
        else:
            fraction, pace, taus = pieces.moment(
                time, rule.duration, len(rule.functions)
            )
            now = rule.at(fraction, taus)._replace(duration=pace * rule.duration)
        return state_of(y, still, now), now

    @jax.jit  # Traced once, however often the solver asks.
    def field(time: Array, y: Array, args: Array) -> Array:
        state, rule = at(time, y, args)
        return rule.duration * ravel_pytree(vector_field(state, rule, g))[0]

    @jax.jit
    def longest(
        time: Array, y: Array, args: Array, first: Array, *settings: Accuracy | Array
    ) -> Array:
        # The curvature that the stage builds up is seen by the control of the error.
        pair = (curvature(*at(time, each, args), g) for each in (first, y))
        state, rule = at(time, y, args)
        rate = fastest_rate(jax.tree.map(jnp.minimum, *pair), rule)
        return longest_step(rate * rule.duration, state.K, *settings)  # pyright: ignore[reportArgumentType]

    def Q(y: Array) -> Array:
        return still.replace(**unravel(y)).Q

    def saved(fraction: Array, y: Array) -> OrderParameters:
        state = state_of(y, still, rule.at(fraction))
        return without_anchors(state) if anchored else state

    times = fractions if pieces is None else pieces.solver_times(fractions)
    problem, knots = Problem(y0, times, args), pieces and pieces.knots
    outcome = integrate(field, problem, accuracy, longest, varied, knots, Q)
    report = Report(outcome.status, outcome.steps, breaks.doubts)
    return jax.vmap(saved)(fractions, outcome.saved), report
