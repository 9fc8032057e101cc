"""The folder in which a sweep keeps its finished chunks."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import xarray

from .. import _checks as checks
from .encoding import decode, describe, encode
from .files import (
    DRAFT_SUFFIX,
    malformed,
    read_arrays,
    replacing,
    require_readable,
    stamp,
    write_arrays,
    write_dataset,
)


class SweepFolder:
    """`sweep.json` says which sweep this is, `chunks/` holds its parts, `result.nc` all.

    Building one only reads, and raises if the folder holds anything else.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        configuration: dict[str, Any],
        chunk_size: int,
    ) -> None:
        self.path = Path(path)
        self._manifest = self.path / "sweep.json"
        encoded = encode(configuration, foreign=describe)
        self.description = stamp() | {
            "hash": hashlib.sha256(json.dumps(encoded).encode()).hexdigest(),
            "chunk_size": chunk_size,
            "configuration": encoded,
        }
        if self._manifest.exists():
            self.description = self._stored(configuration)
        elif self.path.exists() and (
            not self.path.is_dir()
            or any(entry.suffix != DRAFT_SUFFIX for entry in self.path.iterdir())
        ):
            raise ValueError(
                f"out must be a new or empty folder, or hold this sweep, and {self.path} "
                "holds something else."
            )

    @property
    def chunk_size(self) -> int:
        """That of the first run, which later ones keep."""
        return self.description["chunk_size"]

    def read(self, index: int) -> np.ndarray | None:
        """A finished chunk; None if it is missing, damaged or from elsewhere."""
        try:
            chunk = read_arrays(self._chunk(index))
            return chunk["rows"] if chunk["label"] == self._label(index) else None
        except (OSError, KeyError, ValueError):
            return None

    def write(self, index: int, rows: np.ndarray) -> None:
        # Not before the first result, so that a refused call leaves the folder free.
        if not self._manifest.exists():
            with replacing(self._manifest) as draft:
                draft.write_text(json.dumps(self.description))
        write_arrays(self._chunk(index), rows=rows, label=self._label(index))

    def finish(self, dataset: xarray.Dataset) -> None:
        write_dataset(self.path / "result.nc", dataset)

    def _chunk(self, index: int) -> Path:
        return self.path / "chunks" / f"{index:06d}.npz"

    def _label(self, index: int) -> str:
        return f"{self.description['hash']}/{self.chunk_size}/{index}"

    def _stored(self, configuration: dict[str, Any]) -> dict[str, Any]:
        complaint = (
            f"out={str(self.path)!r} holds another sweep, or a damaged sweep.json"
        )
        with malformed(complaint):
            stored = json.loads(self._manifest.read_bytes())
        require_readable(stored, self._manifest)
        with malformed(complaint):
            checks.integer("chunk_size", stored["chunk_size"], 1)
            if stored["hash"] == self.description["hash"]:
                return stored
            # Through the classes, so that parameters added since get their defaults.
            theirs = decode(stored["configuration"])
            differing = [
                name
                for name, ours in configuration.items()
                if _text(ours) != _text(theirs.get(name))
            ]
        if differing:
            raise ValueError(
                f"out={str(self.path)!r} holds another sweep, which differs in its "
                f"{' and '.join(differing)}. Choose another folder."
            )
        return stored


def _text(value: Any) -> str:
    return json.dumps(encode(value, foreign=describe))
