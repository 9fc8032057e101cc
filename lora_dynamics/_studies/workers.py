"""Spreading independent jobs over cores, devices and machines."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def in_parallel(
    work: Callable[[Job], Outcome], jobs: Iterable[Job]
) -> Iterator[Outcome]:
    """`map(work, jobs)` with a thread for each core or GPU, and few outcomes waiting.

    Compiled code releases the interpreter's lock, so threads are enough.
    """
    devices = jax.local_devices()
    threads = _cores() if on_cpu() else len(devices)

    def run(job: Job, device: Any) -> Outcome:
        with jax.default_device(device):
            return work(job)

    pool, waiting = ThreadPoolExecutor(threads), deque()
    try:
        for job, device in zip(jobs, cycle(devices)):
            waiting.append(pool.submit(run, job, device))
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def across_machines(
    work: Callable[[int], np.ndarray], count: int, shape: tuple[int, ...]
) -> Iterator[np.ndarray]:
    """`work(0)`, …, `work(count - 1)` in every process, each computed by only one."""
    processes = jax.process_count()
    own = in_parallel(work, range(jax.process_index(), count, processes))
    if processes == 1:
        yield from own
        return
    for first in range(0, count, processes):
        gathered = multihost_utils.process_allgather(next(own, np.zeros(shape)))
        yield from gathered[: count - first]


def wait_for_all_machines(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def _cores() -> int:
    # The affinity respects a scheduler's allocation, but only Linux has it.
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
