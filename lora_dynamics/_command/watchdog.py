"""Ending the process soon after Ctrl-C, whatever it is doing.

Python hears of a signal only between its own instructions, and XLA's compiler can take
many seconds over one. But the signal is written to a socket at once, for a thread to read.
"""

import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

GRACE = 1.5
"""The seconds that the work has to stop by itself."""

_saving, _pressed = threading.Lock(), threading.Event()


@contextmanager
def watching(leave: Callable[[], object]) -> Iterator[None]:
    """Call `leave` if this context outlasts Ctrl-C by `GRACE`."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    ended = threading.Event()
    ours, pythons = socket.socketpair()
    pythons.setblocking(False)

    def watch() -> None:
        while heard := ours.recv(1):
            if heard[0] != signal.SIGINT:
                continue
            _pressed.set()
            if not ended.wait(GRACE):
                with _saving:
                    if not ended.wait(0.2):  # What was saving is about to end.
                        leave()

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    previous = signal.set_wakeup_fd(pythons.fileno())
    try:
        yield
    finally:
        ended.set()
        signal.set_wakeup_fd(previous)
        pythons.close()
        thread.join()
        ours.close()
        _pressed.clear()


@contextmanager
def saving() -> Iterator[None]:
    """Work within is left to finish, as it stops by itself and has something to keep."""
    with _saving:
        if _pressed.is_set():  # Some imports swallow the exception.
            raise KeyboardInterrupt
        yield
