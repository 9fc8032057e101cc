"""Lines split into cells, by pandas, a block at a time.

pandas spends about a kilobyte on each column, far more than a wide table holds. So it
is given one long column: the delimiter is its end of line, and a marked cell with the
line's number begins each row.
"""

import io
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from .text import Piece

_MARK = "\U0010ffff"  # No text has it, and it sorts after all that does.
_UNUSED = "\x1f"
_BLOCK = 2**15
_KEPT = 1000


class Cells(NamedTuple):
    """Cells in reading order. One more follows each row's last, at which it `ends`."""

    text: np.ndarray
    line: np.ndarray
    column: np.ndarray
    ends: np.ndarray


class Row(NamedTuple):
    """As much of a row as tells a header from data.

    Attributes:
        cells: Those at its beginning, stripped.
        size: How many cells it has.
        start, stop: The range of columns outside which its cells are empty.
        matches: The columns that hold the name that was looked for.
    """

    line: int
    cells: list[str]
    size: int
    start: int
    stop: int
    matches: list[int]


def read_cells(pieces: Iterable[Piece], delimiter: str) -> Iterator[Cells]:
    import pandas as pd

    line, column = 0, 0
    try:
        with pd.read_csv(
            _Stream(_marked(pieces, delimiter)),  # pyright: ignore[reportArgumentType]
            sep=_UNUSED,
            lineterminator=delimiter,
            names=["cell"],
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            chunksize=_BLOCK,
        ) as blocks:
            for block in blocks:
                text = block["cell"].to_numpy()
                text = text[text != ""] if delimiter == " " else text
                ends = text >= _MARK
                row = np.cumsum(ends) - ends
                lines = np.array([line, *(int(mark[1:]) for mark in text[ends])])
                starts = np.append(-column, np.flatnonzero(ends) + 1)
                cells = Cells(
                    text, lines[row], np.arange(len(text)) - starts[row], ends
                )
                yield cells if line else Cells(*(each[1:] for each in cells))
                line, column = lines[-1], len(text) - starts[-1]
    except pd.errors.ParserError as cause:
        # Python 3.11 raises Ctrl-C without a value, and pandas then reports it as this.
        if "Calling read(nbytes) on source failed" in str(cause):
            raise KeyboardInterrupt from None
        if "EOF inside string" not in str(cause):
            raise
        raise ValueError(
            f"a quote on or after line {max(line, 1)} is never closed."
        ) from None


def read_rows(blocks: Iterable[Cells], name: str | None = None) -> Iterator[Row]:
    kept, matches, start, stop = [], [], 0, 0
    for block in blocks:
        for cell, line, column, ends in zip(*(x.tolist() for x in block), strict=True):
            if ends:
                yield Row(line, kept, column, start, stop, matches)
                kept, matches, start, stop = [], [], 0, 0
                continue
            if _MARK in cell:  # It was quoted, and ran over several lines.
                cell = re.sub(rf"(?s).{_MARK}\d+.", "", cell)
            if cell := cell.strip():
                start, stop = start if stop else column, column + 1
            if cell == name:
                matches.append(column)
            if column < _KEPT:
                kept.append(cell)


def _marked(pieces: Iterable[Piece], delimiter: str) -> Iterator[str]:
    """The lines that have a filled cell, each after its mark."""
    padding = f' \t\N{NO-BREAK SPACE}"\n{delimiter}'
    for line, begins, piece in pieces:
        empty = begins and piece[-1] == "\n" and not piece.strip(padding)
        if empty and piece.count('"') % 2 == 0:  # Else it closes a cell of many lines.
            continue
        mark = f"{_MARK}{line}{delimiter}" if begins else ""
        yield mark + piece.replace(_MARK, "\ufffd").replace("\n", delimiter)
    yield f"{_MARK}0{delimiter}"


class _Stream(io.TextIOBase):
    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces = pieces

    def read(self, size: int | None = -1, /) -> str:
        text = io.StringIO()
        for piece in self._pieces:
            text.write(piece)
            if text.tell() >= _BLOCK:
                break
        # pandas would cut a cell short at either control character.
        plain = text.getvalue().replace("\0", "\ufffd").replace(_UNUSED, "\ufffd")
        return plain.replace("\N{MINUS SIGN}", "-")
