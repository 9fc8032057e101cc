"""Colours, line styles and the papers' symbols."""

import re

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.", ":")
_MARKERS = "osD^vP"

_SYMBOLS = {
    "tau": r"$\tau$",
    "error": r"generalisation error $\epsilon$",
    "similarity": "task similarity $V$",
    "beta": r"$\beta$",
    "rank": "rank $r$",
    "noise": r"label noise $\sigma$",
    **{f"eta_{x}": rf"$\eta_{x}$" for x in "JhAD"},
    **{x: f"${x}$" for x in "KMNQRUTSVDh"},
    **{x: rf"$\{x}$" for x in ("Phi", "Xi", "Gamma", "Lambda")},
    **{f"{x}_adapted": rf"$\tilde{{{x}}}$" for x in "QRU"},
}


def label(name: object) -> str:
    name = str(name)
    if match := re.fullmatch(r"d(\w+?)_d(\w+)", name):
        return f"∂ {label(match[1])} / ∂ {label(match[2])}"
    return _SYMBOLS.get(name, name.replace("_", " "))


def axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def dash(index: int) -> str:
    return _DASHES[index % len(_DASHES)]


def marker(index: int) -> str:
    return _MARKERS[index % len(_MARKERS)]
