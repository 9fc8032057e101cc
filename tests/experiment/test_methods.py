"""Invariants of the two-task protocol, and what each method and entry does."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lora_dynamics as ld

PARAMS = ld.LoRAParams(
    K=3, rank=3, source_duration=15, target_duration=15, init_std=0.3
)
SWITCH = 100
seeds = st.integers(0, 2**31)


def weights(seed):
    normal = np.random.default_rng(seed).normal
    return {
        "J": 0.4 * normal(size=(3, 30)),
        "A": 0.2 * normal(size=(3, 30)),
        "D": normal(size=(3, 3)),
        "teachers": normal(size=(2, 2, 30)),
        "h": 0.5 * normal(size=(2, 3)),
    }


def solved(weights, **changes):
    start = ld.OrderParameters.from_weights(**weights)
    return ld.solve_lora(PARAMS.replace(**changes), start=start, rtol=1e-10)


@pytest.mark.slow
@given(seeds, st.floats(-2, 2), st.floats(0, 0.5))
def test_gram_stays_a_gram_matrix_and_frozen_blocks_stay(seed, beta, noise):
    s = solved(weights(seed), beta=beta, noise=noise, weight_decay=0.02)
    np.testing.assert_allclose(s.gram, s.gram.mT, atol=1e-13)
    assert np.linalg.eigvalsh(s.gram).min() > -1e-8
    source, target = slice(SWITCH + 1), slice(SWITCH, None)
    frozen = [s.T, s.S, s.V, s.Q[target], s.R[target], s.U[target], s.h[target, 0]]
    frozen += [x[source] for x in (s.Phi, s.Gamma, s.Lambda, s.D, s.h[:, 1])]
    for block in frozen:
        assert np.ptp(block, axis=0).max() < 1e-14
    assert not s.forgetting[source].any()
    assert not s.transfer[source].any()


@given(seeds, st.permutations(range(3)), st.tuples(*[st.sampled_from([-1, 1])] * 3))
def test_permuting_and_flipping_units_changes_no_error(seed, order, signs):
    before, P = weights(seed), np.diag(signs)[list(order)]
    after = before | {
        "J": P @ before["J"],
        "D": P @ before["D"],
        "h": before["h"] @ P.T,
    }
    np.testing.assert_allclose(solved(after).error, solved(before).error, atol=1e-8)


@pytest.mark.slow
def test_full_rank_adapter_with_fixed_identity_is_full_fine_tuning():
    start = weights(0) | {"A": np.zeros((3, 30)), "D": np.eye(3)}
    lora, full = solved(start, beta=3**0.5, eta_D=0), solved(start, method="full")
    np.testing.assert_allclose(lora.error, full.error, atol=1e-8)
    for name in "QRU":
        adapted = getattr(lora, f"{name}_adapted")
        np.testing.assert_allclose(adapted, getattr(full, name), atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "spared"), [("sdgm", np.argmax), ("inverse_sdgm", np.argmin)]
)
def test_masks_spare_the_right_unit(method, spared):
    s = solved(weights(1), method=method, frozen_units=1)
    unit = spared(np.abs(s.h[SWITCH, 0]))
    np.testing.assert_array_equal(s.D[-1], np.insert(np.eye(2, 3), unit, 0, axis=0))
    moved = np.abs(s.U_adapted[-1] - s.U[SWITCH]).max(axis=1)
    np.testing.assert_array_equal(moved > 1e-12, np.arange(3) != unit)


@pytest.mark.slow
def test_masked_fine_tuning_is_sdgm_with_a_direction_for_each_unit():
    masked = solved(weights(1), method="masked", frozen_units=1)
    sdgm = solved(weights(1), method="sdgm", frozen_units=1, beta=3**0.5)
    np.testing.assert_allclose(masked.error, sdgm.error, atol=1e-8)


def test_forgetting_and_transfer_are_differences_from_the_switch():
    s = solved(weights(2))
    for form, forgetting, transfer in [
        (s.error, s.forgetting, s.transfer),
        (np.log(s.error), s.log_forgetting, s.log_transfer),
    ]:
        assert forgetting[-1] == pytest.approx(form[-1, 0] - form[SWITCH, 0])
        assert transfer[-1] == pytest.approx(form[SWITCH, 1] - form[-1, 1])


def test_a_solve_continues_from_a_saved_state():
    whole = solved(weights(3))
    params = PARAMS.replace(source_duration=0, target_duration=7.5)
    rest = ld.solve_lora(params, start=whole.state(150), rtol=1e-10)
    np.testing.assert_allclose(rest.error[-1], whole.error[-1], atol=1e-8)


def test_a_state_can_be_changed_with_integers():
    start = ld.OrderParameters.from_weights(**weights(3))
    start = start.replace(plastic=[0, 1, 1], h=np.ones((2, 3), int))
    s = ld.solve_lora(PARAMS, start=start)
    np.testing.assert_array_equal(np.ptp(s.R, axis=0).max(1) > 1e-12, [0, 1, 1])


def test_log_forms_cope_with_an_exact_student():
    start = weights(4)
    start |= {
        "J": np.vstack([start["teachers"][0], np.zeros(30)]),
        "h": [[1, 1, 0]] * 2,
    }
    s = solved(start)
    assert 0 <= s.error[:SWITCH, 0].min() <= s.error[:SWITCH, 0].max() < 1e-12
    assert np.isfinite(s.log_forgetting).all()


@pytest.mark.slow
@pytest.mark.parametrize("std", [0.5, 1e200])
def test_merging_and_perturbing_match_the_same_done_to_weights(std):
    w = weights(5)
    stages = [
        ld.Stage(0, beta=2),
        ld.Stage(0, on_entry=ld.MergeAdapter()),
        ld.Stage(0, on_entry=ld.Perturb(std)),
        ld.Stage(0, on_entry=ld.Perturb(0.3, renormalise=False)),
    ]
    s = ld.solve(ld.Experiment(ld.OrderParameters.from_weights(**w), stages))
    J = w["J"] + 2 / 3**0.5 * w["D"] @ w["A"]
    Q, R = J @ J.T / 30, J @ w["teachers"][0].T / 30
    np.testing.assert_allclose(s.Q[200], Q)
    np.testing.assert_allclose(s.error[200], s.error[100])
    assert not s.Phi[200].any()
    shrink = np.diag(Q) ** 0.5 / np.hypot(np.diag(Q) ** 0.5, std)
    np.testing.assert_allclose(np.diag(s.Q[300]), np.diag(Q))
    np.testing.assert_allclose(s.R[300], shrink[:, None] * R)
    np.testing.assert_allclose(s.Q[400] - s.Q[300], 0.09 * np.eye(3), atol=1e-14)


def test_save_times_at_the_switch_repeated_and_one_ulp_late():
    params = PARAMS.replace(source_duration=0.1, target_duration=0.2)
    start = ld.OrderParameters.from_weights(**weights(6))
    times = [0, 0.1, 0.1, np.nextafter(0.1, 1), 0.2, 0.3, np.nextafter(0.1 + 0.2, 1)]
    s = ld.solve_lora(params, start=start, times=times)
    expected = ld.solve_lora(params, start=start).error[
        np.array([0, 100, 100, 100, 150, 200, 200])
    ]
    np.testing.assert_allclose(s.error, expected, atol=1e-12)


@pytest.mark.parametrize(("K", "M", "promised"), [(10, 2, 1e-5), (2, 1, 1e-4)])
@pytest.mark.parametrize("seed", range(4))
def test_default_tolerances_from_the_default_start(seed, K, M, promised):
    params = ld.LoRAParams(K=K, M=M, seed=seed)
    truth = ld.solve_lora(params, rtol=1e-11, atol=1e-18)
    np.testing.assert_allclose(ld.solve_lora(params).error, truth.error, promised)


def test_new_values_never_recompile(caplog):
    ld.solve_lora(ld.LoRAParams())
    changes = {"beta": 2, "similarity": np.float32(0.25), "seed": 7, "N": 10**6}
    with jax.log_compiles():
        s = ld.solve_lora(ld.LoRAParams(**changes, source_duration=30), rtol=1e-7)
    assert "Compiling" not in caplog.text
    assert s.beta[-1] == 2
    assert "forgetting" in repr(s)
