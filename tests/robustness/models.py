"""Random valid models. Those of one family share their compiled code."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import lora_dynamics as ld

TINY, HUGE = [1e-300, 1e-12], [1e3, 1e12, 1e200]


class Chance:
    """Random values, of which the share `wildness` lie at the edge of what is allowed."""

    def __init__(self, rng, wildness=0.0, longest=12.0):
        self.rng, self.wildness, self.longest = rng, wildness, longest

    def pick(self, options):
        options = list(options)
        return options[self.rng.integers(len(options))]

    def value(self, low, high, extremes):
        wild = self.rng.random() < self.wildness
        return self.pick(extremes) if wild else self.rng.uniform(low, high)

    def rate(self, high=0.6):
        return self.value(0.02, high, [0, 0, 5, 30, *TINY, *HUGE])

    def duration(self):
        return self.value(0.1 * self.longest, self.longest, [0, 0, 300, *TINY, *HUGE])

    def std(self):
        return self.value(0.05, 0.7, [0, 1e-3, 1e-6, 30, *TINY, *HUGE])

    def beta(self):
        return self.value(0.2, 1.5, [0, -2, 30, *TINY, *HUGE])

    def similarity(self):
        return self.value(-0.9, 0.9, [1, -1, 0, 1 - 1e-16, 1e-12 - 1, *TINY])

    def probability(self):
        return self.value(0, 1, [0, 1, *TINY])

    def matrix(self, *shape):
        scale = self.value(0.2, 0.7, [0, 10, *TINY, *HUGE])
        return scale * self.rng.normal(size=shape)

    def contraction(self, M):
        """Singular values of at most 1."""
        left, right = (np.linalg.qr(self.rng.normal(size=(M, M)))[0] for _ in range(2))
        return np.clip(left * [self.similarity() for _ in range(M)] @ right, -1, 1)

    def correlations(self, count):
        span = 1 if self.rng.random() < self.wildness else self.pick([2, count])
        rows = self.rng.normal(size=(count, span))
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        return np.clip(rows @ rows.T, -1, 1)

    def curve(self, value):
        return ld.Curve([value() for _ in range(3)])

    def draw(self, rows):
        return {
            "N": round(self.value(50, 5000, [rows + 1, 1e9, 1e18])),
            "seed": round(self.value(0, 1000, [0, 2**31, 2**32 - 1])),
            "init_std": self.std(),
        }

    def rates(self, *names):
        return {f"eta_{name}": self.rate() for name in names}

    def times(self, experiment):
        """Five, among which are switches, ends and repeats."""
        ends = np.cumsum([stage.duration for stage in experiment.stages])
        inner = [self.value(0, ends[-1], [0, *ends]) for _ in range(3)]
        return np.sort([0.0, *inner, ends[-1]])


def lora_keywords(c, **static):
    rows = static["K"] + static["rank"] + 2 * static["M"]
    return static | {
        "similarity": c.similarity(),
        "beta": c.beta(),
        **c.rates(*"JhAD"),
        "noise": c.rate(0.3),
        "weight_decay": c.rate(0.05),
        "source_duration": c.duration(),
        "target_duration": c.duration(),
        **c.draw(rows),
    }


def lora(c, K, M, rank, **static):
    return ld.LoRAParams(**lora_keywords(c, K=K, M=M, rank=rank, **static))


def with_matrices(c):
    matrices = {"similarity": c.contraction(2), "v": c.matrix(2, 2)}
    return lora(c, 3, 2, 2).replace(**matrices, D=c.matrix(3, 2), head_std=c.std())


def with_options(c, K=2, **static):
    return lora(c, K, 1, 2, **static).replace(
        replay=c.probability(),
        consolidation=[c.rate() for _ in range(K)],
        batch_size=round(c.value(2, 8, [1, 1e12])),
        eta_beta=c.rate(),
        adapter_decay=c.rate(0.1),
    )


def with_curves(c):
    return lora(c, 2, 1, 1, adapter_init="cyclic").replace(
        beta=c.curve(c.beta), eta_h=c.curve(c.rate), replay=c.curve(c.probability)
    )


def fading(tau):
    return 0.5 * jnp.exp(-tau / 5)


def with_a_function(c):
    return lora(c, 2, 1, 1, method="full").replace(eta_J=fading)


def committee(c, K, M, **static):
    keywords = c.rates("J") | c.draw(K + M) | {"noise": c.rate(0.3)}
    return ld.committee(K, M, duration=c.duration(), **keywords | static)


def perceptron(c):
    keywords = c.rates("J", "h") | c.draw(2) | {"weight_decay": c.rate(0.1)}
    return ld.perceptron(duration=c.duration(), h=c.beta(), **keywords)


def sequence(c, adapter, **static):
    v = [c.matrix(width) for width in (2, 1, 2)]
    teachers = ld.Teachers.many([2, 1, 2], c.correlations(3), v=v)
    return ld.sequence(
        lora(c, 2, 3, 1, **static), teachers, [1, 0, 2, 0], adapter=adapter
    )


def weights(c, K, M, rank):
    N = round(c.value(20, 40, [1, 2]))  # Fewer dimensions than rows: a singular start.
    J = c.matrix(K, N)
    if c.rng.random() < c.wildness:
        J[1] = J[0]
    return {
        "J": J,
        "A": c.matrix(rank, N),
        "teachers": c.matrix(2, M, N),
        "h": c.matrix(2, K),
        "D": c.matrix(K, rank),
    }


def from_blocks(c):
    state = ld.OrderParameters.from_weights(**weights(c, 2, 2, 1))
    names = [*"QRTUSVhD", "Phi", "Xi", "Gamma", "Lambda"]
    start = ld.OrderParameters.from_blocks(**{x: getattr(state, x) for x in names})
    return lora(c, 2, 2, 1).experiment(start)


def with_entries(c):
    renewal = ld.NewAdapter(c.matrix(3, 2), c.std(), c.matrix(2, 3))
    entries = [
        [ld.Perturb(c.std()), ld.FreezeUnits(1, inverse=True)],
        [ld.MergeAdapter(), renewal, ld.Perturb(c.std(), renormalise=False)],
        [ld.FreezeUnits(0), ld.MaskAdapter(1, task=1)],
    ]
    stages = [
        ld.Stage(c.duration(), i % 2, **c.rates(*"JhAD"), beta=c.beta(), on_entry=each)
        for i, each in enumerate(entries)
    ]
    return ld.Experiment(ld.OrderParameters.from_weights(**weights(c, 3, 1, 2)), stages)


class Family(NamedTuple):
    build: Callable
    max_steps: int = 1000
    default_times: bool = False


# The sizes of the tests of sweeps and of the command, whose compiled code it shares.
SMALL = {"K": 2, "M": 1, "rank": 1, "activation": "linear"}
FAMILIES = {
    "small": Family(partial(lora, **SMALL), 2**16),
    "lora": Family(partial(lora, K=4, M=2, rank=1), default_times=True),
    "rank above K": Family(partial(lora, K=1, M=2, rank=3, adapter_init="random_D")),
    "M above K": Family(partial(lora, K=2, M=4, rank=1, method="full")),
    "sdgm": Family(partial(lora, K=4, M=1, rank=2, method="sdgm", frozen_units=1)),
    "inverse sdgm": Family(partial(lora, K=2, M=1, rank=3, method="inverse_sdgm")),
    "masked": Family(partial(lora, K=3, M=2, rank=1, method="masked")),
    "relu": Family(partial(lora, K=2, M=1, rank=1, activation="relu"), 300),
    "matrices": Family(with_matrices),
    "options": Family(with_options),
    "linear options": Family(partial(with_options, method="full", activation="linear")),
    "curves": Family(with_curves),
    "function": Family(with_a_function),
    "committee": Family(partial(committee, K=3, M=2, graded=True), default_times=True),
    "perceptron": Family(perceptron),
    "merged sequence": Family(partial(sequence, adapter="merge")),
    "masked sequence": Family(partial(sequence, adapter="replace", method="sdgm")),
    "blocks": Family(from_blocks),
    "entries": Family(with_entries),
}
