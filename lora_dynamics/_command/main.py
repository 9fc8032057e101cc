"""The entry point: parse, run, and turn any complaint into one line."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from platformdirs import user_cache_path

from .arguments import parse


def main(argv: Sequence[str] | None = None) -> int:
    try:
        settings = parse(argv)
        _prepare_environment()
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            return _run(settings)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, TypeError, OSError, argparse.ArgumentTypeError) as error:
        _say("error", error)
        return 2
    except KeyboardInterrupt:
        _say("error", "interrupted")
        return 130


def _run(settings: dict[str, Any]) -> int:
    # These imports load JAX, which takes a second or two.
    if settings["command"] == "figures":
        from . import figures

        del settings["command"]
        return figures.run(**settings)
    from . import jobs

    return jobs.run(settings)


def _prepare_environment() -> None:
    os.environ.setdefault(
        "JAX_COMPILATION_CACHE_DIR", str(user_cache_path("lora-dynamics"))
    )
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
    os.environ.setdefault("MPLBACKEND", "Agg")


def _say(kind: str, message: object) -> None:
    print(f"lora-dynamics: {kind}:", *str(message).split(), file=sys.stderr)
