"""Distributions against those of exact SGD."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from components import own

import lora_dynamics as ld

from . import exact

pytestmark = [pytest.mark.slow, pytest.mark.optimised]
RUNS = 256


def misses(runs, mean, spread):
    """As multiples of four standard errors of 64 runs, and of 20% in the spread."""
    mean, spread = np.asarray(mean), np.asarray(spread)
    shift = np.abs(runs.mean() - mean) / (4 * spread / 64**0.5)
    return shift.max(), np.abs(runs.spread() / spread - 1).max() / 0.2


def recorded(start, N, noise=1):
    options = {"runs": RUNS, "times": exact.TIMES[start], "engine": "diffusion"}
    runs = ld.simulate(exact.model(start, N), N=N / noise**2, **options)
    return misses(runs, *json.loads(exact.FILE.read_text())[f"{start}, {N}"])


@pytest.mark.parametrize("start", exact.STARTS)
def test_means_and_spreads_are_those_of_sgd(start):
    for N in exact.SIZES:
        assert max(recorded(start, N)) < 1, N


def test_with_half_the_noise_they_are_not():
    assert recorded("zero_D", 1000, noise=0.5)[1] > 1


def test_every_option_and_component_together():
    def burst(tau):
        return jnp.where((tau > 1) & (tau < 1.1), 3, 0.2)

    renewal = [ld.Perturb(0.3), ld.NewAdapter(np.ones((3, 2)) / 2, std=0.6)]
    options = {"noise": 0.4, "replay": ld.Curve([0.1, 0.6]), "batch_size": 2}
    last = own.stage(2, eta_J=burst, on_entry=renewal, **options)
    experiment = own.experiment(own.stage(1), last)
    runs, sgd = (
        ld.simulate(experiment, N=200, runs=RUNS, times=[0.5, 1, 2.05, 3], engine=name)
        for name in ("diffusion", "reduced")
    )
    assert max(misses(runs, sgd.mean(), sgd.spread())) < 1
    np.testing.assert_allclose(runs.spread("beta"), sgd.spread("beta"), rtol=0.2)
    assert np.linalg.eigvalsh(runs.gram).min() > -1e-9


def test_relu():
    rates = {"eta_J": 0.5, "eta_h": 0.5, "eta_A": 0.5, "eta_D": 0.5}
    params = ld.LoRAParams(K=1, M=1, activation="relu", init_std=0.5, N=200, **rates)
    params = params.replace(source_duration=3, target_duration=3)
    runs, sgd = (
        ld.simulate(params, runs=RUNS, times=[1, 3, 4, 6], engine=name, dtau=dtau)
        for name, dtau in [("diffusion", 0.2), ("reduced", None)]
    )
    assert max(misses(runs, sgd.mean(), sgd.spread())) < 1
