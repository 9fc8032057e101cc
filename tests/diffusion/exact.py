"""The mean and the spread of 256 runs of exact SGD. Run this to make them again."""

import json
from pathlib import Path

import numpy as np

import lora_dynamics as ld

FILE = Path(__file__).with_suffix(".json")
SIZES, STARTS = (250, 1000, 4000), ("default", "zero_D")
TIMES = {"default": [50, 100, 200, 225, 400], "zero_D": [10, 20, 30, 80, 100]}


def model(start, N):
    if start == "default":
        return ld.LoRAParams(N=N)
    # As in PEFT: a trained student, D = 0, and a row of A with Φ = 1/3.
    trained = ld.solve(ld.LoRAParams(), times=[200]).state()
    entry = ld.NewAdapter(np.zeros((10, 1)), std=3**-0.5)
    rates = {"eta_h": 0.9, "eta_A": 0.9, "eta_D": 0.9}
    return ld.Experiment(trained, [ld.Stage(100, 1, **rates, beta=1, on_entry=entry)])


def errors(start, N, seed):
    options = {"N": N, "runs": 64, "seed": seed, "times": TIMES[start]}
    return ld.simulate(model(start, N), **options).error


def record():
    def summary(start, N):
        runs = np.concatenate([errors(start, N, seed) for seed in range(4)])
        return [runs.mean(0).tolist(), runs.std(0, ddof=1).tolist()]

    table = {f"{start}, {N}": summary(start, N) for start in STARTS for N in SIZES}
    lines = ",\n".join(f'"{name}": {json.dumps(row)}' for name, row in table.items())
    FILE.write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    record()
