"""Users' components under grad, in sweeps and in tuning."""

import jax
import numpy as np
import pytest

import lora_dynamics as ld
from components.own import Hint, Small, experiment, stage
from lora_dynamics._experiment.paths import get, put

MODEL = experiment(ld.Stage(1, eta_J=0.3), stage(2, eta_A=ld.Curve([0.5, 0.1])))
TIMES = [0, 3]
PATHS = ["stages[1].penalties[0].strength", "stages[1].on_entry[0].share"]
PARAMS = ld.LoRAParams(K=2, M=1, source_duration=20, target_duration=20, init_std=0.3)


def final(model):
    return ld.solve(model, times=TIMES, rtol=1e-10).error[-1].sum()


@pytest.mark.slow
def test_gradients_match_finite_differences():
    slopes = jax.grad(final)(MODEL)
    for name in *PATHS, "adapter.length", "stages[1].consolidation":
        up, down = (
            final(put(MODEL, {name: get(MODEL, name) + x})) for x in (1e-5, -1e-5)
        )
        assert get(slopes, name).sum() == pytest.approx(
            float(up - down) / 2e-5, rel=1e-5
        )
        assert abs(up - down) > 1e-9


@pytest.mark.slow
def test_a_sweep_by_path_is_stored_and_resumed(tmp_path):
    axes = dict.fromkeys(PATHS, (0.1, 0.3))
    grid = ld.sweep(MODEL, axes, times=TIMES, rtol=1e-10, out=tmp_path)
    point = put(MODEL, dict(zip(PATHS, [0.3, 0.1], strict=True)))
    assert grid.error.values[1, 0, -1].sum() == pytest.approx(
        float(final(point)), rel=1e-8
    )
    assert ld.sweep(MODEL, axes, times=TIMES, rtol=1e-10, out=tmp_path).equals(grid)
    other = put(MODEL, {"stages[1].penalties[1].strength": 0.7})
    with pytest.raises(ValueError, match=r"differs in its .*penalties\[1\].strength"):
        ld.sweep(other, axes, times=TIMES, rtol=1e-10, out=tmp_path)


@pytest.mark.slow
def test_a_stage_that_reads_a_later_teacher_is_not_shared():
    def model(similarity):
        first = ld.Stage(1, on_entry=Hint(50))
        return ld.Experiment(
            ld.Draw(1, ld.Teachers.pair(1, similarity)), [first, first]
        )

    grams = [model(x).start.teachers.gram for x in (0.2, 0.8)]
    grid = ld.sweep(model(0.2), {"start.teachers.gram": grams}, keep=["R"])
    np.testing.assert_allclose(grid.R[:, -1, 0, 0], [0.15, 0.6], atol=1e-3)


@pytest.mark.slow
def test_tuning_and_its_result(tmp_path):
    params = PARAMS.replace(penalties=Small(0.01))
    tuning = ld.tune(
        params, "penalties[0].strength", lambda s: s.Phi[-1].sum(), steps=3
    )
    assert tuning.value < tuning.history[0]
    ld.save(tmp_path / "best.npz", tuning.params)
    assert ld.load(tmp_path / "best.npz").penalties[0].strength > 0.01


@pytest.mark.slow
def test_a_class_that_reads_a_changed_global_is_not_stale(tmp_path):
    settings = {"scale": 0.5}

    class Shrink(ld.Entry):
        def change(self, state):
            return ld.Change(J=settings["scale"] * state.J)

    start = ld.OrderParameters.from_blocks(Q=[[1.0]], R=[[0.0]], h=[[1.0]])
    model = ld.Experiment(start, [ld.Stage(1, on_entry=Shrink())], "linear")
    axes = {"stages[0].noise": [0.0]}
    assert ld.sweep(model, axes, keep=["Q"], out=tmp_path).Q[0, -1] == 0.25
    settings["scale"] = 2.0
    assert ld.sweep(model, axes, keep=["Q"]).Q[0, -1] == 4
    with pytest.raises(ValueError, match=r"differs in its .*on_entry\[0\].change"):
        ld.sweep(model, axes, keep=["Q"], out=tmp_path)


def test_presets_hand_their_components_on():
    params = PARAMS.replace(penalties=Small(0.1), adapter=ld.LoRA(), optimizer=ld.SGD())
    tasks = ld.sequence(params, ld.Teachers.many(1, np.eye(3)), [0, 1, 2])
    assert [len(stage.penalties) for stage in tasks.stages] == [0, 1, 1]
    assert [stage.optimizer for stage in tasks.stages] == [None, ld.SGD(), ld.SGD()]
    assert tasks.adapter == ld.LoRA()
