"""What the tests on random input share. `RANDOM_CASES=1000 pytest ...` runs more."""

import os
import re
import traceback
from contextlib import contextmanager

import numpy as np
import pytest


def cases(quick):
    """Give a test a seeded generator `rng`, and its number `case`, for each case."""
    count = int(os.environ.get("RANDOM_CASES", quick))
    pairs = [(case, np.random.default_rng(case)) for case in range(count)]
    return pytest.mark.parametrize(("case", "rng"), pairs, ids=map(str, range(count)))


def pick(rng, *options):
    return options[rng.integers(len(options))]


def assert_ours(error, words):
    """The library itself raised `error`, and its message matches `words`."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    assert "lora_dynamics" in last.filename, f"{last.filename} raised {error!r}"
    assert last.line.startswith("raise"), f"`{last.line}` raised {error!r}"
    assert re.search(words, str(error)), f"{error!r} does not name {words!r}"


@contextmanager
def refused(words):
    with pytest.raises((TypeError, ValueError)) as caught:
        yield
    assert_ours(caught.value, words)


@contextmanager
def unless_refused(words):
    try:
        yield
    except ValueError as error:
        assert_ours(error, words)
