"""A sample of the cases of run.py, from the trials that compile least."""

from types import SimpleNamespace

import invalid
import pytest
import valid
from run import attempt, cases

import lora_dynamics as ld


def outcomes(trials, count, name):
    return [attempt(*each, seed=0) for each in cases(trials, count) if each[0] == name]


@pytest.mark.slow
@pytest.mark.parametrize("name", valid.QUICK)
def test_valid_input_gives_right_answers(name):
    assert valid.RIGHT in outcomes(valid.QUICK, 40, name)


@pytest.mark.parametrize("name", invalid.QUICK)
def test_invalid_input_gets_a_clear_error(name):
    assert set(outcomes(invalid.QUICK, 300, name)) == {invalid.CLEAR}


def test_the_judge_faults_a_failure_on_an_easy_problem():
    easy = ld.perceptron(duration=2, eta_J=0.5)
    failed = SimpleNamespace(status=ld.Status.TOO_MANY_STEPS)
    with pytest.raises(AssertionError, match="SciPy solves it"):
        valid._require_a_reason_to_fail(easy, failed)
