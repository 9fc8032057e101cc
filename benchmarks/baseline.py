"""The Euler baseline of `euler.c`, run from the same start as the library."""

import ctypes
import subprocess
import tempfile
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

import lora_dynamics as ld

STEP = 0.05


@cache
def compiled(source: str, *flags: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "baseline.so")
        path = Path(__file__).with_name(source)
        command = ["cc", *flags, "-shared", "-fPIC", path, "-o", library, "-lm"]
        subprocess.run(command, check=True)
        return ctypes.CDLL(str(library))


class EulerRun(NamedTuple):
    seconds: float
    error: np.ndarray


def euler(params: ld.LoRAParams, solution: ld.Solution) -> EulerRun:
    """Run LoRA from the start of `solution`, and give the errors at its times."""
    step = compiled("euler.c", "-O2").euler
    start = solution.state(0)
    G, D, h, v = (np.array(x) for x in (start.gram, start.D, start.h, start.v))
    states = [(G.copy(), D.copy(), h.copy(), 0.0)]
    tau = np.asarray(solution.tau)
    seconds = 0.0
    for now, length in zip(tau[:-1], np.diff(tau), strict=True):
        task = int(now >= params.source_duration)
        beta = task * float(params.beta)
        steps = round(length / STEP)
        rates = (params.eta_J * (1 - task), params.eta_h, params.eta_A, params.eta_D)
        arguments = (
            *(params.K, params.M, params.rank, task, ctypes.c_long(steps)),
            *map(ctypes.c_double, (length / steps, beta / params.rank**0.5, *rates)),
            *(array.ctypes for array in (G, D, h[task], v[task])),
        )
        began = time.perf_counter()
        step(*arguments)
        seconds += time.perf_counter() - began
        states.append((G.copy(), D.copy(), h.copy(), beta))
    return EulerRun(seconds, np.array([_errors(*state, v) for state in states]))


def _errors(
    G: np.ndarray, D: np.ndarray, h: np.ndarray, beta: float, v: np.ndarray
) -> list[float]:
    (K, rank), M = D.shape, v.shape[1]
    student = np.hstack([np.eye(K), beta / rank**0.5 * D, np.zeros((K, 2 * M))])
    errors = []
    for task in range(2):
        E = np.vstack([student, np.eye(M, len(G), K + rank + task * M)])
        C, c = E @ G @ E.T, np.append(h[task], -v[task])
        d = 1 + np.diag(C)
        errors.append(c @ np.arcsin(C / np.sqrt(np.outer(d, d))) @ c / np.pi)
    return errors
