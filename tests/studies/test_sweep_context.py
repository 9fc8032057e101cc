"""JAX's contexts follow the caller into the workers, and labels are as they were typed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray

import lora_dynamics as ld
from lora_dynamics._studies.plan import Plan
from lora_dynamics._studies.workers import in_parallel
from studies.helpers import finish, stand_in, start_script
from studies.test_sweep import PARAMS, TIMES

pytestmark = pytest.mark.filterwarnings("ignore:float64 is off")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("enable_x64", False),
        ("default_matmul_precision", "bfloat16"),
        ("default_prng_impl", "rbg"),
        ("threefry_partitionable", False),
        ("numpy_dtype_promotion", "strict"),
        ("numpy_rank_promotion", "warn"),
        ("disable_jit", True),
        ("debug_nans", True),
    ],
)
def test_a_context_holds_in_the_workers(name, value):
    def seen():
        return set(in_parallel(lambda _: getattr(jax.config, f"jax_{name}"), range(9)))

    with getattr(jax, name)(value):
        assert seen() == {value}
    assert value not in seen()


def test_the_default_device_takes_all_the_work(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "3")
    script = """
from lora_dynamics._studies.workers import in_parallel
def used():
    return set(in_parallel(lambda _: jax.device_put(0).device.id, range(9)))
assert used() == {0, 1, 2}
with jax.default_device(jax.devices()[1]):
    assert used() == {1}
with jax.default_device("cpu"):
    assert used() == {0, 1, 2}
"""
    [(status, errors)] = finish(start_script(tmp_path, script))
    assert status == 0, errors


@pytest.mark.slow
@pytest.mark.parametrize(("x64", "dtype"), [(True, "float64"), (False, "float32")])
def test_sweep_and_tune_give_what_solve_gives(x64, dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_ENABLE_X64", str(int(not x64)))
    script = f"""
with jax.enable_x64({x64}):
    from studies.test_sweep import PARAMS
    close = {{"rtol": 100 * np.finfo({dtype!r}).eps, "strict": True}}
    solution = ld.solve(PARAMS)
    grid = ld.sweep(PARAMS, {{"beta": [0.3, 1]}})
    np.testing.assert_allclose(grid.error.sel(beta=1), solution.error, **close)
    assert grid.sel(beta=0.3, tau=[1.4, 2.8, 14, 22.2]).sizes["tau"] == 4
    tuning = ld.tune(PARAMS, "beta", lambda s: s.error[-1, 0], steps=0)
    np.testing.assert_allclose(tuning.value, float(solution.error[-1, 0]), **close)
"""
    [(status, errors)] = finish(start_script(tmp_path, script))
    assert status == 0, errors


def test_default_times_are_round():
    params = PARAMS.replace(source_duration=200, target_duration=70)
    grid = ld.sweep(params, {"beta": [1, 2]}, keep=["forgetting"])
    typed = [*range(0, 200, 2), *(float(f"{2000 + 7 * i}e-1") for i in range(101))]
    assert grid.tau.values.tolist() == typed


@pytest.fixture
def labelled(monkeypatch, tmp_path):
    """The dataset that a sweep returns, and the one that it writes."""
    monkeypatch.setattr(Plan, "computation", stand_in())

    def both(axes, times=TIMES):
        grid = ld.sweep(PARAMS, axes, times=times, out=tmp_path)
        return grid, xarray.load_dataset(tmp_path / "result.nc")

    return both


@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.parametrize(
    "values",
    [
        [0.1, 0.3, 0.7],
        np.float32([0.1, 0.3, 0.7]),
        np.float16([0.1, 0.3, 0.7]),
        jnp.array([0.1, 0.3, 0.7], "float32"),
        [0.1, np.float32(0.3), 0.7],
    ],
)
def test_reals_are_selected_as_typed(values, x64, labelled):
    with jax.enable_x64(x64):
        grids = labelled({"beta": values}, values)
    for grid in grids:
        assert grid.forgetting.sel(beta=0.3, tau=0.7) == grid.forgetting[1, 2]
        some = grid.sel(beta=slice(0.3, 0.7), tau=[0.1, 0.3])
        assert some.forgetting.shape == (2, 2)


def test_a_float32_axis_is_selected_by_its_own_items(labelled):
    values = np.linspace(0, 1, 8, dtype=np.float32)
    for grid in labelled({"beta": values}):
        np.testing.assert_array_equal(grid.forgetting.sel(beta=values, tau=0), values)


def test_whole_numbers_are_integers(labelled):
    axes = {
        "seed": np.arange(2.0),
        "N": [100, 1e4],
        "batch_size": [1, 8],
        "rank": [1, 2],
    }
    for grid in labelled(axes):
        for name, values in axes.items():
            assert grid[name].dtype.kind == "i"
            np.testing.assert_array_equal(grid[name], values)


def test_whole_numbers_beyond_netcdfs_integers_keep_their_values(labelled, tmp_path):
    axes = {"seed": [0, 2**32 - 1], "N": [100, 10**12 + 1]}
    grid, stored = labelled(axes)
    assert grid.seed.dtype == grid.N.dtype == np.int64
    grid.to_netcdf(tmp_path / "copy.nc")
    for each in grid, stored, xarray.load_dataset(tmp_path / "copy.nc"):
        assert {name: each[name].values.tolist() for name in axes} == axes
