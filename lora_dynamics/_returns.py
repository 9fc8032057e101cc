"""What components return, checked so that an error can name the one at fault."""

import reprlib
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ._backend import of_all_lanes
from ._component import Component, is_built_in, users_components
from ._status import GROWTH_LIMIT

_watching = jax.make_user_context(False)
_excused = ContextVar("excused", default=False)
_lock = threading.Lock()
_complaints: list[str] = []


def shaped(owner: Component, what: str, value: Any, shape: tuple[int, ...]) -> Array:
    """`value` as floats. `what` says which of its results it is."""
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError):
        array = None
    if array is None or jnp.iscomplexobj(array):
        got = reprlib.repr(value) if array is None else "complex numbers"
    elif array.shape != shape:
        got = f"shape {array.shape}"
    else:
        return array.astype(float)
    wanted = f"a real array of shape {shape}" if shape else "a single real number"
    raise ValueError(
        f"{type(owner).__name__} must return {wanted} as {what}, got {got}."
    )


def watch(owner: Component, what: str, given: Any, returned: Any) -> None:
    """Under `culprit`, note it if sound numbers were `given` and others `returned`."""
    if not _watching.value or is_built_in(type(owner)):
        return

    def below(limit: float, tree: Any) -> Array:
        leaves = jax.tree.leaves(jax.lax.stop_gradient(tree))
        return jnp.array([(jnp.abs(leaf) < limit).all() for leaf in leaves]).all()

    faulty = below(GROWTH_LIMIT, (owner, given)) & ~below(jnp.inf, returned)
    complaint = (
        f"{type(owner).__name__} returned NaN or infinity as {what}, from a finite state. "
        "Look in it for a square root, a logarithm or a quotient of what can be 0 or "
        "negative."
    )
    note = partial(jax.debug.callback, lambda: _complaints.append(complaint))
    jax.lax.cond(of_all_lanes(faulty.astype(int)) > 0, note, lambda: None)


@contextmanager
def blameless() -> Iterator[None]:
    """Within this, a run that fails is left as it is, and no `culprit` is sought."""
    token = _excused.set(True)
    try:
        yield
    finally:
        _excused.reset(token)


def culprit(model: Any, run: Callable[[], Any]) -> str:
    """Repeat a `run` that failed, and say which of the user's components gave NaN.

    Watching is slow, so it is compiled in only now.
    """
    if _watching.value or _excused.get() or not users_components(model):
        return ""
    with _lock, _watching(True):
        _complaints.clear()
        jax.block_until_ready(run())
        jax.effects_barrier()
        return next(iter(_complaints), "")
