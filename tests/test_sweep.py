import json
import os
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import xarray

import lora_dynamics as ld
from lora_dynamics._studies import points, sweep
from lora_dynamics._studies.sharing import plan_sharing

PARAMS = ld.LoRAParams(
    K=2, M=1, activation="linear", eta_J=0.2, eta_h=0.2, eta_A=0.2, eta_D=0.2,
    source_duration=20, target_duration=20, init_std=0.2, noise=0.1,
)  # fmt: skip
TIMES = [0, 10, 20, 30, 40]
AXES = {"beta": [0.5, 1, 1.5], "seed": [0, 2**31 + 1], "similarity": [0.2, 0.9]}


def run(axes=AXES, **options):
    return ld.sweep(PARAMS, axes, times=TIMES, **options)


def assert_points_equal_solves(grid, axes, names=("error", "forgetting", "transfer")):
    for index in np.ndindex(*map(len, axes.values())):
        point = {name: axes[name][i] for name, i in zip(axes, index, strict=True)}
        solution = ld.solve_lora(PARAMS.replace(**point), times=TIMES)
        for name in names:
            np.testing.assert_allclose(
                grid[name].sel(point), getattr(solution, name), atol=1e-10
            )


@pytest.fixture
def solved(monkeypatch):
    """How many source stages, and how many points, have been solved."""
    counts, original = {points._first: 0, points._point: 0}, points._in_lanes
    jobs_seen = []

    def counting(function, static, fixed, lanes, jobs):
        jobs_seen.extend([function] * len(jobs))
        return original(function, static, fixed, lanes, jobs)

    monkeypatch.setattr(points, "_in_lanes", counting)
    return lambda: tuple(jobs_seen.count(function) for function in counts)


def test_each_point_is_its_solve_and_the_source_is_solved_once_a_seed(solved):
    grid = run()
    assert grid.error.dims == ("beta", "seed", "similarity", "tau", "task")
    np.testing.assert_array_equal(grid.tau, TIMES)
    assert solved() == (2, 12)
    assert_points_equal_solves(grid, AXES)


def test_batched_lanes_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(sweep, "on_cpu", lambda: False)
    axes = {"beta": [0.5, 1, 1.5, 2, 2.5]}
    assert_points_equal_solves(run(axes, chunk_size=3), axes)


def test_static_axes_pad_the_smaller_blocks():
    grid = run({"rank": [1, 2]}, keep=["error", "D"])
    assert_points_equal_solves(grid, {"rank": [1]}, ["error"])
    np.testing.assert_array_equal(
        np.isnan(grid.D).all(["tau", "unit"]), [[0, 1], [0, 0]]
    )


def test_paths_into_an_experiment_and_times_that_move():
    axes = {"stages[1].duration": [5, 20]}
    grid = ld.sweep(PARAMS.experiment(), axes)
    np.testing.assert_allclose(grid.elapsed.isel(tau=-1), [25, 40])
    expected = ld.solve_lora(PARAMS, times=TIMES).error[np.array([1, 2, 3, 4])]
    np.testing.assert_allclose(grid.error[1, 50::50], expected, atol=1e-10)


def test_failed_point_spares_its_neighbours_values_and_gradients():
    axes = {"eta_D": [0.2, 1e12, 0.3]}
    with pytest.warns(RuntimeWarning, match="1 of 3 points failed"):
        grid = run(axes, gradient=["beta"])
    np.testing.assert_array_equal(grid.status != 0, [False, True, False])
    assert np.isnan(grid.error[1]).all()
    assert np.isnan(grid.dforgetting_dbeta[1]).all()
    for eta_D in 0.2, 0.3:
        below, above = (
            ld.solve_lora(
                PARAMS.replace(eta_D=eta_D, beta=beta), times=TIMES, rtol=1e-11
            )
            for beta in (1 - 1e-5, 1 + 1e-5)
        )
        expected = (above.forgetting - below.forgetting) / 2e-5
        np.testing.assert_allclose(
            grid.dforgetting_dbeta.sel(eta_D=eta_D), expected, 1e-4, 1e-8
        )


def test_a_gradient_in_the_source_stage_stops_it_being_shared():
    grid = sweep.Grid(PARAMS, AXES, "axes")
    assert plan_sharing(grid, grid.variants(), ["beta"], None, None) == (1, ["seed"])
    assert plan_sharing(grid, grid.variants(), ["eta_h"], None, None) == (0, [])


def test_simulated_points():
    params = PARAMS.replace(N=50)
    grid = ld.sweep(params, {"beta": [0.5, 1]}, times=TIMES, runs=16)
    assert grid.error.dims == ("beta", "run", "tau", "task")
    runs = ld.simulate(params, times=TIMES, runs=16)
    np.testing.assert_array_equal(grid.error.sel(beta=1), runs.error)


def test_result_opens_in_plain_xarray_and_damage_is_recomputed(tmp_path, solved):
    grid = run(out=tmp_path, chunk_size=2)
    stored = xarray.load_dataset(tmp_path / "result.nc")
    xarray.testing.assert_identical(stored, grid)
    assert stored.format_version == 1
    assert stored.library_version == ld.__version__
    assert json.loads(stored.configuration)["dict"]["model"]["dict"]["K"] == 2

    missing, cut, flipped, swapped, intact, _ = sorted((tmp_path / "chunks").iterdir())
    missing.unlink()
    cut.write_bytes(cut.read_bytes()[:100])
    data = bytearray(flipped.read_bytes())
    data[300] ^= 1
    flipped.write_bytes(data)
    swapped.write_bytes(intact.read_bytes())
    xarray.testing.assert_identical(run(out=tmp_path, chunk_size=5), grid)
    assert solved()[1] == 12 + 4 * 2


def test_another_sweeps_folder_is_refused_untouched(tmp_path):
    def contents():
        return {
            path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
        }

    run(out=tmp_path / "grid")
    before = contents()
    with pytest.raises(ValueError, match="another sweep, which differs in its axes"):
        run(AXES | {"beta": [2]}, out=tmp_path / "grid")
    with pytest.raises(ValueError, match="something else"):
        run(out=tmp_path)
    assert contents() == before


def start_script(tmp_path, setup, call):
    ld.save(tmp_path / "params.npz", PARAMS)
    script = (
        f"import jax, numpy as np, lora_dynamics as ld\n{setup}\n"
        f"params, times = ld.load('params.npz'), {TIMES}\n{call}"
    )
    return subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path)


def test_a_killed_sweep_resumes(tmp_path, solved):
    axes = AXES | {"beta": np.linspace(0, 1, 100).tolist()}
    call = f"ld.sweep(params, {axes}, times=times, out='grid')"
    process = start_script(tmp_path, "", call)
    while process.poll() is None and not list(tmp_path.glob("grid/chunks/*.npz")):
        time.sleep(0.01)
    process.kill()
    process.wait()
    kept = 16 * len(list(tmp_path.glob("grid/chunks/*.npz")))
    assert 0 < kept < 400
    resumed = run(axes, out=tmp_path / "grid")
    assert solved()[1] == 400 - kept
    xarray.testing.assert_identical(resumed, run(axes))


def test_two_processes_share_one_sweep(tmp_path, monkeypatch):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    setup = (
        "jax.distributed.initialize({0!r}, 2, {1}, coordinator_bind_address={0!r}, "
        "cluster_detection_method='deactivate', initialization_timeout=120)"
    )
    # No stage is shared, so each process compiles only once.
    axes = {"eta_h": [0.1, 0.2, 0.3], "seed": AXES["seed"], "noise": [0, 0.1]}
    call = (
        "name = str(jax.process_index())\n"
        f"grid = ld.sweep(params, {axes}, times=times, chunk_size=5, out=name)\n"
        "grid.to_netcdf(name + '.nc')"
    )
    processes = [start_script(tmp_path, setup.format(address, i), call) for i in (0, 1)]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    for index, chunks in enumerate([[0, 2], [1]]):
        assert_points_equal_solves(xarray.load_dataset(tmp_path / f"{index}.nc"), axes)
        assert (
            sorted(int(path.stem) for path in tmp_path.glob(f"{index}/chunks/*"))
            == chunks
        )


@pytest.mark.parametrize(
    ("axes", "options", "message"),
    [
        ({"betta": [1]}, {}, "betta"),
        ({"beta": 1}, {}, "beta must be a list"),
        ({"beta": []}, {}, "beta"),
        ({"similarity": [0, 2]}, {}, "similarity"),
        ({"method": ["lora", "none"]}, {}, "method"),
        ({"target_duration": [20, 1]}, {}, "times"),
        ({"beta": [1]}, {"keep": ["errors"]}, "keep"),
        ({"beta": [1]}, {"gradient": ["seed"]}, "seed"),
        ({"beta": [1]}, {"gradient": ["D"]}, "single numbers, but D has shape"),
        ({"beta": [1]}, {"gradient": ["beta"], "runs": 2}, "gradient"),
        ({"beta": [1]}, {"runs": 2, "engine": "quick"}, "engine"),
        ({"beta": range(10**5), "eta_A": range(10**5)}, {}, "memory"),
    ],
)
def test_bad_input_leaves_the_folder_free(axes, options, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        run(axes, out=tmp_path / "grid", **options)
    assert not (tmp_path / "grid").exists()
