"""The check on every argument that names a file."""

import os
from pathlib import Path
from typing import Any


def as_path(path: Any) -> Path:
    """Without this, `open` would take a number for a file descriptor."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be a str or a Path, got {type(path).__name__}.")
    return Path(os.fsdecode(path))
