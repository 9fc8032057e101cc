"""Rates, β and replay as functions of the time within a stage."""

import abc
from collections.abc import Callable
from math import comb
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_jaxpr
from jax.tree_util import Partial
from jaxtyping import Array, Float

from .. import _checks as checks
from .._record import Record, real_field

_MOST_CONTROL_POINTS = 64
_CHECKED_TIMES = 257


class Schedule(Record):
    @abc.abstractmethod
    def at(self, fraction: Array, duration: Array) -> Float[Array, ""]:
        """The value at `fraction` of a stage that lasts `duration`."""


class Curve(Schedule):
    """A smooth schedule that `tune` can shape: the Bézier curve of `values`.

    It runs from the first value, at the start of the stage, to the last, at its end.
    The others bend it, and it never leaves their range.
    """

    values: Any = eqx.field(**real_field("values", shape=None))

    def __check_init__(self) -> None:
        if self.values.ndim != 1 or not 1 <= len(self.values) <= _MOST_CONTROL_POINTS:
            raise ValueError(
                f"values must be a list of 1 to {_MOST_CONTROL_POINTS} numbers, got shape "
                f"{self.values.shape}."
            )

    def __call__(self, fraction: Any) -> Array:
        """The curve at `fraction` of the stage, which may be an array."""
        return self._at(checks.real("fraction", fraction, shape=None))

    def at(self, fraction: Array, duration: Array) -> Array:
        return self._at(fraction)

    def _at(self, fraction: Array) -> Array:
        n, t = len(self.values) - 1, jnp.asarray(fraction, float)
        basis = [float(comb(n, k)) * t**k * (1 - t) ** (n - k) for k in range(n + 1)]
        return jnp.stack(basis, axis=-1) @ self.values


class Function(Schedule):
    """A user's function of τ since the start of the stage."""

    function: Callable[[Array], Any]

    def at(self, fraction: Array, duration: Array) -> Array:
        return jnp.asarray(self.function(fraction * duration), float)


def scheduled_field(
    name: str, domain: checks.Domain = checks.FINITE, **options: Any
) -> dict[str, Any]:
    """Keywords of `eqx.field` for a number, a `Curve` or a function of time."""
    keywords = real_field(name, domain, **options)

    def convert(value: Any) -> Any:
        if isinstance(value, Curve):
            return Curve(checks.real(name, value.values, domain, shape=None))
        if isinstance(value, Schedule):
            return value
        return (
            _wrapped(name, value) if callable(value) else keywords["converter"](value)
        )

    return keywords | {"converter": convert}


def _wrapped(name: str, function: Callable[[Array], Any]) -> Function:
    def single(tau: Array) -> Array:
        return checks.real(name, function(tau))

    try:
        program = jax.make_jaxpr(single)(jnp.zeros(()))
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise TypeError(
            f"{name} must be a JAX function from one time to one number (use jnp and "
            f"jnp.where, not numpy and if), but: {reason}"
        ) from error
    # Traced numbers that the function closes over must be leaves, to be transformed.
    leaves = {
        place: x
        for place, x in enumerate(program.consts)
        if checks.is_traced(x) and not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    }

    def with_leaves(leaves: dict[int, Array], tau: Array) -> Array:
        constants = [leaves.get(*each) for each in enumerate(program.consts)]
        return eval_jaxpr(program.jaxpr, constants, tau)[0]

    return Function(Partial(with_leaves, leaves) if leaves else Partial(function))


def require_within(
    name: str, schedule: Function, domain: checks.Domain, duration: Array
) -> None:
    if not checks.is_traced((schedule, duration)):
        fractions = np.linspace(0, 1, _CHECKED_TIMES)
        values = jax.vmap(schedule.at, (0, None))(fractions, duration)  # pyright: ignore[reportArgumentType]
        checks.real(f"The schedule of {name}", values, domain, shape=None)
