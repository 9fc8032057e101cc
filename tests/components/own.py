"""Components as a user writes them, and the same model on real weights."""

import jax
import jax.numpy as jnp
import numpy as np

import lora_dynamics as ld

K, RANK, M, N = 3, 2, 1, 14


class Small(ld.Penalty):
    strength: float

    def __call__(self, state):
        return self.strength * (jnp.trace(state.Phi) + jnp.sum(state.D**2)) / 2


class Tether(ld.Penalty):
    """Reads anchors, a teacher, the heads, β and the adapter's own numbers."""

    strength: float
    task: int = 1

    def anchors(self, state):
        return state.J[:2] + state.teacher(self.task)

    def __call__(self, state):
        gaps = state.student[:2] - state.anchors
        rest = (state.U**2).sum() + (state.h**4).sum() + state.beta**2
        rest += (state.adapter.length**2).sum()
        return self.strength * (jnp.trace(state.overlaps(gaps, gaps)) + rest)


class Normalised(ld.Adapter):
    """Its coefficients read the overlaps, and one row of A is frozen."""

    length: jax.Array
    trained = ("length",)

    def __call__(self, state, J, A):
        scale = self.length / jnp.sqrt(1 + jnp.diag(state.Q_adapted))
        return scale[:, None] * (J + state.gamma * state.D @ A)

    def plastic(self, rank):
        return jnp.arange(rank) > 0


class Hint(ld.Entry):
    """It has a constructor of its own, whose argument is not its field."""

    share: float

    def __init__(self, percent):
        self.share = percent / 100

    def change(self, state):
        J = (1 - self.share) * state.J + self.share * state.teacher(1)
        return ld.Change(J=J, h=state.h / 2)


def weights(seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"J": (K, N), "A": (RANK, N), "D": (K, RANK), "h": (2, K)}
    drawn = {name: rng.normal(size=shape) / 2 for name, shape in shapes.items()}
    return drawn | {"beta": np.array(0.8), "length": rng.uniform(1, 2, K)}


RATES = {"eta_J": 0.3, "eta_h": 0.4, "eta_A": 0.5, "eta_D": 0.6, "eta_beta": 0.2}
DECAYS = {"weight_decay": 0.02, "decay_A": 0.03, "decay_D": 0.04}


def stage(duration, **changes):
    own = {"on_entry": Hint(20), "penalties": [Tether(0.1), Small(0.2), Small(0.05)]}
    own |= {"beta": 0.8, "consolidation": [0.1, 0.2, 0.3]}
    return ld.Stage(duration, 1, **(own | RATES | DECAYS | changes))


def experiment(*stages, similarity=0.6):
    start = ld.Draw(
        K, ld.Teachers.pair(M, similarity), RANK, N=N, init_std=0.5, D=weights()["D"]
    )
    return ld.Experiment(start, stages, adapter=Normalised(weights()["length"]))


def student(w):
    rows = w["J"] + w["beta"] / RANK**0.5 * w["D"] @ w["A"]
    return (w["length"] / jnp.sqrt(1 + (rows**2).mean(1)))[:, None] * rows


def hinted(w, B):
    return w | {"J": 0.8 * w["J"] + 0.2 * B, "h": w["h"] / 2}


def penalty(w, first, B):
    """All those of `stage`, which began at the weights `first`."""
    tether = ((student(w)[:2] - first["J"][:2] - B) ** 2).sum() / N
    tether += ((w["J"] @ B.T / N) ** 2).sum() + (w["h"] ** 4).sum() + w["beta"] ** 2
    tether += (w["length"] ** 2).sum()
    small = ((w["A"] ** 2).sum() / N + (w["D"] ** 2).sum()) / 2
    moved = ((student(w) - student(first)) ** 2).mean(1) / 2
    return 0.1 * tether + 0.25 * small + jnp.array([0.1, 0.2, 0.3]) @ moved


def velocity(w, slopes):
    """N times one step of SGD."""
    free = np.array([0.0, 1.0])
    return {
        "J": -0.3 * N * slopes["J"] - 0.02 * w["J"],
        "A": -free[:, None] * (0.5 * N * slopes["A"] + 0.03 * w["A"]),
        "D": -free[None] * (0.6 * slopes["D"] + 0.04 * w["D"]),
        "h": -0.4 * slopes["h"],
        "beta": -0.2 * slopes["beta"],
        "length": -0.6 * slopes["length"],
    }
