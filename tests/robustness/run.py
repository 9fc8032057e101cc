"""Random valid and invalid input through the public functions and the command.

    python tests/robustness/run.py --count 3000 --seed 0

Each case must give a right answer, a flagged failure or a clear error. The exit status
is 1 if any does not, and `--only TRIAL --case N` repeats one with its traceback.
"""

import argparse
import runpy
import signal
import sys
import time
import traceback
import zlib
from collections import Counter
from pathlib import Path

if __name__ == "__main__":  # The tests' settings, before JAX is loaded.
    runpy.run_path(str(Path(__file__).parent.parent / "conftest.py"))

import invalid
import numpy as np
import valid
from judge import require_own
from models import Chance

FAULT = "FAULT"
PATIENCE = 180
"""The seconds after which a case counts as hung."""


def attempt(name, trial, case, seed):
    """The outcome of one case, which depends on nothing but the arguments."""
    rng = np.random.default_rng([seed, zlib.crc32(name.encode()), case])
    chance = Chance(rng, wildness=[0, 0.05, 0.1, 0.3][case % 4])
    try:
        return trial(chance)
    except (ValueError, TypeError) as error:
        # Extreme values may be too large to square, or no start for a descent.
        if not chance.wildness or not valid.OUT_OF_REACH.search(str(error)):
            raise
        require_own(error)
        return valid.REFUSED


def cases(trials, count):
    """`count` cases or a few more, shared among the trials by their weights."""
    total = sum(weight for _, weight in trials.values())
    for name, (trial, weight) in trials.items():
        for case in range(int(np.ceil(count * weight / total))):
            yield name, trial, case


def _hung(*_):
    raise TimeoutError(f"no answer in {PATIENCE} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=3000, help="cases of each kind")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a prefix, such as valid/solve")
    parser.add_argument("--case", type=int)
    options = parser.parse_args()
    signal.signal(signal.SIGALRM, _hung)

    tally, seconds = Counter(), Counter()
    for kind, trials in ("invalid", invalid.TRIALS), ("valid", valid.TRIALS):
        for name, trial, case in cases(trials, options.count):
            label = f"{kind}/{name}"
            if not label.startswith(options.only) or options.case not in (None, case):
                continue
            began = time.perf_counter()
            signal.alarm(PATIENCE)
            try:
                outcome = attempt(name, trial, case, options.seed)
            except Exception as error:
                outcome = FAULT
                print(f"{label}, case {case}: {error!r:.400}", flush=True)
                if options.case is not None:
                    traceback.print_exc()
            tally[kind, outcome] += 1
            seconds[label] += time.perf_counter() - began
    signal.alarm(0)

    for (kind, outcome), count in sorted(tally.items()):
        print(f"{count:>6}  {kind:<8} {outcome}")
    slowest = ", ".join(f"{name} {x:.0f}" for name, x in seconds.most_common(5))
    print(f"{seconds.total():.0f} s; the longest: {slowest}")
    return any(outcome == FAULT for _, outcome in tally)


if __name__ == "__main__":
    sys.exit(main())
