"""Ctrl-C, pressed once or many times."""

import signal
import sys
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

    def press_again(lost: Any) -> None:
        """JAX has a callback in the garbage collector, which no exception can leave."""
        nonlocal pressed
        if lost.exc_type is not KeyboardInterrupt:
            return usual_hook(lost)
        repeats.append(threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]))
        repeats[-1].start()
        pressed = False

    repeats: list[threading.Timer] = []
    usual_hook, sys.unraisablehook = sys.unraisablehook, press_again
    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        pressed, sys.unraisablehook = True, usual_hook
        for repeat in repeats:
            repeat.cancel()
            repeat.join()
        signal.signal(signal.SIGINT, usual)
