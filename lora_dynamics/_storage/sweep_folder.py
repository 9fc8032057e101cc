"""The folder in which a sweep keeps its finished chunks."""

import hashlib
import json
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
import xarray

from .. import _checks as checks
from .files import DRAFT_SUFFIX, malformed, read_arrays, replacing, stamp, write_arrays
from .netcdf import write_dataset

FORMAT_VERSION = 2

_LOCK = ".lock"


def sweep_stamp() -> dict[str, Any]:
    return stamp(FORMAT_VERSION)


def hash_of(configuration: Any) -> str:
    return hashlib.sha256(json.dumps(configuration).encode()).hexdigest()


class Manifest(NamedTuple):
    """Which sweep a folder holds."""

    configuration: Any
    """All that decides the numbers, encoded."""
    chunk_size: int
    version_1_hash: str | None = None
    """The hash on any chunks that were written in format version 1."""
    format_version: int = FORMAT_VERSION


class SweepFolder:
    """`sweep.json` says which sweep this is, `chunks/` holds its parts, `result.nc` all."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self._manifest = self.path / "sweep.json"
        self._chunks, self._result = self.path / "chunks", self.path / "result.nc"
        self._writing, self._held = threading.Lock(), False

    def manifest(self) -> Manifest | None:
        """None if the folder is free. Raises if it holds anything but a sweep."""
        if self.path.exists() and not self.path.is_dir():
            raise self._occupied()
        entries = list(self.path.iterdir()) if self.path.exists() else []
        if self._manifest not in entries:
            if any(x.suffix != DRAFT_SUFFIX and x.name != _LOCK for x in entries):
                raise self._occupied()
            return None
        with self.unless_damaged():
            stored = json.loads(self._manifest.read_bytes())
            version = checks.integer("format_version", stored["format_version"], 1)
        if version > FORMAT_VERSION:
            raise ValueError(
                f"{self._manifest} has format version {version}, and this release reads "
                f"up to {FORMAT_VERSION}. Upgrade lora-dynamics."
            )
        with self.unless_damaged():
            if stored["hash"] != hash_of(stored["configuration"]):
                raise ValueError("its hash is not that of its configuration.")
            return Manifest(
                stored["configuration"],
                checks.integer("chunk_size", stored["chunk_size"], 1),
                stored["hash"] if version == 1 else stored["version_1_hash"],
                version,
            )

    def unless_damaged(self) -> AbstractContextManager[None]:
        return malformed(
            f"out={str(self.path)!r} holds another sweep, or a damaged sweep.json"
        )

    @contextmanager
    def held(self) -> Iterator[bool]:
        """Allow writing, and tell whether this process got the lock.

        The system frees the lock of a process that is killed.
        """
        for place, is_fit in (self._chunks, Path.is_dir), (self._result, Path.is_file):
            if place.exists() and not is_fit(place):
                raise self._occupied()
            checks.output_path("out", place)
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / _LOCK)
        with suppress(filelock.Timeout):
            lock.acquire(blocking=False)
        try:
            self._held = True
            yield lock.is_locked
        finally:
            with self._writing:  # A worker that outlives the sweep must write no more.
                self._held = False
            lock.release()

    def declare(self, manifest: Manifest) -> None:
        content = sweep_stamp() | {"hash": hash_of(manifest.configuration)}
        with self._writing:
            if self._held:
                with replacing(self._manifest) as draft:
                    draft.write_text(json.dumps(content | manifest._asdict()))

    def read(self, index: int, label: str) -> np.ndarray | None:
        """A finished chunk; None if it is missing, damaged or from elsewhere."""
        try:
            chunk = read_arrays(self._chunk(index))
            return chunk["rows"] if chunk["label"] == f"{label}/{index}" else None
        except (OSError, KeyError, ValueError):
            return None

    def chunks(self, label: str) -> Iterator[np.ndarray]:
        """All that `read` would give."""
        names = (path.stem for path in self._chunks.glob("*.npz"))
        found = (self.read(int(name), label) for name in names if name.isdecimal())
        return (rows for rows in found if rows is not None)

    def write(self, index: int, label: str, rows: np.ndarray) -> None:
        with self._writing:
            if self._held:
                write_arrays(self._chunk(index), rows=rows, label=f"{label}/{index}")

    def finish(self, dataset: xarray.Dataset) -> None:
        write_dataset(self._result, dataset)

    def _chunk(self, index: int) -> Path:
        return self._chunks / f"{index:06d}.npz"

    def _occupied(self) -> ValueError:
        return ValueError(
            f"out must be a new or empty folder, or hold this sweep, and {self.path} "
            "holds something else."
        )
