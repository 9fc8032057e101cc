"""Where the projections stand in an optax chain, as far as its state shows."""

from collections import OrderedDict
from typing import Any

import equinox as eqx
import jax
import optax
from jaxtyping import Array, Int

from .. import _checks as checks
from ._memory import Memory, Method


class ProjectionState(eqx.Module):
    store: Memory
    remembered: Int[Array, ""]
    seed: Int[Array, ""]
    method: Method = eqx.field(static=True)
    memory: int = eqx.field(static=True)
    tasks: int = eqx.field(static=True)


def is_projection(node: Any) -> bool:
    return isinstance(node, ProjectionState)


def chain_links(state: Any) -> list[Any]:
    """The states that an update passes, in order, inside any wrappers and inner chains."""
    if type(state) in (tuple, list):
        return [link for part in state for link in chain_links(part)]
    if is_projection(state) or not _holds_projection(state):
        return [state]
    parts = jax.tree.leaves(state, lambda node: node is not state)
    if isinstance(state, OrderedDict):  # Of optax.named_chain.
        return chain_links(parts)
    inner = list(filter(_holds_projection, parts))
    if len(inner) > 1:
        raise ValueError(
            "state must come from an optimizer whose projections are in one chain, got "
            f"{len(inner)} groups of parameters with their own. Call remember on the "
            "state of each."
        )
    return chain_links(inner[0])


def fault_in_order(links: list[Any]) -> str | None:
    places = [i for i, link in enumerate(links) if is_projection(link)]
    first, last = places[0], places[-1]
    if not any(links[i].memory for i in places):
        return None
    if any(map(_has_history, links[last + 1 :])):
        return "The optimizer acts after the last projection, and so moves past tasks."
    scalings = [i for i, link in enumerate(links) if _rescales(link)]
    if scalings and scalings[0] < first:
        return (
            "The optimizer rescales gradients that have not been projected, as Adam "
            "does, so its steps can raise the loss."
        )
    if scalings and _choice(links[first]) != _choice(links[last]):
        return (
            "The first and last projections differ in method, memory or seed, so the "
            "steps of an optimizer such as Adam can raise the loss."
        )
    return None


def _holds_projection(state: Any) -> bool:
    return any(map(is_projection, jax.tree.leaves(state, is_projection)))


def _has_history(link: Any) -> bool:
    """Whether it keeps numbers for each parameter, and not just counters and rates."""
    leaves = jax.tree.leaves(link, lambda node: hasattr(node, "nu"))
    return any(hasattr(x, "nu") or (eqx.is_inexact_array(x) and x.ndim) for x in leaves)


def _rescales(link: Any) -> bool:
    """Momentum alone is linear, so a projection after it equals one before it."""
    momenta = optax.TraceState, optax.EmaState
    rest = jax.tree.map(
        lambda node: None if isinstance(node, momenta) else node,
        link,
        is_leaf=lambda node: isinstance(node, momenta),
    )
    return not is_projection(link) and _has_history(rest)


def _choice(projection: ProjectionState) -> tuple[Method, int, int | None]:
    seed = None if checks.is_traced(projection.seed) else int(projection.seed)
    return projection.method, projection.memory, seed
