"""Save times: their labels, stages of no length, and many stages."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lora_dynamics as ld
from lora_dynamics._experiment.times import clock_of, counted

KNOWS_A = ld.OrderParameters.from_blocks(
    Q=[[1]], R=[[1]], U=[[0.5]], V=[[0.5]], h=[[1], [1]], v=[[1], [1]], D=[[1]]
)
ADAPT = ld.Stage(30, 1, eta_A=0.5, beta=1.0)


def linear(*stages):
    return ld.Experiment(KNOWS_A, stages, "linear")


@given(st.integers(1, 9999), st.integers(1, 9999), st.integers(0, 4))
def test_default_times_are_the_decimals_that_people_type(first, second, places):
    durations = [float(f"{each}e-{places}") for each in (first, second)]
    tau = ld.solve(linear(*map(ld.Stage, durations))).tau
    hundredths = [first * k for k in range(101)]
    hundredths += [100 * first + second * k for k in range(1, 101)]
    assert tau.tolist() == [float(f"{each}e-{places + 2}") for each in hundredths]


def test_a_float32_time_that_rounds_past_an_end_is_that_end():
    experiment = linear(ld.Stage(0.1), ld.Stage(0.2, beta=2.0))
    times = np.array([0.05, 0.1, 0.3], np.float32)
    assert float(times[1]) > 0.1
    assert float(times[2]) > 0.3
    np.testing.assert_array_equal(ld.solve(experiment, times=times).beta, [0, 0, 2])
    with pytest.raises(ValueError, match="times must be from 0"):
        ld.solve(experiment, times=times * np.float32(1.0001))


SWITCHED_OFF = ld.Stage(0, 1, eta_A=0.5, beta=0.0)


@pytest.mark.parametrize("times", [None, [30], [0, 30, 30]])
def test_a_time_shows_the_stages_of_no_length_that_lie_at_it(times):
    solution = ld.solve(linear(ADAPT, SWITCHED_OFF), times=times)
    at_end = np.asarray(solution.tau == 30)
    np.testing.assert_allclose(
        solution.error[at_end], [[0, 0.5]] * at_end.sum(), 0, 1e-9
    )
    np.testing.assert_allclose(solution.forgetting[at_end], 0, atol=1e-9)
    np.testing.assert_allclose(solution.stage_error, [[0.5, 0], [0, 0.5]], atol=1e-4)


@pytest.mark.slow
def test_so_it_does_under_sgd_and_between_stages():
    experiment = linear(ADAPT, SWITCHED_OFF, ADAPT.replace(beta=2.0))
    times = [29, 30, 31]
    runs = ld.simulate(experiment, N=50, times=times)
    for beta in ld.solve(experiment, times=times).beta, runs.beta[0]:
        np.testing.assert_array_equal(beta, [1, 0, 2])
    np.testing.assert_allclose(runs.error[0, 1], [0, 0.5], atol=1e-9)


def test_the_slope_in_a_duration_of_zero():
    def overlap(duration):
        stages = ld.Stage(1), ld.Stage(duration, 1, eta_J=0.4)
        return ld.solve(linear(*stages)).U[-1, 0, 0]

    assert jax.grad(overlap)(0.0) == pytest.approx(0.4 * (1 - 0.5))


@pytest.mark.slow
def test_each_of_many_stages_works_on_its_own_times():
    rng = np.random.default_rng(0)
    durations, rates = rng.choice([0, 0.1, 0.3], 40), rng.uniform(0, 0.3, 40)
    stages = [ld.Stage(x, 1, eta_J=y) for x, y in zip(durations, rates, strict=True)]
    experiment, ends = linear(*stages), np.append(0, np.cumsum(durations))
    given = np.sort(np.append(rng.uniform(0, ends[-1], 300), ends))
    for times in None, given:
        solution = ld.solve(experiment, times=times)
        area = np.interp(solution.tau, ends, np.append(0, np.cumsum(durations * rates)))
        np.testing.assert_allclose(solution.U[:, 0, 0], 1 - np.exp(-area) / 2, 1e-9)
    assert clock_of(None, experiment).most == 101
    assert clock_of(counted(given, experiment), experiment).most < len(given) / 2
