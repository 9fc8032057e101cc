"""The optimizer of a tuning: the default, or any of optax's without a line search."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from .. import _checks as checks

_LINE_SEARCHES = (
    optax.ScaleByZoomLinesearchState,
    optax.ScaleByBacktrackingLinesearchState,
)
_ALLOWED = (
    "optimizer must need only gradients, parameters and value=, with no line search"
)


def checked_optimizer(optimizer: Any, learning_rate: Any, steps: int) -> Any:
    if optimizer is None:
        rate = float(checks.real("learning_rate", learning_rate, checks.POSITIVE))
        return _default(rate, steps)
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        checks.require_type("optimizer", optimizer, optax.GradientTransformation)
    return optimizer


def first_state(optimizer: Any, here: Any) -> Any:
    def is_search(part: Any) -> bool:
        return isinstance(part, _LINE_SEARCHES)

    state = optimizer.init(here)
    for part in filter(is_search, jax.tree.leaves(state, is_search)):
        name = type(part).__name__.removesuffix("State")
        raise TypeError(
            f"{_ALLOWED}, but it has {name}, which needs value_fn=. For L-BFGS, use "
            "optax.lbfgs(learning_rate, linesearch=None)."
        )
    return state


def update(optimizer: Any, slopes: Any, state: Any, here: Any, value: float) -> Any:
    """The updates and the next state. Only an optimizer that takes `value` is given it."""
    takes = inspect.signature(optimizer.update).parameters.values()
    wanted = any(x.name == "value" or x.kind == x.VAR_KEYWORD for x in takes)
    extra = {"value": jnp.asarray(value, float)} if wanted else {}
    try:
        return optimizer.update(slopes, state, here, **extra)
    except TypeError as error:
        raise TypeError(f"{_ALLOWED}, but: {error}") from error


def _default(rate: float, steps: int) -> optax.GradientTransformation:
    """Adam on the gradient's direction alone.

    Gradients change by orders of magnitude across a plateau or a constraint. One large
    one would fill Adam's memory, and stall the descent along the constraint.
    """

    def direction(gradient: Any, _: Any) -> Any:
        norm = jnp.linalg.norm(ravel_pytree(gradient)[0])
        return jax.tree.map(lambda x: x / jnp.where(norm > 0, norm, 1), gradient)

    schedule = optax.cosine_decay_schedule(rate, max(steps, 1), alpha=0.05)
    return optax.chain(
        optax.stateless(direction), optax.adam(schedule, b1=0.5, b2=0.99)
    )
