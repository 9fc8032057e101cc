"""Tables of numbers as text, the way programs, people and spreadsheets save them."""

import io
import re
from collections.abc import Iterator
from itertools import chain
from typing import IO

import numpy as np

from .. import _checks as checks
from .cells import Cells, read_cells, read_rows
from .columns import Layout, doubt_named_index, find_layout
from .delimiter import find_delimiter
from .header import Head, number, read_head
from .request import Request
from .text import Text

_MISSING = frozenset({"", "na", "n/a", "#n/a", "null", "none", "?", "-"})
_GROUPED = re.compile(r"\s*[+-]?[1-9]\d{0,2},\d{3}\s*")


def read_delimited(file: IO[bytes], request: Request) -> np.ndarray:
    """The numbers below any titles and header, and right of any index."""
    with io.TextIOWrapper(file, "utf-8-sig") as decoded:
        text = Text(decoded)
        delimiter = find_delimiter(text, request)
        head = read_head(text, delimiter, request)
        layout = find_layout(text, head, delimiter, request)
        if layout.top.size == 1:
            _require_no_gap(text, head)
        blocks = read_cells(text.pieces(layout.top.line), delimiter)
        values = np.concatenate(
            list(_numbers(_wanted(blocks, layout, request), layout))
        )
    if request.name is not None:
        return values
    table = values.reshape(-1, len(layout.wanted))
    if not layout.has_index:
        doubt_named_index(table, head, request)
    return table


def _require_no_gap(text: Text, head: Head) -> None:
    """In a lone column, "" is how a missing value is written."""
    for line, written in text.beginnings(head.above[-1].line if head.above else 1):
        if written.strip() == '""':
            raise ValueError(f"line {line} has no value. Fill it in or remove the row.")


def _wanted(
    blocks: Iterator[Cells], layout: Layout, request: Request
) -> Iterator[Cells]:
    """The cells of the wanted columns, from rows that are as long as the first."""
    top, wanted = layout.top, layout.wanted
    most = wanted.stop if request.name is None else top.size
    count = 0
    for cells in blocks:
        column, ends = cells.column, cells.ends
        stray = ~ends & ((column >= most) | (column < layout.padding))
        stray[stray] = [bool(cell.strip()) for cell in cells.text[stray]]
        if (ragged := stray | (ends & (column < top.stop))).any():
            line = cells.line[ragged.argmax()]
            row = next(x for x in read_rows(chain([cells], blocks)) if x.line == line)
            size = row.stop - min(row.start, layout.padding) if row.stop else row.size
            raise ValueError(
                f"it is ragged or truncated: line {line} has {size} values, and line "
                f"{top.line} has {top.stop - layout.padding}."
            )
        # The end of a row that stops before a wanted column stands for a missing value.
        chosen = (column < wanted.stop) & (ends | (column >= wanted.start))
        text = np.where(ends, "", cells.text)
        column = np.maximum(column, wanted.start)
        count += np.count_nonzero(chosen)
        if 8 * count > checks.MAX_BYTES:
            raise ValueError(
                f"its numbers take more than the limit of {checks.MAX_BYTES / 2**30:g} GiB."
            )
        yield Cells(text[chosen], cells.line[chosen], column[chosen], ends[chosen])


def _numbers(blocks: Iterator[Cells], layout: Layout) -> Iterator[np.ndarray]:
    """Python's `float` converts them: it is exact, as older pandas is not by default."""
    first_comma, points, decimal_commas = "", False, False
    for cells in blocks:
        text, joined = cells.text, "".join(cells.text)
        points = points or "." in joined
        if "," in joined:
            at = next(i for i, cell in enumerate(text) if "," in cell)
            first_comma = first_comma or f"{_place(cells, at)} holds {text[at]!r}"
            decimal_commas = decimal_commas or any(
                "," in cell and not _GROUPED.fullmatch(cell) for cell in text
            )
            text = np.array([cell.replace(",", ".") for cell in text], object)
        try:
            values = text.astype(float)
        except ValueError:
            values = np.array([number(cell) for cell in text], float)
        if not (finite := np.isfinite(values)).all():
            raise ValueError(_fault(cells, int(finite.argmin()), layout))
        yield values
    if first_comma and (points or not decimal_commas):
        raise ValueError(
            f"{first_comma}, whose comma could mark decimals or thousands. Save the file "
            "with decimal points and no grouping."
        )


def _place(cells: Cells, at: int) -> str:
    return f"line {cells.line[at]}, column {cells.column[at] + 1}"


def _fault(cells: Cells, at: int, layout: Layout) -> str:
    cell, place = cells.text[at].strip(), _place(cells, at)
    if cell.lower() in _MISSING:
        fault = f"{place} has no value. Fill it in or remove the row."
    else:
        fault = f"{place} holds {cell[:60]!r}, which is not a finite number."
    if cells.line[at] != layout.top.line:
        return fault
    if not layout.has_names:
        return f"{fault} If the line is a header, pass header=True."
    if (
        cells.column[at] == 0
        and len(layout.wanted) > 1
        and cell.lower() not in _MISSING
    ):
        return f"{fault} If the column is an index, leave its header cell empty."
    return fault
