"""Saving and loading parameters and results."""

import json
import os
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from .. import __version__
from .encoding import decode, encode

FORMAT_VERSION = 1

DAMAGE = (zipfile.BadZipFile, EOFError, KeyError, ValueError, NotImplementedError)
"""What reading a truncated, altered or foreign npz file can raise."""


def save(path: str | os.PathLike[str], value: Any) -> None:
    """Write parameters, an experiment, a state or a result to the npz file `path`."""
    arrays: dict[str, Any] = {}

    def store(array: np.ndarray) -> str:
        name = f"array_{len(arrays)}"
        arrays[name] = array
        return name

    header = json.dumps(stamp() | {"value": encode(value, store)})
    with replacing(Path(path)) as draft, draft.open("wb") as file:
        np.savez(file, header=header, **arrays)


def load(path: str | os.PathLike[str]) -> Any:
    """Read what `save` wrote."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            arrays = dict(archive)
        header = json.loads(arrays["header"].item())
    except DAMAGE as error:
        raise ValueError(
            f"{path} is damaged, or was not written by lora_dynamics.save ({error})."
        ) from error
    require_readable(header, path)
    return decode(header["value"], arrays.__getitem__)


def stamp() -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "library_version": __version__}


def require_readable(header: dict[str, Any], path: Any) -> None:
    if header["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {header['format_version']}, and this release "
            f"reads up to {FORMAT_VERSION}. Upgrade lora-dynamics."
        )


DRAFT_SUFFIX = ".partial"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which becomes `path` only when it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}{DRAFT_SUFFIX}")
    try:
        yield draft
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
