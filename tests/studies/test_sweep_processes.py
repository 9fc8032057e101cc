"""Sweeps that are interrupted, and that several processes share."""

import os
import signal
import socket
import threading
import time

import numpy as np
import pytest
import xarray

import lora_dynamics as ld
from lora_dynamics._interrupt import stoppable
from lora_dynamics._studies import workers
from lora_dynamics._studies.plan import Plan
from studies.helpers import finish, stand_in, start_script
from studies.test_sweep import AXES, PARAMS, TIMES, assert_points_equal_solves

# A hang, or a solve that runs on, takes many minutes.
PATIENCE = 90


@pytest.fixture
def together(tmp_path, monkeypatch):
    """Runs a script in two processes, which know themselves as `me`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)

    def run(script, patience=PATIENCE):
        setup = (
            "me = {1}\n"
            "jax.distributed.initialize({0!r}, 2, me, coordinator_bind_address={0!r}, "
            "cluster_detection_method='deactivate', initialization_timeout=120)\n"
        )
        both = [
            start_script(tmp_path, setup.format(address, i) + script) for i in (0, 1)
        ]
        return finish(*both, patience=patience)

    return run


@pytest.mark.optimised
@pytest.mark.slow
def test_two_processes_share_one_sweep(tmp_path, together):
    ld.save(tmp_path / "params.npz", PARAMS)
    # No stage is shared, so each process compiles only once.
    axes = {"eta_h": [0.1, 0.2, 0.3], "seed": AXES["seed"], "noise": [0, 0.1]}
    script = (
        f"params, axes, times = ld.load('params.npz'), {axes}, {TIMES}\n"
        "grid = ld.sweep(params, axes, times=times, chunk_size=5, out=str(me))\n"
        "grid.to_netcdf(f'{me}.nc')"
    )
    for status, errors in together(script, patience=300):
        assert status == 0, errors
    for index, chunks in enumerate([[0, 2], [1]]):
        assert_points_equal_solves(xarray.load_dataset(tmp_path / f"{index}.nc"), axes)
        paths = tmp_path.glob(f"{index}/chunks/*")
        assert sorted(int(path.stem) for path in paths) == chunks


SWEEP = """
import time
def sweep(before=lambda values: None, betas=range(5), **options):
    Plan.computation = stand_in(before)
    # A chunk takes several messages.
    options = {"times": np.linspace(0, 1, 5 * 10**4), "chunk_size": 2} | options
    grid = ld.sweep(ld.LoRAParams(K=2, M=1), {"beta": betas}, **options)
    assert (grid.error == grid.beta).all()
def forever(values):
    while True:
        time.sleep(0.01)
        ld._studies.workers.check_stop()
"""


def test_processes_are_one_writer_and_hear_of_each_others_failures(together, tmp_path):
    script = """
import pytest
sweep(out="grid")
sweep(lambda values: 1 / 0, out="grid")
heard = pytest.raises(RuntimeError, match="Process 1 failed with ZeroDivisionError")
with pytest.raises(ZeroDivisionError) if me else heard:
    sweep((lambda values: 1 / 0) if me else forever)
with pytest.raises(RuntimeError if me else ValueError, match="keep must be one of"):
    sweep(keep="error" if me else "errors")
with pytest.raises(ValueError, match="that of process 1 differs"):
    sweep(betas=[me], out="other")
with pytest.raises(ValueError, match="chunk_size must be the same"):
    sweep(chunk_size=1 + me)
sweep()
if me == 0:
    with pytest.raises(RuntimeError, match="Process 1 has ended"):
        sweep()
"""
    for status, errors in together(SWEEP + script):
        assert status == 0, errors
    assert len(list(tmp_path.glob("grid/chunks/*"))) == 3
    assert not list(tmp_path.glob("other/chunks/*"))


@pytest.mark.optimised
@pytest.mark.slow
def test_an_exception_in_one_process_ends_both(together):
    first, second = together(SWEEP + "sweep(forever if me else lambda values: 1 / 0)")
    assert first[0] == second[0] == 1
    assert "Process 0 failed with ZeroDivisionError" in second[1]


@pytest.mark.optimised
@pytest.mark.slow
def test_a_slow_process_is_waited_for(together):
    script = (
        "jax.devices()\ntime.sleep(35 * me)\nsweep(lambda values: time.sleep(35 * me))"
    )
    for status, errors in together(SWEEP + script, patience=300):
        assert status == 0, errors


def test_ctrl_c_keeps_the_finished_chunks_and_nothing_cut_short(tmp_path, monkeypatch):
    def until_stopped(values):
        """As a solve does, it returns all the same."""
        if values["beta"] == 2:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        with stoppable() as stop:
            while values["beta"] >= 2 and not stop.flags.any():
                time.sleep(0.01)

    def sweep(before):
        monkeypatch.setattr(Plan, "computation", stand_in(before))
        return ld.sweep(PARAMS, {"beta": range(5)}, times=[0], out=tmp_path)

    monkeypatch.setattr(workers, "_cores", lambda: 1)
    with pytest.raises(KeyboardInterrupt):
        sweep(until_stopped)
    computed = []
    sweep(lambda values: computed.extend(values["beta"]))
    assert computed == [2, 3, 4]


ENDLESS = {
    "theory": "max_steps=2**24",
    "gradient": "max_steps=2**22, gradient=['eta_A']",
    "simulations": "runs=16",
}


@pytest.mark.optimised
@pytest.mark.slow
@pytest.mark.parametrize("kind", ENDLESS)
def test_ctrl_c_ends_work_that_would_take_minutes(kind, tmp_path):
    script = f"""
params = ld.LoRAParams(K=24, N=100, source_duration=1)
axes = {{"target_duration": [1, 1e7, 2e7]}}
ld.sweep(params, axes, times=[1], out=".", chunk_size=1, {ENDLESS[kind]})
"""
    process = start_script(tmp_path, script)
    deadline = time.monotonic() + 300
    while process.poll() is None and not list(tmp_path.glob("chunks/*.npz")):
        if time.monotonic() > deadline:
            process.kill()
        time.sleep(0.05)
    time.sleep(2)
    for _ in range(5):
        process.send_signal(signal.SIGINT)
        time.sleep(0.05)
    [(status, errors)] = finish(process, patience=30)
    assert status == -signal.SIGINT, errors
    [chunk] = tmp_path.glob("chunks/*")
    assert np.isfinite(np.load(chunk)["rows"]).all()


@pytest.mark.slow
def test_further_presses_wait_for_a_thread_that_cannot_stop(tmp_path):
    script = """
def product(values):
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 100, lambda _, x: x @ x, x))
    slow(np.eye(3))
    print(flush=True)
    slow(np.eye(1000)).block_until_ready()
    print("ended", file=sys.stderr)
Plan.computation = stand_in(product)
ld.sweep(ld.LoRAParams(), {"beta": [1]})
"""
    process = start_script(tmp_path, script)
    assert process.stdout.readline()
    for _ in range(20):
        process.send_signal(signal.SIGINT)
        time.sleep(0.05)
    [(status, errors)] = finish(process)
    assert status == -signal.SIGINT, errors
    assert "ended" in errors
