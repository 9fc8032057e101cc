"""A loop of unknown length that has derivatives in both modes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jaxtyping import Array

from .lanes import of_all_lanes

More = Callable[[Any, Any], Array]
Turn = Callable[[Any, Any], Any]

_INNER, _OUTER = 16, 128
MOST_TURNS = _INNER * _OUTER**2


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def repeat(more: More, turn: Turn, args: Any, carry: Any) -> Any:
    """`carry = turn(args, carry)` while `more(args, carry)`, for at most `MOST_TURNS`.

    The functions must close over no traced value. There may be spare turns, as when
    another lane of a `vmap` goes on, and these must change nothing.
    """
    return jax.lax.while_loop(partial(_needed, more, args), partial(turn, args), carry)


@repeat.defjvp
def _(more: More, turn: Turn, primals: tuple, tangents: tuple) -> tuple:
    return jax.jvp(partial(_in_scans, more, turn), primals, tangents)


def _in_scans(more: More, turn: Turn, args: Any, carry: Any) -> Any:
    """Reverse mode needs loops of known length. It keeps only the carries of each level."""

    def times(count: int, body: Callable[[Any], Any], carry: Any) -> Any:
        body = jax.checkpoint(body, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
        return jax.lax.scan(lambda x, _: (body(x), None), carry, length=count)[0]

    def if_needed(body: Callable[[Any], Any], carry: Any) -> Any:
        return jax.lax.cond(_needed(more, args, carry), body, lambda x: x, carry)

    loop = partial(times, _INNER, partial(turn, args))
    for _ in range(2):
        loop = partial(times, _OUTER, partial(if_needed, loop))
    return loop(carry)


def _needed(more: More, args: Any, carry: Any) -> Array:
    return of_all_lanes(more(args, carry).astype(int)) > 0
