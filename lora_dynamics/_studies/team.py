"""The processes of `jax.distributed` that share a sweep, and their messages.

Collective operations time out on a slow process, and cannot hear of a failed one. So
messages go through the coordinator's key-value store, where one can wait and watch.
"""

import atexit
import itertools
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from .._backend.private import coordinator

_ROOT = "lora_dynamics"
_BYTES_PER_MESSAGE = 2**21
_LONGEST_PAUSE = 0.2

# Every process makes the same calls, and so gives each the same number.
_calls = itertools.count()


class Team:
    """A process alone is a team too, which sends nothing."""

    def __init__(self) -> None:
        self.index, self.size = jax.process_index(), jax.process_count()
        self._store, _ = coordinator()
        if self.size > 1 and self._store is None:
            raise RuntimeError(
                f"A sweep cannot be shared between processes on jax {jax.__version__}, "
                "which has moved its key-value store. Use one process, or an older jax."
            )
        self._home = f"{_ROOT}/{next(_calls)}"

    def exchange(self, topic: str, value: Any = None) -> list[Any]:
        """Each process's `value`, which is JSON data, once all have come this far."""
        if self.size == 1:
            return [value]
        self._send(f"{topic}/{self.index}", json.dumps(value).encode())
        return [json.loads(self._receive(f"{topic}/{i}")) for i in range(self.size)]

    def publish(self, number: int, array: np.ndarray) -> None:
        if self.size > 1:
            data = array.tobytes()
            for first in range(0, len(data), _BYTES_PER_MESSAGE):
                piece = data[first : first + _BYTES_PER_MESSAGE]
                self._send(f"arrays/{number}/{first}", piece)

    def fetch(self, number: int, into: np.ndarray) -> None:
        """Wait for the array that another process publishes under `number`."""
        firsts = range(0, into.nbytes, _BYTES_PER_MESSAGE)
        data = b"".join(self._receive(f"arrays/{number}/{first}") for first in firsts)
        into[...] = np.frombuffer(data, into.dtype).reshape(into.shape)

    def check(self) -> None:
        """Raise if another process has failed or ended."""
        if self.size > 1 and (trouble := self._trouble()):
            raise _Abandoned(trouble)

    def report(self, error: BaseException) -> None:
        if self.size > 1 and not isinstance(error, _Abandoned):
            text = f"Process {self.index} failed with {type(error).__name__}: {error}"
            self._send(f"failed/{self.index}", text.encode(errors="replace"))

    def free_arrays(self) -> None:
        if self.size > 1:
            self._store.key_value_delete(f"{self._home}/arrays")

    def _send(self, key: str, data: bytes) -> None:
        self._store.key_value_set_bytes(f"{self._home}/{key}/message", data)

    def _receive(self, key: str) -> bytes:
        pause, trouble = 1e-3, None
        while not (found := self._messages(f"{self._home}/{key}")):
            # Only after one more look: a process may have sent it, and then ended.
            if trouble:
                raise _Abandoned(trouble)
            trouble = self._trouble()
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
        return found[0]

    def _trouble(self) -> str | None:
        found = self._messages(f"{self._home}/failed") or self._messages(
            f"{_ROOT}/ended"
        )
        return f"The sweep has stopped. {found[0].decode()}" if found else None

    def _messages(self, folder: str) -> list[bytes]:
        return [data for _, data in self._store.key_value_dir_get_bytes(folder)]


class _Abandoned(RuntimeError):
    """The fault lies with another process."""


@contextmanager
def teamwork() -> Iterator[Team]:
    """If one process leaves this context by an exception, the others hear of it."""
    team = Team()
    try:
        yield team
    except BaseException as error:
        team.report(error)
        raise
    finally:
        team.free_arrays()


@atexit.register
def _take_leave() -> None:
    """A process that fails outside a sweep must not keep the others waiting in one."""
    store, index = coordinator()
    if store is not None:
        store.key_value_set_bytes(
            f"{_ROOT}/ended/{index}",
            f"Process {index} has ended without making this call.".encode(),
        )
