"""For tests of what goes on around a sweep's points, which need nothing compiled."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from lora_dynamics._studies.plan import Plan


def stand_in(before=lambda values: None):
    """For `Plan.computation`: all that is kept of a point is its value on the last axis."""

    def computation(plan: Plan, lanes):
        def compute(variant, values, count):
            before(values)
            shapes = plan.columns.shapes
            found = {name: np.zeros((count, *shape)) for name, shape in shapes.items()}
            for name in plan.keep:
                found[name].T[...] = values[plan.order[-1]]
            return found

        return compute

    return computation


def start_script(folder, script):
    """A process in which `ld`, `Plan` and `stand_in` are at hand."""
    preamble = (
        f"import sys; sys.path.append({str(Path(__file__).parents[1])!r})\n"
        "import lora_dynamics as ld, jax, numpy as np\n"
        "from studies.helpers import Plan, stand_in\n"
    )
    return subprocess.Popen(
        [sys.executable, "-c", preamble + script],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(*processes, patience=300):
    """The exit status and the text on stderr of each. None outlives this call."""
    try:
        errors = [process.communicate(timeout=patience)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [(x.returncode, text) for x, text in zip(processes, errors, strict=True)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
