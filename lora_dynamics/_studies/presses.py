"""Ctrl-C, pressed once or many times."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def first_press_only(heard: Callable[[], object]) -> Iterator[None]:
    """The first Ctrl-C calls `heard`, and raises as usual. Later ones are ignored.

    They would cut short the code that is saving the work.
    """
    usual, pressed = signal.getsignal(signal.SIGINT), False
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield
        return

    def handle(*arguments: Any) -> None:
        nonlocal pressed
        if not pressed:
            try:
                usual(*arguments)
            except KeyboardInterrupt:
                pressed = True
                heard()
                raise

    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
