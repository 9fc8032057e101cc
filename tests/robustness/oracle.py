"""The formulas of docs/model.md and docs/protocols.md, literally, in NumPy and SciPy.

It reads an experiment's public fields, and shares no arithmetic with the library.
"""

from typing import NamedTuple

import numpy as np
from scipy.integrate import solve_ivp

import lora_dynamics as ld


class State(NamedTuple):
    gram: np.ndarray
    D: np.ndarray
    h: np.ndarray
    beta: np.ndarray
    v: np.ndarray
    plastic: np.ndarray

    @classmethod
    def of(cls, result, index=()):
        return cls(*(np.array(getattr(result, name))[index] for name in cls._fields))


class GaveUp(Exception):
    """The equations are too stiff for the budget, grow too large, or are ReLU's."""


def I2(C, activation):
    norms = np.diag(C)
    if activation == "linear":
        return C
    if activation == "erf":
        root = np.sqrt(1 + norms)
        return 2 / np.pi * np.arcsin(np.clip(C / np.outer(root, root), -1, 1))
    size = np.outer(*[np.sqrt(np.abs(norms))] * 2)
    angle = np.arccos(np.clip(C / np.where(size > 0, size, 1), -1, 1))
    return size * (np.sin(angle) + (np.pi - angle) * np.cos(angle)) / (2 * np.pi)


def I3(C, Cz, K, activation):
    """[i, z, b], where `Cz` is the covariance of the units with the fields z."""
    C12, C23, C13 = Cz[:K, :, None], Cz.T[None], C[:K, None, :]
    if activation == "linear":
        return C23 + 0 * C12
    d = 1 + np.diag(C)
    d1 = d[:K, None, None]
    return 2 / np.pi * (C23 * d1 - C12 * C13) / (d1 * np.sqrt(d1 * d - C13**2))


def J2_and_I4(C, K, activation):
    """[i, j] and [i, j, a, b]."""
    if activation == "linear":
        return np.ones((K, K)), np.broadcast_to(C, (K, K, *C.shape))
    i, j, a, b = np.ix_(*map(range, (K, K, len(C), len(C))))
    d = 1 + np.diag(C)
    Λ4 = d[i] * d[j] - C[i, j] ** 2
    Λ = (
        Λ4 * C[a, b]
        - C[i, a] * C[i, b] * d[j]
        - C[j, a] * C[j, b] * d[i]
        + C[i, j] * (C[i, a] * C[j, b] + C[i, b] * C[j, a])
    )
    ratio = Λ / np.sqrt((Λ[i, j, a, a] + Λ4) * (Λ[i, j, b, b] + Λ4))
    I4 = 4 / (np.pi**2 * np.sqrt(Λ4)) * np.arcsin(ratio)
    return 2 / np.pi / np.sqrt(Λ4[..., 0, 0]), I4


def gamma(s):
    return s.beta / np.sqrt(max(s.D.shape[1], 1))


def student(s):
    K, r = s.D.shape
    return np.hstack([np.eye(K), gamma(s) * s.D, np.zeros((K, len(s.gram) - K - r))])


def fields(s, task):
    (K, r), M = s.D.shape, s.v.shape[1]
    E = np.vstack([student(s), np.eye(M, len(s.gram), K + r + task * M)])
    return E @ s.gram @ E.T, E @ s.gram, np.append(s.h[task], -s.v[task])


def errors(s, activation):
    """ε on each task, and the size of the terms of which it is the difference."""
    each = [fields(s, task) for task in range(len(s.v))]
    terms = np.array([np.outer(c, c) * I2(C, activation) / 2 for C, _, c in each])
    return terms.sum((1, 2)), np.abs(terms).sum((1, 2))


def setting(stage, name, fraction, off=0.0):
    value = getattr(stage, name)
    if isinstance(value, ld.Curve):
        points = np.asarray(value.values)
        while len(points) > 1:  # De Casteljau's construction
            points = (1 - fraction) * points[:-1] + fraction * points[1:]
        return points[0]
    if hasattr(value, "formula"):  # The user's own function, and not its trace.
        return float(value.formula.function(fraction * float(stage.duration)))
    return off if value is None else np.asarray(value)


def rates(s, stage, fraction, activation):
    """d/dτ of G, D, h and the learnt part of β. The last K rows are the anchors."""

    def now(name, off=0.0):
        return setting(stage, name, fraction, off)

    (K, r), n, γ, p = s.D.shape, len(s.gram), gamma(s), now("replay")
    F, S, slope = np.zeros((K, n)), np.zeros((K, K)), np.zeros_like(s.h)
    for task, share in (stage.task, 1 - p), (stage.replay_task, p):
        if share:
            C, Cz, c = fields(s, task)
            J2, I4 = J2_and_I4(C, K, activation)
            F += share * c[:K, None] * (I3(C, Cz, K, activation) @ c)
            S += share * np.outer(c[:K], c[:K]) * (I4 @ c @ c + now("noise") ** 2 * J2)
            slope[task] += share * (I2(C, activation) @ c)[:K]
    S /= now("batch_size", 1.0)
    gaps = student(s) - np.eye(K, n, n - K)
    F += np.reshape(now("consolidation"), (-1, 1)) * (gaps @ s.gram)

    L, decay, A = np.zeros((n, K)), np.zeros(n), slice(K, K + r)
    L[:K], L[A] = now("eta_J") * np.diag(s.plastic), now("eta_A") * γ * s.D.T
    decay[:K], decay[A] = now("weight_decay") * s.plastic, now("decay_A")
    return (
        -L @ F - (L @ F).T + L @ S @ L.T - (decay[:, None] + decay[None]) * s.gram,
        -now("eta_D") * γ * F[:, A] - now("decay_D") * s.D,
        -now("eta_h") * slope,
        -now("eta_beta") * np.sum(s.D * F[:, A]) / np.sqrt(max(r, 1)),
    )


def entered(s, entry):
    (K, r), n = s.D.shape, len(s.gram)
    P, fresh, A = np.eye(n), np.zeros(n), slice(K, K + r)
    if isinstance(entry, ld.Perturb):
        norms, scale = np.sqrt(np.abs(np.diag(s.gram)[:K])), np.ones(K)
        if entry.renormalise:
            scale = np.where(norms > 0, norms / np.hypot(norms, entry.std), 0)
        P[:K, :K], fresh[:K] = np.diag(scale), scale * entry.std
    elif isinstance(entry, ld.MergeAdapter):
        P[:K], P[A] = student(s), 0
    elif isinstance(entry, ld.NewAdapter):
        P[A], fresh[A], s = 0, entry.std, s._replace(D=np.array(entry.D))
        P[A, :K] = 0 if entry.overlap is None else entry.overlap
    else:
        sizes = np.abs(s.h[entry.task]) * (1 if entry.inverse else -1)
        free = np.sort(np.argsort(sizes, kind="stable")[entry.frozen_units :])
        if isinstance(entry, ld.FreezeUnits):
            return s._replace(plastic=1.0 * np.isin(np.arange(K), free))
        P[A], s = 0, s._replace(D=np.zeros((K, r)))
        s.D[free, np.arange(len(free)) % r] = 1
    return s._replace(gram=P @ s.gram @ P.T + np.diag(fresh**2))


def flow(s, stage, activation, budget, rtol):
    """The state as a function of the fraction of the stage."""
    n, calls = len(s.gram), iter(range(budget))
    P = np.vstack([np.eye(n), student(s)])
    parts = [P @ s.gram @ P.T, s.D, s.h, np.asarray(s.beta)]
    cuts = np.cumsum([part.size for part in parts])[:-1]

    def unpack(fraction, y):
        G, D, h, β = map(np.reshape, np.split(y, cuts), map(np.shape, parts))
        β = β + (setting(stage, "beta", fraction) - setting(stage, "beta", 0.0))
        # An antisymmetric part, which only rounding can make, would grow.
        return State((G + G.T) / 2, D, h, β, s.v, s.plastic)

    def slope(fraction, y):
        if next(calls, None) is None or not np.abs(y).max() < 1e6:
            raise GaveUp
        each = rates(unpack(fraction, y), stage, fraction, activation)
        return float(stage.duration) * np.concatenate([np.ravel(x) for x in each])

    y0 = np.concatenate([part.ravel() for part in parts])
    if not np.abs(y0).max() < 1e6:
        raise GaveUp
    options = {"rtol": rtol, "atol": 1e-16, "first_step": 1e-2, "max_step": 1 / 4}
    with np.errstate(all="ignore"):  # A trial step may leave the Gram matrices.
        path = solve_ivp(slope, (0, 1), y0, "DOP853", dense_output=True, **options)
    if not path.success:
        raise GaveUp

    def at(fraction):
        state = unpack(fraction, path.sol(fraction))
        return state._replace(gram=state.gram[:n, :n])

    return at


def integrate(experiment, s, budget=2700, rtol=1e-12):
    """A `flow` for each stage, from the state `s`, each in `budget` evaluations."""
    if experiment.activation == "relu":  # Its I4 has no closed form.
        raise GaveUp
    flows = []
    for stage in experiment.stages:
        with np.errstate(over="ignore", invalid="ignore"):  # `flow` then gives up.
            for entry in stage.on_entry:
                s = entered(s, entry)
            s = s._replace(beta=setting(stage, "beta", 0.0, s.beta))
            flows.append(flow(s, stage, experiment.activation, budget, rtol))
        s = flows[-1](1.0)
    return flows
