"""Using a folder for a sweep: only if it is this sweep's, and only one writer at a time."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import xarray

from .._storage.differences import differences
from .._storage.sweep_folder import Manifest, SweepFolder, hash_of
from .plan import Plan
from .team import Team
from .users_code import is_unknowable
from .version_1 import Version1

_MOST_NAMED = 8
_KEYWORDS = {
    f"tolerances[{i}]": name for i, name in enumerate(["rtol", "atol", "max_steps"])
}
_UNKNOWABLE = (
    "its model runs Python code that JAX cannot trace, such as a callback, so nothing "
    "shows whether that code has changed"
)


class Checkpoints:
    """The chunks of one sweep. `order` lists its real axes, the fastest last."""

    def __init__(
        self, folder: SweepFolder, manifest: Manifest, order: list[str], old: Version1
    ) -> None:
        self.chunk_size = manifest.chunk_size
        self._folder, self._manifest, self._old = folder, manifest, old
        layout = f"{manifest.chunk_size}/{','.join(order)}"
        self._label = f"{hash_of(manifest.configuration)}/{layout}"
        self._declared = False

    def read(self, index: int) -> np.ndarray | None:
        rows = self._folder.read(index, self._label)
        if rows is None and self._manifest.version_1_hash:
            rows = self._folder.read(index, _version_1_label(self._manifest))
            return None if rows is None else self._old.upgraded(rows)
        return rows

    def write(self, index: int, rows: np.ndarray) -> None:
        # Not before the first result, so that a call that fails leaves the folder free.
        if not self._declared:
            self._folder.declare(self._manifest)
            self._declared = True
        self._folder.write(index, self._label, rows)

    def finish(self, dataset: xarray.Dataset) -> None:
        self._folder.finish(dataset)


@contextmanager
def checkpoints_in(
    out: Path | None, plan: Plan, chunk_size: int, team: Team
) -> Iterator[Checkpoints | None]:
    """The processes of `team` are one writer: it is enough that one has the lock."""
    if out is None:
        team.exchange("locks")
        yield None
        return
    folder, old = SweepFolder(out), Version1(plan)
    wanted = Manifest(plan.identity, chunk_size)
    _resumed(folder, wanted, old)  # A folder that is refused must be left as it is.
    with folder.held() as locked:
        claims = team.exchange("locks", str(folder.path) if locked else None)
        if str(folder.path) not in claims:
            raise ValueError(
                f"out={str(folder.path)!r} is being written by another sweep. Wait for "
                "it to end, or choose another folder."
            )
        manifest = _resumed(folder, wanted, old)  # Now that nobody else can change it.
        if is_unknowable(wanted.configuration):
            message = f"This sweep cannot be resumed if it stops: {_UNKNOWABLE}."
            warnings.warn(message, stacklevel=4)
        yield Checkpoints(folder, manifest, plan.order, old)


def _resumed(folder: SweepFolder, wanted: Manifest, old: Version1) -> Manifest:
    """The manifest to go on with, which keeps the chunk size of the first run."""
    if (stored := folder.manifest()) is None:
        return wanted
    ours, theirs, obstacle = wanted.configuration, stored.configuration, None
    with folder.unless_damaged():
        if stored.format_version == 1:
            obstacle = old.obstacle(theirs, folder.chunks(_version_1_label(stored)))
            theirs = old.translated(theirs, ours)
        differing = _named(ours, theirs)
    if differing and not obstacle:
        raise ValueError(
            f"out={str(folder.path)!r} holds another sweep, which differs in its "
            f"{differing}. Choose another folder."
        )
    if stored.format_version == 1:
        obstacle = obstacle or old.correction()
    elif is_unknowable(ours):
        obstacle = _UNKNOWABLE
    if obstacle:
        raise ValueError(
            f"The sweep in out={str(folder.path)!r} cannot be resumed: {obstacle}. Its "
            "files are left as they are. Choose another folder."
        )
    # Chunks bear the hash of the configuration as it was first written.
    configuration = ours if stored.format_version == 1 else theirs
    return Manifest(configuration, stored.chunk_size, stored.version_1_hash)


def _named(ours: Any, theirs: Any) -> str:
    paths = [_KEYWORDS.get(path, path) for path in differences(ours, theirs)]
    if "precision" in paths:  # Every number differs with it.
        there, here = (each["dict"]["precision"] for each in (theirs, ours))
        return f"precision: {there} there, and {here} here"
    more = [f"{len(paths) - _MOST_NAMED} more"] if len(paths) > _MOST_NAMED else []
    return " and ".join(paths[:_MOST_NAMED] + more)


def _version_1_label(manifest: Manifest) -> str:
    return f"{manifest.version_1_hash}/{manifest.chunk_size}"
