"""Files that a release has written, at any format version, must open for ever.

Never write them again: a new format gets a new folder beside `stored/version-1`.
"""

import json
import shutil
from pathlib import Path

import equinox as eqx
import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal

import lora_dynamics as ld
from lora_dynamics._figures.table import FIGURES
from lora_dynamics._studies.plan import Plan

FOLDER = Path(__file__).parents[1] / "stored" / "version-1"

# The sizes of test_sweep.py, so that nothing more compiles.
PARAMS = ld.LoRAParams(
    K=2, M=1, activation="linear", eta_J=0.2, eta_h=0.2, eta_A=0.2, eta_D=0.2,
    source_duration=20, target_duration=20, init_std=0.2, noise=0.1,
)  # fmt: skip
TIMES = [0, 10, 20, 30, 40]
AXES = {"beta": [0.5, 1, 1.5], "seed": [0, 2**31 + 1], "similarity": [0.2, 0.9]}

STATE = ld.OrderParameters.from_blocks(
    Q=[[1]], R=[[0.5]], U=[[0.25]], V=[[0.1]], h=[[1], [2]], D=[[3]], Phi=[[0.5]]
)
ENTRIES = [
    ld.Perturb(0.5, renormalise=False),
    ld.MergeAdapter(),
    ld.NewAdapter([[1], [2]], 0.1),
    ld.MaskAdapter(1, inverse=True),
    ld.FreezeUnits(1, task=1),
]
DESCRIPTIONS = {
    "parameters": PARAMS.replace(
        method="sdgm", beta=ld.Curve([1, 1 / 3]), replay=0.1, frozen_units=1
    ),
    "experiment": ld.Experiment(
        ld.Draw(2, ld.Teachers.pair(1, 0.3), rank=1, seed=7, h=1),
        [ld.Stage(5, eta_J=0.5), ld.Stage(6, 1, eta_A=0.1, on_entry=ENTRIES)],
        "relu",
    ),
    "state": STATE,
    "containers": {"list": [1, 2.5, "β", None, True], "array": np.arange(3)},
}


def sweep(out):
    return ld.sweep(PARAMS, AXES, times=TIMES, out=out, chunk_size=2)


def doubtful_sweep(out):
    axes = {"eta_D": [0, 0.2], "seed": [0, 1]}
    return ld.sweep(PARAMS, axes, times=TIMES, out=out, chunk_size=2)


@pytest.mark.parametrize("name", DESCRIPTIONS)
def test_description(name):
    assert eqx.tree_equal(ld.load(FOLDER / f"{name}.npz"), DESCRIPTIONS[name])


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("solution", ld.Solution),
        ("simulation", ld.Simulation),
        ("dense-simulation", ld.Simulation),
    ],
)
def test_result_has_each_array_in_its_place(name, kind):
    result = ld.load(FOLDER / f"{name}.npz")
    assert type(result) is kind
    assert np.all(result.ok)
    assert repr(result).startswith(f"{kind.__name__}(K=2, M=1, rank=1, 5 times")
    with np.load(FOLDER / f"{name}.npz") as archive:
        for field, item in json.loads(archive["header"].item())["value"][
            "dict"
        ].items():
            if item and "array" in item:
                stored = archive[item["array"]]
                assert_array_equal(getattr(result, field), stored, strict=True)


def test_solution_is_that_of_its_parameters():
    stored, fresh = ld.load(FOLDER / "solution.npz"), ld.solve(PARAMS, times=TIMES)
    for name in "tau", "error", "forgetting", "Q_adapted", "Gamma", "D", "h":
        assert_allclose(getattr(stored, name), getattr(fresh, name), 1e-4, 1e-12)
    assert_array_equal(stored.state().gram, stored.gram[-1])


def test_dense_simulation_has_the_weights_of_its_overlaps():
    runs = ld.load(FOLDER / "dense-simulation.npz")
    J, A, teachers = (runs.weights[name] for name in ("J", "A", "teachers"))
    assert_allclose(J @ A.mT / 10, runs.Xi[:, -1], 1e-10)
    assert_allclose(J @ teachers[:, 1].mT / 10, runs.U[:, -1], 1e-10)
    assert ld.load(FOLDER / "simulation.npz").weights is None


def test_finished_sweep_is_read_and_not_computed(tmp_path):
    stored = xarray.load_dataset(FOLDER / "sweep" / "result.nc")
    assert stored.format_version == 1
    assert_allclose(
        stored.error.sel(beta=1, seed=0, similarity=0.9),
        ld.solve(PARAMS.replace(similarity=0.9), times=TIMES).error,
        1e-4,
    )
    again = sweep(shutil.copytree(FOLDER / "sweep", tmp_path / "sweep"))
    xarray.testing.assert_equal(again, stored)


def test_half_finished_sweep_resumes(tmp_path):
    whole = xarray.load_dataset(FOLDER / "sweep" / "result.nc")
    folder = shutil.copytree(FOLDER / "half-sweep", tmp_path / "sweep")
    before = {path: path.stat().st_ino for path in folder.glob("chunks/*")}
    resumed = sweep(folder)
    assert {path: path.stat().st_ino for path in before} == before
    assert (len(before), len(list(folder.glob("chunks/*")))) == (3, 6)
    xarray.testing.assert_equal(resumed.sel(seed=0), whole.sel(seed=0))
    xarray.testing.assert_allclose(resumed, whole, rtol=1e-4, atol=1e-12)
    xarray.testing.assert_equal(xarray.load_dataset(folder / "result.nc"), resumed)


def test_version_2_sweep_is_read_and_not_computed(tmp_path, monkeypatch):
    monkeypatch.setattr(Plan, "computation", lambda *_, **__: None)
    folder = shutil.copytree(
        FOLDER.with_name("version-2") / "sweep", tmp_path / "sweep"
    )
    stored = xarray.load_dataset(folder / "result.nc")
    assert stored.format_version == 2
    assert_array_equal(stored.doubts != 0, [[True, True], [False, False]])
    with pytest.warns(UserWarning, match="2 of 4 points may mislead"):
        xarray.testing.assert_equal(doubtful_sweep(folder), stored)


def test_figure_can_be_drawn_from_its_data():
    orders = xarray.load_dataset(FOLDER / "task-order" / "orders.nc")
    assert orders.format_version == 1
    figure = FIGURES["task-order"].draw({"orders": orders})
    plt.close(figure)
    adversarial = np.cos(np.pi / 8) ** 8 * (1 - 5 / 32)
    assert_allclose(figure.axes[0].lines[0].get_xydata(), [[16, adversarial]])
