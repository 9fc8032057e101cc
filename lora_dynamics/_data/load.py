"""One loader for every format."""

import gzip
import io
import os
import zlib
from pathlib import Path

import numpy as np

from .. import _checks as checks
from .archives import open_npz, read_npy
from .delimited import read_delimited
from .idx import read_idx


def load_data(path: str | os.PathLike[str], name: str | None = None) -> np.ndarray:
    """Read one array from an IDX, npz, npy or CSV file, gzipped or not.

    The content decides the format, whatever the file is called. A CSV file gives floats
    [rows, columns]; the others keep their shape and type. A damaged file raises a
    `ValueError` that says what is wrong with it.

    Args:
        path: The file, of at most 4 GiB when unpacked.
        name: Which array of an npz file that holds several, or which column of a CSV
            file with a header.
    """
    try:
        return _parse(_content(checks.path("path", path).expanduser()), name)
    except (EOFError, gzip.BadGzipFile, zlib.error) as cause:
        raise ValueError(f"{path} is truncated or damaged: {cause}.") from None
    except ValueError as cause:
        raise ValueError(f"Cannot read {path}: {cause}") from None


def _content(path: Path) -> bytes:
    _require_size(path.stat().st_size)
    content = path.read_bytes()
    if not content.startswith(b"\x1f\x8b"):
        return content
    unpacked = bytearray()
    with gzip.open(io.BytesIO(content)) as file:
        while piece := file.read(2**24):
            _require_size(len(unpacked) + len(piece))
            unpacked += piece
    return bytes(unpacked)


def _parse(content: bytes, name: str | None) -> np.ndarray:
    if content.startswith(b"PK"):
        return _read_npz(content, name)
    if not content.startswith((b"\0\0", b"\x93NUMPY")):
        return read_delimited(content, name)
    if name is not None:
        raise ValueError(f"it holds one unnamed array, so leave out name={name!r}.")
    return read_idx(content) if content[0] == 0 else read_npy(io.BytesIO(content))


def _read_npz(content: bytes, name: str | None) -> np.ndarray:
    with open_npz(io.BytesIO(content)) as archive:
        names = list(archive.members)
        if not names:
            raise ValueError(
                "it is a zip archive with no NumPy arrays. Unpack it, or save a "
                "spreadsheet as CSV."
            )
        if name is None and len(names) == 1:
            (name,) = names
        if name is None or name not in names:
            raise ValueError(f"name must be one of {names}; got {name!r}.")
        _require_size(archive.members[name].file_size)
        return archive.read(name)


def _require_size(size: int) -> None:
    if size > checks.MAX_BYTES:
        raise ValueError(
            f"it holds more than the limit of {checks.MAX_BYTES / 2**30:g} GiB."
        )
