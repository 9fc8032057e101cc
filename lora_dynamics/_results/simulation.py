"""The result of a simulation."""

import dataclasses

import jax
import numpy as np
from jaxtyping import Array, Float

from .. import _checks as checks
from .._experiment.trees import pick
from .._state.order_parameters import OrderParameters
from .result import Result, table
from .solution import Solution

_SERIES = (
    *("error", "forgetting", "transfer", "log_forgetting", "log_transfer"),
    *("Q", "R", "U", "T", "S", "V", "Phi", "Xi", "Gamma", "Lambda", "gram"),
    *("Q_adapted", "R_adapted", "U_adapted", "D", "h", "beta"),
    *("stage_error", "forgetting_matrix", "stage_end", "tau", "v", "plastic", "gamma"),
)


class Simulation(Result):
    """Runs of SGD: the attributes of `Solution`, each with a leading axis of runs.

    A run that diverged has that `status`, and is NaN in all but its times. `mean` and
    `spread` leave it out.

    Attributes:
        weights: From the dense engine, the final `"J"` [runs, K, N], `"A"`
            [runs, rank, N] and `"teachers"` [runs, task, M, N]; otherwise None.
    """

    weights: dict[str, Array] | None

    @property
    def runs(self) -> int:
        return len(self.status)

    def mean(self, name: str = "error") -> Float[np.ndarray, "time ..."]:
        """The mean over the runs of the attribute `name`."""
        return self._survivors(name, "mean", 1).mean(axis=0)

    def spread(self, name: str = "error") -> Float[np.ndarray, "time ..."]:
        """Its standard deviation; divide by √runs for the standard error of the mean."""
        return self._survivors(name, "spread", 2).std(axis=0, ddof=1)

    def distance(
        self, solution: Solution, name: str = "error"
    ) -> Float[np.ndarray, " runs"]:
        """Each run's root-mean-square gap from `solution`, over times and entries."""
        checks.require_type("solution", solution, Solution)
        own = np.asarray(getattr(self, checks.choice("name", name, _SERIES)))
        theory, tau = np.asarray(getattr(solution, name)), np.asarray(solution.tau)
        if tau.shape != self.tau.shape[1:] or not np.allclose(tau, self.tau[0]):
            raise ValueError(
                "solution must be saved at the times of the simulation; pass "
                "times=solution.tau to simulate."
            )
        if theory.shape != own.shape[1:]:
            raise ValueError(
                f"solution must have {name} of shape {own.shape[1:]}, as each run does, "
                f"got shape {theory.shape}."
            )
        gaps = (own - theory).reshape(self.runs, -1)
        return np.linalg.norm(gaps, axis=1) / np.sqrt(max(gaps.shape[1], 1))

    def state(self, index: int = -1, *, run: int = 0) -> OrderParameters:
        """The order parameters of one run at `tau[run, index]`, to start another from."""
        count = self.tau.shape[-1]
        index = checks.integer("index", index, -count, count - 1)
        run = checks.integer("run", run, -self.runs, self.runs - 1)
        if not self.M:
            raise ValueError("Runs on data have no teachers, and so no state to solve.")
        if not self.ok[run]:
            raise ValueError(f"Run {run} has no state. {self.message}")
        return pick(self._states(), (run, index))

    def _survivors(self, name: str, purpose: str, fewest: int) -> np.ndarray:
        values = np.asarray(getattr(self, checks.choice("name", name, _SERIES)))
        values = values[np.asarray(self.ok)]
        if len(values) < fewest:
            raise ValueError(
                f"A {purpose} needs at least {fewest} of the runs to succeed, got "
                f"{len(values)} of {self.runs}."
            )
        return values

    def __repr__(self) -> str:
        sizes = f"K={self.K}, M={self.M}, rank={self.rank}, {self.tau.shape[-1]} times"
        if checks.is_traced(self) or self.status.ndim != 1:
            return f"Simulation({sizes})"
        ok = np.asarray(self.ok)
        failed = f", {(~ok).sum()} failed" if not ok.all() else ""
        title = f"Simulation({sizes}, {self.runs} runs{failed})"
        if not ok.any():
            return f"{title}\n{self.message}"
        bare = dataclasses.replace(self, weights=None)
        mean = jax.tree.map(lambda x: np.asarray(x)[ok].mean(axis=0), bare)
        return f"{title}, their mean:\n{table(mean)}"
