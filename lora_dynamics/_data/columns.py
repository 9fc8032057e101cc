"""Which columns of a table hold its data, and which are an index or padding."""

import re
from typing import NamedTuple

import numpy as np

from .cells import Row
from .header import Head, adjoining, counts_up, is_whole, number
from .request import Request
from .text import Text

_INDEX_NAME = re.compile(r"(?i)(.*[_ .])?(id|idx|index)|row|key|unnamed: 0|level_0")
_QUOTED_LABEL = re.compile(r'("[^"]*"[\s,;|])+[^"\s,;|]')
_PROSE = re.compile(r", |^[A-Z][a-z]+ [a-z]")
_MOST_LEVELS = 3
_COMPARED_ROWS = 1000


class Layout(NamedTuple):
    """The data starts at the row `top`. Columns left of `padding` must be empty."""

    top: Row
    wanted: range
    padding: int
    has_names: bool
    has_index: bool


def find_layout(text: Text, head: Head, delimiter: str, request: Request) -> Layout:
    top, names = head.rows[0], _names(head, request.name)
    aligned = [names] if names and names.size == top.size else []
    padding = min((row.start for row in head.rows + aligned if row.stop), default=0)
    start, shift = padding, 0
    levels = adjoining([row for row in head.above if row.stop >= top.stop])
    corner = min((row.start for row in levels), default=0)
    if padding < corner < top.stop:
        start = corner
        # Only under several levels of names does pandas give the index's name a row.
        if len(levels) == 1 and head.above[-1].size == top.size:
            top = next((x for x in head.above if x.line > levels[0].line), top)
    elif names in head.above[-1:] and names and _is_short(text, head, names, request):
        start = shift = 1
    found = bool(aligned or shift), start > padding
    if request.name is None:
        stop = max(row.stop for row in [head.rows[0], *aligned])
        return Layout(top, range(start, stop), padding, *found)
    column = shift + _named_column(request.name, names, head, delimiter, shift)
    return Layout(top, range(column, column + 1), 0, *found)


def doubt_named_index(table: np.ndarray, head: Head, request: Request) -> None:
    """An index with a name, or with no header over it, looks like any other column."""
    name = next((row.cells[0] for row in head.above[::-1] if row.cells), "")
    grid = 1
    for levels in range(1, min(table.shape[1], _MOST_LEVELS + 1)):
        column = table[:, levels - 1]
        if (column % 1).any():
            return
        distinct = len(np.unique(column))
        grid *= distinct
        if levels == 1:
            counts = len(table) > 2 and np.ptp(column) == len(table) - 1
            is_index = counts or bool(_INDEX_NAME.fullmatch(name))
        else:
            keys = table[:_COMPARED_ROWS, :levels]
            is_index = 1 < distinct < grid and len(np.unique(keys, axis=0)) == len(keys)
        if grid == len(table) and is_index:
            which = "column" if levels == 1 else f"{levels} columns"
            request.doubt(
                f"Its first {which} could be an index, which [:, {levels}:] would drop. "
                f"Pass header={bool(head.above)} to read every column without this warning."
            )
        if grid >= len(table):
            return


def _names(head: Head, name: str | None) -> Row | None:
    names = None
    for row in head.above:
        # Units may follow the names, but a line with a figure in it may be bad data.
        follows = names and names.matches and not row.matches and row.size == names.size
        if not follows or re.search(r"\b\d", " ".join(row.cells)):
            names = row
    if head.comment and name is not None and not (names and names.matches):
        return head.comment if head.comment.matches or not names else names
    return names


def _is_short(text: Text, head: Head, names: Row, request: Request) -> bool:
    """Whether `names` is a header that leaves out the index, as R's write.table does.

    A title may have as many cells by chance, so the first column must agree.
    """
    top = head.rows[0]
    if names.stop != top.stop - 1 or names.size >= top.size or not names.stop:
        return False
    labels = [row.cells[0] for row in head.rows]
    title, first_row = text.beginning(names.line), text.beginning(top.line)
    quoted_as_in_R = title.startswith('"') and _QUOTED_LABEL.match(first_row)
    words = all(label and number(label) is None for label in labels)
    if request.header or quoted_as_in_R or words:
        return True
    counts = len(labels) > 1 and (counts_up(labels, 0) or counts_up(labels, 1))
    if request.name is not None:
        return counts
    if top.line > names.line + 1:
        return False
    distinct = all(map(is_whole, labels)) and len(set(labels)) == len(labels)
    prose = " " in "".join(names.cells) or _PROSE.search(title) or len(head.above) > 1
    several = names.stop > 1
    guess = distinct and not prose and (counts or several)
    if (distinct or several) and not (guess and counts and several):
        request.doubt(
            f"Line {names.line} could be a header with no name for an index "
            "(header=True), or a title (header=False). The first column was "
            f"{'dropped' if guess else 'kept'}."
        )
    return guess


def _named_column(
    name: str, names: Row | None, head: Head, delimiter: str, shift: int
) -> int:
    if names is None or len(names.matches) != 1:
        known = names.cells if names else []
        raise ValueError(f"name must be one of the columns {known}; got {name!r}.")
    top, size = head.rows[0], names.size + shift
    # A first column of fractions is no index, so the names then start with it.
    unnamed = size < top.stop and not any(
        (number(row.cells[0]) or 0) % 1 for row in head.rows
    )
    # Between spaces, a name of two words shifts all that follow it.
    shifted = delimiter == " " and size > top.stop and names.matches != [0]
    if unnamed or shifted:
        raise ValueError(
            f"its header has {names.size} names and line {top.line} has {top.stop} "
            f"values, so the column {name!r} is ambiguous. Give every column one name."
        )
    return names.matches[0]
