import dataclasses
import inspect
import re
from pathlib import Path

import lora_dynamics as ld

PAGE = (Path(__file__).parents[2] / "docs" / "api.md").read_text()


def exports(module, prefix):
    for name in module.__all__:
        yield f"{prefix}.{name}"
        if inspect.ismodule(item := getattr(module, name)):
            yield from exports(item, f"{prefix}.{name}")


def test_reference_lists_exactly_the_exports():
    assert set(re.findall(r"`(ld(?:\.\w+)+)", PAGE)) == set(exports(ld, "ld"))


def test_reference_lists_every_parameter():
    table = PAGE.partition("## The keywords of `LoRAParams`")[2]
    first_column = "".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE))
    fields = {field.name for field in dataclasses.fields(ld.LoRAParams)}
    assert set(re.findall(r"`(\w+)`", first_column)) == fields
