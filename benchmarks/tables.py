"""The memory and time that `load_data` takes, for tables of several shapes."""

import gzip
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from measure import in_fresh_process, machine, report

import lora_dynamics as ld

CELLS = 6_000_000


def write_tables(folder: Path) -> list[tuple[str, Path]]:
    rng = np.random.default_rng(0)
    floats, pixels = rng.normal(size=CELLS), rng.integers(256, size=CELLS)

    def tables() -> Iterator[tuple[str, np.ndarray, str]]:
        yield "floats, 20 columns", floats.reshape(-1, 20), "%.17g"
        yield "floats, 1 column", floats, "%.17g"
        yield "floats, 2 rows", floats.reshape(2, -1), "%.17g"
        yield "pixels, 750 columns", pixels.reshape(-1, 750), "%d"

    files = []
    for number, (name, table, form) in enumerate(tables()):
        np.savetxt(path := folder / f"{number}.csv", table, form, ",")
        files.append((name, path))
    with files[0][1].open("rb") as plain, gzip.open(folder / "gz", "wb", 1) as packed:
        shutil.copyfileobj(plain, packed)
    return [*files, ("floats, 20 columns, gzipped", folder / "gz")]


def load(path: Path) -> tuple[float, float]:
    """The array's GiB, and the seconds."""
    read = ld.load_data
    read(path.with_name("tiny.csv"))  # Importing is no part of the time.
    began = time.perf_counter()
    return read(path).nbytes / 2**30, time.perf_counter() - began


def load_with_pandas(path: Path) -> float:
    import pandas as pd

    began = time.perf_counter()
    pd.read_csv(path, header=None).to_numpy(float)
    return time.perf_counter() - began


if __name__ == "__main__":
    print(machine())
    with TemporaryDirectory() as name:
        # A process inherits its parent's peak, so the parent holds no table.
        files, _ = in_fresh_process(write_tables, Path(name))
        (tiny := Path(name) / "tiny.csv").write_text("1.5,2\n")
        _, constant = in_fresh_process(load, tiny)
        print(f"A process that reads two numbers peaks at {constant:.2f} GiB.")
        for number, (label, path) in enumerate(files):
            (size, elapsed), peak = in_fresh_process(load, path)
            report(f"{label}: added peak / array", (peak - constant) / size, high=4)
            if number in (0, 3):
                baseline, _ = in_fresh_process(load_with_pandas, path)
                report(f"{label}: time / read_csv's", elapsed / baseline)
