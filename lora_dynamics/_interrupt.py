"""Stopping work that is under way, in other threads and in compiled loops."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import jax.numpy as jnp
import numpy as np

_ALIGNMENT = 64
FLAGS = 64


class Stop:
    """A request to stop, which is made once and never withdrawn.

    XLA cannot cancel a program, and a callback would keep it out of one kernel. But on
    the CPU it reads an aligned NumPy argument in place, so a loop can watch `flags`.
    They are many so that the loop can read a different one each time: the compiler
    would read a single one only once. Where they are copied, the loop runs to its end.
    """

    def __init__(self) -> None:
        dtype = np.dtype(jnp.result_type(float))
        spare = np.zeros(FLAGS + _ALIGNMENT // dtype.itemsize, dtype)
        first = -spare.ctypes.data % _ALIGNMENT // dtype.itemsize
        self.flags = spare[first : first + FLAGS]

    def request(self) -> None:
        self.flags[:] = 1

    def check(self) -> None:
        """Raise if a stop was requested: whatever was just computed may be cut short."""
        if self.flags[0]:
            raise KeyboardInterrupt


_current: ContextVar[Stop | None] = ContextVar("stop", default=None)


@contextmanager
def stoppable(stop: Stop | None = None) -> Iterator[Stop]:
    """Work within this context stops when an exception, such as Ctrl-C, leaves it.

    A context inside another shares its `Stop`, and leaves the request to it. To share it
    with another thread, pass it there.
    """
    if shared := stop or _current.get():
        own = None
    else:
        own = shared = Stop()
    token = _current.set(shared)
    try:
        yield shared
    except BaseException:
        if own:
            own.request()
        raise
    finally:
        _current.reset(token)
