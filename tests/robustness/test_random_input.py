"""A sample of the cases of run.py, from the trials that compile least."""

import invalid
import pytest
import valid
from run import attempt, cases


def outcomes(trials, count, name):
    return [attempt(*each, seed=0) for each in cases(trials, count) if each[0] == name]


@pytest.mark.slow
@pytest.mark.parametrize("name", valid.QUICK)
def test_valid_input_gives_right_answers(name):
    assert valid.RIGHT in outcomes(valid.QUICK, 40, name)


@pytest.mark.parametrize("name", invalid.QUICK)
def test_invalid_input_gets_a_clear_error(name):
    assert set(outcomes(invalid.QUICK, 300, name)) == {invalid.CLEAR}
