"""The folder in which a sweep keeps its finished chunks."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import xarray

from .encoding import decode, describe, encode
from .files import DAMAGE, DRAFT_SUFFIX, replacing, require_readable, stamp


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
            with (
                self._chunk(index).open("rb") as file,
                np.lib.npyio.NpzFile(file) as chunk,
            ):
                return chunk["rows"] if chunk["label"] == self._label(index) else None
        except (OSError, *DAMAGE):
            return None

    def write(self, index: int, rows: np.ndarray) -> None:
        # Not before the first result, so that a refused call leaves the folder free.
        if not self._manifest.exists():
            with replacing(self._manifest) as draft:
                draft.write_text(json.dumps(self.description))
        with replacing(self._chunk(index)) as draft, draft.open("wb") as file:
            np.savez(file, rows=rows, label=self._label(index))

    def finish(self, dataset: xarray.Dataset) -> None:
        with replacing(self.path / "result.nc") as draft:
            dataset.to_netcdf(draft, engine="scipy")

    def _chunk(self, index: int) -> Path:
        return self.path / "chunks" / f"{index:06d}.npz"

    def _label(self, index: int) -> str:
        return f"{self.description['hash']}/{self.chunk_size}/{index}"

    def _stored(self, configuration: dict[str, Any]) -> dict[str, Any]:
        try:
            stored = json.loads(self._manifest.read_bytes())
            require_readable(stored, self._manifest)
            if stored["hash"] == self.description["hash"]:
                return stored
            # Through the classes, so that parameters added since get their defaults.
            theirs = decode(stored["configuration"])
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
            raise ValueError(
                f"out={str(self.path)!r} holds another sweep, or a damaged sweep.json. "
                "Choose another folder."
            ) from error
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
