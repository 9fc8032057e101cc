"""The library's objects as plain JSON data, and back. No code is ever loaded."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from .._experiment import lora  # noqa: F401  (defines the classes)
from .._record import Record
from .._solution import simulation, solution  # noqa: F401  (defines the classes)
from .._state.overlaps import Overlaps


def _subclasses(base: type) -> Iterator[type]:
    for subclass in base.__subclasses__():
        if subclass.__module__.startswith("lora_dynamics."):
            yield subclass
            yield from _subclasses(subclass)


def _types() -> dict[str, type]:
    return {
        cls.__name__: cls for base in (Record, Overlaps) for cls in _subclasses(base)
    }


def _inline(array: np.ndarray) -> Any:
    return {"shape": list(array.shape), "values": array.ravel().tolist()}


def _from_inline(data: Any) -> np.ndarray:
    return np.reshape(data["values"], data["shape"])


def _refuse(value: Any) -> Any:
    raise TypeError(
        "Only the library's own parameters and results can be stored, with no functions "
        f"or activations of yours (use a Curve for a schedule); got {value!r}."
    )


def describe(code: Any) -> str:
    """A user's schedule or activation as text: enough to tell it from another."""
    traced = jax.make_jaxpr(code)(0.0)
    constants = [np.asarray(each).tolist() for each in traced.consts]
    return re.sub(r" at 0x\w+", "", f"{traced} with {constants}")


def encode(
    value: Any,
    store: Callable[[np.ndarray], Any] = _inline,
    foreign: Callable[[Any], Any] = _refuse,
) -> Any:
    """`value` as JSON data; `store` and `foreign` stand in for arrays and users' code."""
    again = partial(encode, store=store, foreign=foreign)
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return {"array": store(np.asarray(value))}
    if isinstance(value, list | tuple):
        return list(map(again, value))
    if isinstance(value, dict):
        return {"dict": {key: again(item) for key, item in value.items()}}
    if value is None or isinstance(value, str | int | float):
        return value
    if type(value) not in _types().values():
        return foreign(value)
    fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
    return {"type": type(value).__name__, **again(fields)}


def decode(data: Any, fetch: Callable[[Any], Any] = _from_inline) -> Any:
    if isinstance(data, list):
        return [decode(item, fetch) for item in data]
    if not isinstance(data, dict):
        return data
    if "array" in data:
        return fetch(data["array"])
    items = {key: decode(item, fetch) for key, item in data["dict"].items()}
    return _types()[data["type"]](**items) if "type" in data else items
