"""Trajectories from an independent code: literal loops, and DOP853 at rtol 1e-11."""

import json
from pathlib import Path

import numpy as np
import pytest

import lora_dynamics as ld

FILES = sorted(Path(__file__).with_name("reference").glob("*.json"))


def test_all_the_files_are_there():
    assert len(FILES) == 8


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_reference(path):
    case = json.loads(path.read_text())
    params = ld.LoRAParams(**case["parameters"])
    given = {
        "times": case["tau"],
        "start": ld.OrderParameters.from_blocks(**case["start"]),
    }

    tight = ld.solve_lora(params, rtol=1e-10, **given)
    for name, expected in case["expected"].items():
        np.testing.assert_allclose(
            getattr(tight, name), expected, 0, 1e-7, err_msg=name
        )

    default = ld.solve_lora(params, **given)
    np.testing.assert_allclose(default.error, case["expected"]["error"], rtol=1e-4)
