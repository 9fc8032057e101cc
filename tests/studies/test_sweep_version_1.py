"""Sweeps that release 0.1.0 began, by the calls here. Never write them again."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from storage.test_released_files import PARAMS, TIMES

import lora_dynamics as ld
from studies.helpers import contents

FOLDER = Path(__file__).parents[1] / "stored" / "version-1" / "sweeps"
BETAS = {"beta": [0.5, 1]}
SOURCE, TARGET = PARAMS.experiment().stages


class Identity(ld.Activation):
    def __call__(self, u):
        return u

    def I2(self, C):
        return C[0, 1]

    def J2(self, C):
        return jnp.ones(())

    def I3(self, C):
        return C[1, 2]

    def I4(self, C):
        return C[2, 3]


def of(model, axes=BETAS, times=TIMES, **options):
    return lambda out, **more: ld.sweep(
        model, axes, times=times, out=out, chunk_size=1, **options | more
    )


def of_stages(*stages, axes=None, **options):
    model = PARAMS.experiment().replace(stages=stages)
    return of(model, axes or {"stages[0].eta_h": [0.1, 0.2]}, **options)


def in_float32(out):
    with jax.enable_x64(False):
        return of(PARAMS.replace())(out)


def with_adapter(**options):
    return TARGET.replace(on_entry=ld.NewAdapter(np.ones((2, 1)), **options))


CANNOT_RESUME = {
    "function": (of(PARAMS.replace(eta_A=lambda tau: 0.2 / (1 + tau))), "of your own"),
    "activation": (of(PARAMS.replace(activation=Identity())), "of your own"),
    # Made with JAX_ENABLE_X64=0.
    "float32": (in_float32, "float32"),
    # Made with JAX_ENABLE_X64=0 and jax.enable_x64(True), which the workers ignored.
    "float32-workers": (of(PARAMS), "float32"),
    "trained": (of_stages(TARGET, TARGET), "forgetting and transfer"),
    "new-adapter": (
        of_stages(SOURCE, with_adapter(), axes={"stages[1].on_entry[0].std": [0, 1]}),
        "NewAdapter",
    ),
    "no-length": (
        of(PARAMS.replace(method="sdgm"), {"target_duration": [5, 0]}, [20]),
        "stage of no length",
    ),
}
CAN_RESUME = {
    "default-times": of(PARAMS, times=None, keep=["forgetting"]),
    "trained-errors": of_stages(TARGET, TARGET, keep=["error"]),
    "given-overlap": of_stages(SOURCE, with_adapter(std=1, overlap=np.ones((1, 2)))),
    "blank-adapter": of(PARAMS, {"target_duration": [0, 5]}, [20]),
    "simulations": of(PARAMS.replace(N=50), runs=16),
}
FEW_STEPS = of(PARAMS, max_steps=2)


def copied(name, tmp_path):
    return shutil.copytree(FOLDER / name, tmp_path / name)


@pytest.mark.filterwarnings("ignore:float64 is off")
@pytest.mark.parametrize("name", CANNOT_RESUME)
def test_it_opens_and_says_why_it_cannot_resume(name, tmp_path):
    (sweep, reason), folder = CANNOT_RESUME[name], copied(name, tmp_path)
    before = contents(folder)
    with pytest.raises(ValueError, match=f"cannot be resumed: .*{reason}"):
        sweep(folder)
    assert contents(folder) == before
    assert np.isfinite(xarray.load_dataset(folder / "result.nc").error).all()


@pytest.mark.optimised
@pytest.mark.parametrize(
    "name",
    [
        "default-times",
        *(pytest.param(x, marks=pytest.mark.slow) for x in list(CAN_RESUME)[1:]),
    ],
)
def test_old_and_new_chunks_make_what_a_new_sweep_gives(name, tmp_path):
    sweep, folder = CAN_RESUME[name], copied(name, tmp_path)
    (folder / "chunks" / "000001.npz").unlink()
    old = contents(folder / "chunks")
    resumed, fresh = sweep(folder), sweep(None)
    xarray.testing.assert_allclose(resumed, fresh, rtol=1e-4, atol=1e-12)
    xarray.testing.assert_identical(resumed.tau, fresh.tau)
    assert json.loads((folder / "sweep.json").read_text())["format_version"] == 2
    xarray.testing.assert_identical(sweep(folder), resumed)
    assert old.items() < contents(folder / "chunks").items()


@pytest.mark.optimised
@pytest.mark.slow
def test_points_that_ran_out_of_steps_are_solved_again(tmp_path):
    folder = copied("few-steps", tmp_path)
    stored = xarray.load_dataset(folder / "result.nc")
    assert (stored.status == ld.Status.TOO_MANY_STEPS).all()
    with pytest.raises(ValueError, match="differs in its max_steps"):
        FEW_STEPS(folder, max_steps=1)
    xarray.testing.assert_identical(of(PARAMS)(folder), of(PARAMS)(None))


def test_another_sweep_is_refused_by_name(tmp_path):
    folder = copied("default-times", tmp_path)
    with pytest.raises(ValueError, match=r"differs in its model\.noise\. "):
        of(PARAMS.replace(noise=0), times=None, keep=["forgetting"])(folder)
    refused = pytest.raises(ValueError, match="precision: float64 there")
    with refused, jax.enable_x64(False), pytest.warns(match="float64 is off"):
        CAN_RESUME["default-times"](folder)
