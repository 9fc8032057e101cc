"""Steps of SGD per second against the loop of `sgd.c`, and memory against steps."""

import ctypes
import statistics
from collections.abc import Callable
from functools import partial

import numpy as np
from baseline import compiled
from measure import in_fresh_process, machine, report, seconds

import lora_dynamics as ld

RUNS = 32


def problem(N: int, steps: int) -> ld.LoRAParams:
    """The default problem, with half of the `steps` on each task."""
    half = steps / N / 2
    return ld.LoRAParams(N=N, source_duration=half, target_duration=half)


def simulate(N: int, steps: int, engine: str) -> np.ndarray:
    times = np.linspace(0, steps / N, 11)
    params = problem(N, steps)
    runs = ld.simulate(params, runs=RUNS, engine=engine, times=times, progress=False)
    return runs.mean()[-1]


def c_loop(N: int, steps: int) -> tuple[Callable[[], None], Callable[[], np.ndarray]]:
    """A job that makes one run in C, and one that then gives the run's errors."""
    sgd = compiled("sgd.c", "-O3", "-march=native", "-ffp-contract=fast").sgd
    params, rng = problem(N, 0), np.random.default_rng(0)
    K, M, rank = params.K, params.M, params.rank
    start = ld.simulate(params, engine="dense", times=[0])
    J, A, B = (np.array(start.weights[name][0]) for name in ("J", "A", "teachers"))
    D, h, v = (np.array(x[0, 0]) for x in (start.D, start.h, start.v))
    generator = rng.integers(2**64, size=4, dtype=np.uint64)

    def run() -> None:
        for task in range(2):
            sgd(
                *(ctypes.c_long(N), K, M, rank, ctypes.c_long(steps // 2)),
                *map(ctypes.c_double, (task * params.beta / rank**0.5, params.eta_J)),
                *(x.ctypes for x in (J, A, D, h[task], B[task], v[task], generator)),
            )

    def errors() -> np.ndarray:
        end = ld.OrderParameters.from_weights(J=J, A=A, D=D, h=h, teachers=B)
        adapted = ld.Experiment(end, [ld.Stage(0, beta=params.beta)])
        return ld.simulate(adapted, N=N, times=[0]).mean()[0]

    return run, errors


def same_problem() -> None:
    run, errors = c_loop(1000, 100_000)
    run()
    print(f"errors at τ = 100: C loop {errors()}, reduced", end=" ")
    print(simulate(1000, 100_000, "reduced"))


def rates(N: int, steps: dict[str, int]) -> dict[str, float]:
    """Steps per second, summed over the runs, of the C loop and of some engines."""
    jobs = {
        name: c_loop(N, count)[0] if name == "C" else partial(simulate, N, count, name)
        for name, count in steps.items()
    }
    for job in jobs.values():
        job()
    # In rounds, so that a slow spell of the machine falls on all alike.
    rounds = [{name: seconds(job) for name, job in jobs.items()} for _ in range(5)]
    speeds = {}
    for name, count in steps.items():
        time = statistics.median(each[name] for each in rounds)
        speeds[name] = count * (1 if name == "C" else RUNS) / time
        print(f"{f'{name}, N = {N:,}':<28}{speeds[name]:>12,.0f} steps/s", flush=True)
    return speeds


def memory() -> None:
    _, short = in_fresh_process(simulate, 1000, 2_000, "reduced")
    _, long = in_fresh_process(simulate, 1000, 200_000, "reduced")
    report(f"peak memory at 100 × the steps / {short:.2f} GiB", long / short, high=1.05)


if __name__ == "__main__":
    print(machine())
    # A child starts with its parent's peak memory, so this goes before any compiling.
    memory()
    same_problem()
    small = rates(1000, {"C": 100_000, "dense": 6_400, "reduced": 40_000})
    large = rates(100_000, {"C": 1_000, "reduced": 40_000})
    report("dense / C loop, N = 1000", small["dense"] / small["C"], low=1)
    report("reduced / C loop, N = 1000", small["reduced"] / small["C"], low=6)
    report("reduced / C loop, N = 100,000", large["reduced"] / large["C"], low=500)
    huge = seconds(partial(simulate, 1_000_000, 40_000, "reduced"), 3)
    report(
        "reduced at N = 1,000,000 / at 1000", 40_000 * RUNS / huge / small["reduced"]
    )
