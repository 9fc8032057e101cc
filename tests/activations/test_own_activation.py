"""A user's activation is checked against its function, and known by what it computes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lora_dynamics as ld
from lora_dynamics._activations import audit
from lora_dynamics._activations.named import ACTIVATIONS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SLOPE = 1.0


class Scaled(ld.Activation):
    wrong: str = ""
    by: float = 1.02

    def _factor(self, name, power):
        return SLOPE**power * (self.by if name == self.wrong else 1)

    def __call__(self, u):
        return SLOPE * u

    def I2(self, C):
        return self._factor("I2", 2) * C[0, 1]

    def J2(self, C):
        return self._factor("J2", 2) * jnp.ones(())

    def I3(self, C):
        return self._factor("I3", 2) * C[1, 2]

    def I4(self, C):
        return self._factor("I4", 4) * C[2, 3]


class Hasty(Scaled):
    def diffusion(self, C, c, noise, K):
        return jnp.full((K, K), c @ C @ c)  # It forgets the noise.


@pytest.mark.parametrize(
    ("activation", "name"),
    [
        *((Scaled(name), name) for name in ("I2", "J2", "I3", "I4")),
        (Scaled("I3", np.nan), "I3"),
        (Hasty(), "diffusion"),
    ],
)
def test_a_wrong_average_is_named(activation, name):
    with pytest.warns(
        UserWarning, match=f"{name} of the activation .* not the average"
    ):
        ld.LoRAParams(activation=activation)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_right_averages_pass_and_are_checked_once(name):
    ld.LoRAParams(activation=ACTIVATIONS[name])
    checked = audit._complaint.cache_info().misses
    ld.LoRAParams(activation=ACTIVATIONS[name])
    assert audit._complaint.cache_info().misses == checked


def test_the_check_runs_under_jit():
    def build(beta):
        return ld.LoRAParams(beta=beta, activation=Scaled("I4", 0.5)).beta

    with pytest.warns(UserWarning, match="I4"):
        jax.jit(build)(1.0)


@pytest.mark.slow  # It empties JAX's caches.
def test_a_change_in_what_it_reads_is_seen(monkeypatch):
    start = ld.OrderParameters.from_blocks(Q=[[0]], R=[[0]], h=[[1]])
    experiment = ld.Experiment(start, [ld.Stage(2, eta_J=0.5)], Scaled())
    for slope in 1.0, 0.5:
        monkeypatch.setitem(globals(), "SLOPE", slope)
        overlap = ld.solve(experiment).R[-1, 0, 0]
        assert overlap == pytest.approx(1 - np.exp(-(slope**2)), 1e-6)
