"""Private names are reached through one module, and the library works without them."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import lora_dynamics as ld
from lora_dynamics._backend import private

PACKAGE = Path(ld.__file__).parent
UNSTABLE = re.compile(
    r"\b(jax|jaxlib|diffrax|equinox|eqx)\.(_[a-z]|experimental|extend|interpreters|internal"
    r"|lib\b|core\.(?!Tracer)|custom_derivatives)"
    r"|from (jax|equinox) import .*(core|experimental|extend|interpreters|internal)"
    r"|xla_cpu_|inlineable"
)


def test_private_names_stand_in_one_module():
    users = [x for x in PACKAGE.rglob("*.py") if UNSTABLE.search(x.read_text("utf-8"))]
    assert users == [PACKAGE / "_backend" / "private.py"]


@pytest.mark.core
def test_the_gate(monkeypatch):
    monkeypatch.delenv("LORA_DYNAMICS_PLAIN_XLA", raising=False)
    assert private.usable() == jax.__version__.startswith(private._TESTED_JAX)
    for change in [
        lambda patch: patch.setenv("LORA_DYNAMICS_PLAIN_XLA", "1"),
        lambda patch: patch.setattr(jax, "__version__", "9.0.0"),
        lambda patch: patch.setattr("diffrax.__version__", "9.0.0"),
        lambda patch: patch.setitem(private._NAMES, "gone", "jax.extend.core:gone"),
    ]:
        with monkeypatch.context() as patch:
            change(patch)
            assert not private.usable()


SCRIPT = """
import sys, jax, diffrax, optax
sys.modules["jax.experimental.scheduling_groups"] = None
del jax.extend.core.jaxpr_as_fun
import lora_dynamics as ld
from lora_dynamics._backend import private

assert all(getattr(ld, name) for name in ld.__all__) and not private.usable()
params = ld.LoRAParams(K=2, M=1, source_duration=20, target_duration=20, init_std=0.3)
print(*ld.solve_lora(params).error[-1])
"""


@pytest.mark.slow
def test_the_plain_back_end_takes_over_with_the_same_numbers():
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    params = ld.LoRAParams(
        K=2, M=1, source_duration=20, target_duration=20, init_std=0.3
    )
    wanted = ld.solve_lora(params).error[-1]
    np.testing.assert_allclose(list(map(float, done.stdout.split())), wanted, rtol=1e-8)
