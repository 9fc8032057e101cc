"""A field that takes a number or a schedule."""

from typing import Any

from .. import _checks as checks
from .._record import real_field
from .function import function_of_time
from .schedule import Curve, Schedule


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
        if callable(value):
            return function_of_time(name, value)
        return keywords["converter"](value)

    return keywords | {"converter": convert}
