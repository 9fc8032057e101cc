"""Spreading independent jobs over this machine's cores or devices."""

import atexit
import os
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from contextvars import copy_context
from itertools import cycle
from typing import Any, TypeVar

import jax

from .._interrupt import Stop, stoppable

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")

# Each of these holds only in the thread that entered it.
_JAX_CONTEXTS = (
    *("enable_x64", "default_matmul_precision", "disable_jit"),
    *("default_prng_impl", "threefry_partitionable", "legacy_prng_key"),
    *("numpy_dtype_promotion", "numpy_rank_promotion", "softmax_custom_jvp"),
    *("debug_nans", "debug_infs", "log_compiles"),
)
_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_TO_STOP = 1

_unfinished: set[Future] = set()


def devices() -> list[Any]:
    """Those that the caller's `jax.default_device` leaves to work on."""
    chosen = jax.default_device.value
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)
    return [chosen]


def on_cpu() -> bool:
    return devices()[0].platform == "cpu"


def in_parallel(
    work: Callable[[Job], Outcome],
    jobs: Iterable[Job],
    *,
    watch: Callable[[], None] = lambda: None,
) -> Generator[Outcome]:
    """`map(work, jobs)` with a thread for each core or GPU, and few outcomes waiting.

    Compiled code releases the interpreter's lock, so threads are enough. The work has
    the caller's contexts, and is `stoppable`: it ends at Ctrl-C, at the first job that
    raises, or when `watch`, which is called now and then, raises.
    """
    threads, stop = _cores() if on_cpu() else len(devices()), Stop()
    settings = {name: getattr(jax.config, f"jax_{name}") for name in _JAX_CONTEXTS}
    pool, waiting = ThreadPoolExecutor(threads), deque()

    def run(job: Job, device: Any) -> Outcome:
        with ExitStack() as contexts, jax.default_device(device), stoppable(stop):
            for name, value in settings.items():
                contexts.enter_context(getattr(jax, name)(value))
            return work(job)

    def next_outcome() -> Outcome:
        while True:
            watch()
            running = [future for future in waiting if not future.done()]
            for future in waiting:
                if future not in running:
                    future.result()  # A failure need not wait for its turn.
            if waiting[0] not in running:
                return waiting.popleft().result()
            wait(running, _SECONDS_BETWEEN_LOOKS, FIRST_COMPLETED)

    try:
        for job, device in zip(jobs, cycle(devices())):
            waiting.append(future := pool.submit(copy_context().run, run, job, device))
            _unfinished.add(future)
            future.add_done_callback(_unfinished.discard)
            if len(waiting) > 2 * threads:
                yield next_outcome()
        while waiting:
            yield next_outcome()
    finally:
        stop.request()
        pool.shutdown(wait=False, cancel_futures=True)
        # Nothing stops a thread that is compiling. It is left to end by itself.
        wait([future for future in waiting if future.running()], _SECONDS_TO_STOP)


def check_stop() -> None:
    """Raise if the work that this thread is doing should end."""
    with stoppable() as stop:
        stop.check()


@atexit.register
def _outlast_workers() -> None:
    """Ctrl-C can make Python end before a thread that is inside XLA, which aborts it."""
    if _unfinished:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        wait([future for future in list(_unfinished) if future.running()])


def _cores() -> int:
    # The affinity respects a scheduler's allocation, but only Linux has it.
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
