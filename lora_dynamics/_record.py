"""The base of every description that users build: validated, printable, replaceable."""

import dataclasses
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np

from . import _checks as checks


def real_field(
    name: str,
    domain: checks.Domain = checks.FINITE,
    shape: tuple[int, ...] | None = (),
    *,
    optional: bool = False,
) -> dict[str, Any]:
    """Keywords of `eqx.field` for a leaf. A Python float would be static under jit."""

    def convert(value: Any) -> Any:
        if optional and value is None:
            return None
        return checks.real(name, value, domain, shape)

    return {"converter": convert, "metadata": {"domain": domain}}


def integer_field(name: str, low: int, *, optional: bool = False) -> dict[str, Any]:
    """Keywords of `eqx.field` for a static size or index."""

    def convert(value: Any) -> int | None:
        return None if optional and value is None else checks.integer(name, value, low)

    return {"converter": convert, "static": True}


def choice_field(name: str, allowed: tuple[Any, ...]) -> dict[str, Any]:
    """Keywords of `eqx.field` for a static choice."""
    return {"converter": lambda x: checks.choice(name, x, allowed), "static": True}


def field_of(owner: type["Record"], name: str) -> dict[str, Any]:
    """Keywords of `eqx.field` for a value that is handed on to that field of `owner`."""
    metadata = dict(owner.__dataclass_fields__[name].metadata)
    keywords = {
        key: metadata.pop(key) for key in ("converter", "static") if key in metadata
    }
    return keywords | {"metadata": metadata}


class Record(eqx.Module):
    def replace(self, **changes: Any) -> Self:
        """A validated copy with the given fields changed."""
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        fields = ", ".join(
            f"{field.name}={_summarise(value)}"
            for field in dataclasses.fields(self)
            if (value := getattr(self, field.name)) is not None
        )
        return f"{type(self).__name__}({fields})"


def _summarise(value: Any) -> str:
    if not isinstance(value, np.ndarray | jax.Array):
        return repr(value)
    if value.ndim or checks.is_traced(value):
        return f"<array of shape {value.shape}>"
    return f"{value.item():.12g}"
