import numpy as np
import pytest

import lora_dynamics as ld


def soft_committee(K, M, Q, R, duration, **rates):
    start = ld.OrderParameters.from_blocks(Q=Q, R=R, h=np.ones((1, K)))
    return ld.solve(ld.Experiment(start, [ld.Stage(duration, **rates)]), rtol=1e-9)


@pytest.mark.core
@pytest.mark.parametrize("K", [2, 3, 5])
def test_symmetric_plateau(K):
    eta = 1e-6
    Q = np.full((K, K), 0.1)
    solution = soft_committee(K, K, Q, np.zeros((K, K)), 1000 / eta, eta_J=eta)
    plateau = K / 6 - K**2 / np.pi * np.arcsin(1 / (2 * K))
    np.testing.assert_allclose(solution.Q[-1], 1 / (2 * K - 1), rtol=1e-4)
    np.testing.assert_allclose(solution.R[-1], (K * (2 * K - 1)) ** -0.5, rtol=1e-4)
    np.testing.assert_allclose(solution.error[-1], plateau, rtol=1e-4)


@pytest.mark.parametrize(("K", "M"), [(2, 2), (3, 2)])
def test_noise_floor(K, M):
    eta, noise, R = 1e-3, 0.01, np.eye(K, M)
    solution = soft_committee(K, M, R @ R.T, R, 400 / eta, eta_J=eta, noise=noise)
    floor = noise**2 * eta / (2 * np.pi) * (K - M + M / 3**0.5)
    np.testing.assert_allclose(solution.error[-1], floor, rtol=0.01)


def perceptron_decay_rates(eta):
    """Those of the error and of the order parameters, close to the teacher."""
    nearby = ld.OrderParameters.from_blocks(Q=[[1 + 1e-5]], R=[[1]], h=[[1]])
    experiment = ld.perceptron(duration=20, eta_J=eta)
    s = ld.solve(experiment, start=nearby, rtol=1e-13, atol=1e-15)
    error, distance = s.error.ravel(), np.hypot(s.Q - 1, s.R - 1).ravel()
    return [float(np.log(x[80] / x[100]) / 4) for x in (error, distance)]


def test_perceptron_critical_rate():
    rates = np.pi * (5 / 3) ** 0.5 * np.array([0.999, 1.001])
    (below, _), (above, _) = map(perceptron_decay_rates, rates)
    assert below > 0 > above


def test_perceptron_fastest_rate():
    # In the end the error follows its own mode or the square of the slow one.
    def rate(eta):
        own, slow = perceptron_decay_rates(eta)
        return min(own, 2 * slow)

    assert rate(2.704) > max(rate(2.65), rate(2.75))


def test_linear_perceptron_with_noise_and_weight_decay():
    eta, noise, decay = 0.5, 0.3, 0.1
    experiment = ld.perceptron(
        duration=60, eta_J=eta, noise=noise, weight_decay=decay, activation="linear"
    )
    solution = ld.solve(experiment, rtol=1e-10)
    R = eta / (eta + decay)
    transient = (solution.R[0, 0, 0] - R) * np.exp(-(eta + decay) * solution.tau)
    np.testing.assert_allclose(solution.R[:, 0, 0], R + transient, atol=1e-9)
    Q = (2 * eta * R + eta**2 * (1 - 2 * R + noise**2)) / (2 * eta + 2 * decay - eta**2)
    np.testing.assert_allclose(solution.Q[-1], Q, rtol=1e-8)


def test_graded_teacher_is_learnt_with_both_layers():
    experiment = ld.committee(
        2, 2, duration=1500, eta_J=1, eta_h=1, h=None, graded=True
    )
    solution = ld.solve(experiment)
    np.testing.assert_allclose(solution.T[-1], np.diag([1, 2]), atol=1e-14)
    np.testing.assert_allclose(np.sort(np.diag(solution.Q[-1])), [1, 2], atol=1e-3)
    np.testing.assert_allclose(np.abs(solution.h[-1]), 1, atol=1e-3)
