"""A loop of unknown length that has derivatives in both modes."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
from jaxtyping import Array

from .lanes import of_all_lanes

Carry = TypeVar("Carry")

_BASE, _LEVELS = 16, 5
MOST_TURNS = _BASE**_LEVELS


def repeat(
    more: Callable[[Carry], Array], turn: Callable[[Carry], Carry], carry: Carry
) -> Carry:
    """`lax.while_loop` for up to `MOST_TURNS`, as scans within scans that skip the rest.

    Under `vmap` all lanes go on while any does, so `turn` must leave a finished one alone.
    """

    def if_needed(inner: Callable[[Carry], Carry], carry: Carry) -> Carry:
        needed = of_all_lanes(more(carry).astype(int)) > 0
        return jax.lax.cond(needed, inner, lambda carry: carry, carry)

    def several(inner: Callable[[Carry], Carry], carry: Carry) -> Carry:
        once = jax.checkpoint(partial(if_needed, inner), prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
        return jax.lax.scan(lambda x, _: (once(x), None), carry, length=_BASE)[0]

    for _ in range(_LEVELS):
        turn = partial(several, turn)
    return turn(carry)
