"""Functions that XLA's CPU compiler is told how to treat."""

import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import jaxlib.version
from jax.experimental.scheduling_groups import xla_metadata_call
from jaxtyping import Array

Function = TypeVar("Function", bound=Callable[..., Any])

# The attributes below are no public interface, so only tested releases get them.
_TESTED_RELEASES = ("0.10.", "0.11.", "0.12.")


def steerable() -> bool:
    return (
        jaxlib.version.__version__.startswith(_TESTED_RELEASES)
        and jax.default_backend() == "cpu"
        and os.environ.get("LORA_DYNAMICS_PLAIN_XLA") != "1"
    )


def unfused(function: Function) -> Function:
    """`function`, with its arguments and its results held in memory.

    Otherwise XLA fuses it with its neighbours, and computes a value again at each use.
    """
    return _call(function)


def compiled_whole(function: Function) -> Function:
    """`function` as one kernel. It must hold only what `rewrite.py` lets through."""
    # XLA aborts on an argument that a kernel does not use. The inner call uses them all,
    # and the barrier stops XLA from putting a constant in the place of one.
    kernel = _call(_call(function), xla_cpu_small_call="true")
    return cast(Function, lambda *args: kernel(*jax.lax.optimization_barrier(args)))


def _call(function: Function, **attributes: str) -> Function:
    def call(*args: Any) -> Any:
        if not steerable():
            return function(*args)

        def padded(filled: Any) -> tuple[Any, Any]:
            # A call that ends in one large loop is shared between threads, and inside a
            # kernel that fails to link. One that ends in a tuple is left alone.
            return function(*jax.tree.map(_or_empty, args, filled)), jnp.zeros((), bool)

        # Not even a barrier keeps an empty argument from becoming a constant.
        filled = jax.tree.map(lambda x: x if jnp.size(x) else None, args)
        both = xla_metadata_call(padded, inlineable="false", **attributes)(filled)
        return jax.lax.optimization_barrier(both)[0]  # Or JAX would drop the padding.

    return cast(Function, call)


def _or_empty(like: Array, filled: Array | None) -> Array:
    return jnp.zeros(like.shape, like.dtype) if filled is None else filled
