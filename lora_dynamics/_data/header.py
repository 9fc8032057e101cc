"""Where the titles and the header of a table end, and its data begins."""

import re
from collections import deque
from itertools import islice, pairwise
from typing import NamedTuple

from .cells import Row, read_cells, read_rows
from .request import Request
from .text import BAD_NUMBER, Text

# A lone decimal in a form that `float` refuses, such as (1.25) or 1,234.5, is no title.
_DRESSED = re.compile(r"[($€£<>~]?-?\d[\d\s,]*[.,．]\d+[)*-]?")
_WHOLE = re.compile(r"-?\d{1,18}")
_MOST_TITLES = 100
_SAMPLED_CELLS = 2000


class Head(NamedTuple):
    """The rows `above` the data, its first `rows`, and a `comment` just above those."""

    above: list[Row]
    rows: list[Row]
    comment: Row | None


def read_head(text: Text, delimiter: str, request: Request) -> Head:
    rows = read_rows(read_cells(text.pieces(), delimiter), request.name)
    above: deque[Row] = deque(maxlen=_MOST_TITLES)
    for top in rows:
        if _is_data(top):
            break
        above.append(top)
    else:
        raise ValueError("it holds no rows of numbers.")
    sample = [top, *islice(rows, 2 + _SAMPLED_CELLS // top.size)]
    comment = read_rows(read_cells(text.comment(top.line - 1), delimiter), request.name)
    head = Head(list(above), sample, next(comment, None))
    if request.header is False:
        return Head([], sample, None)
    if not _top_is_header(head, request):
        _doubt_lost_value(head, request)
        return head
    if len(sample) == 1:
        raise ValueError("it holds no rows of numbers below its header.")
    return Head([*above, top], sample[1:], None)


def number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return None


def is_whole(cell: str) -> bool:
    return bool(_WHOLE.fullmatch(cell))


def counts_up(cells: list[str], start: int) -> bool:
    return bool(cells) and cells == [str(start + i) for i in range(len(cells))]


def adjoining(rows: list[Row]) -> list[Row]:
    """The last of `rows`, as far back as no blank line parts them."""
    gaps = [i for i, (a, b) in enumerate(pairwise(rows), 1) if b.line > a.line + 1]
    return rows[max(gaps, default=0) :]


def _is_data(row: Row) -> bool:
    """One number is enough, so that a first row with a fault is not taken for a header."""
    cells = row.cells
    after_label = cells[1:] if len(cells) > 2 else cells
    return (
        any(number(cell) is not None for cell in cells)
        or (len(cells) == 1 and bool(_DRESSED.fullmatch(cells[0])))
        or (bool(cells) and all(map(BAD_NUMBER.fullmatch, after_label)))
    )


def _doubt_lost_value(head: Head, request: Request) -> None:
    """A lone column's first value has no neighbour to show that "about 5" is data."""
    top = head.rows[0]
    lines = adjoining([*head.above, top])[:-1]
    if top.size == 1 and len(lines) > 1 and request.name is None:
        words = " ".join(lines[-1].cells)
        if re.search(r"\b\d", words):
            request.doubt(
                f"Line {lines[-1].line} ({words}) could be a faulty value, but was read "
                "as a header. Correct it, or pass header=True."
            )


def _top_is_header(head: Head, request: Request) -> bool:
    """Whether the first row with a number in it names the columns, as 0,1,2 may."""
    top = head.rows[0]
    if _heads_an_index(head, request):
        return True
    if _has_names_above(head, request):
        return False
    if top.matches and not any(row.matches for row in head.above):
        return True
    if not request.header:
        return _guess_header(head, request)
    # Names with spaces in them, or in a comment, need not line up with the columns.
    wordy = head.comment or any(row.stop >= top.stop for row in head.above)
    looks = _words(top) or counts_up(_numbers(top), 0) or _alone_is_whole(head)
    return bool(looks or not wordy)


def _heads_an_index(head: Head, request: Request) -> bool:
    """Whether the first row lacks the cell that begins the next, as ,0,1,2 does."""
    if len(head.rows) < 2:
        return False
    top, below = head.rows[:2]
    if any(row.start < top.start for row in adjoining([*head.above, top])[-2:]):
        return False  # The header has that cell, so a value is missing.
    from_zero, label = counts_up(_numbers(top), 0), below.cells[0]
    is_index = label == "0" or (bool(label) and number(label) is None)
    if top.start > below.start:
        return request.header or from_zero or is_index
    short = top.stop == below.stop - 1 and not head.above
    return short and from_zero and is_index


def _has_names_above(head: Head, request: Request) -> bool:
    top = head.rows[0]
    rows = adjoining([*head.above, top])[:-1]
    if head.comment and (request.header or head.comment.matches):
        rows = [head.comment]
    fitting = [row for row in rows if max(top.stop - 1, 1) <= row.stop <= top.size]
    if not fitting:
        return False
    # Names that repeat are the upper level of pandas's MultiIndex.
    names = _words(fitting[-1])
    return len(set(names)) == len(names) or not _alone_is_whole(head)


def _guess_header(head: Head, request: Request) -> bool:
    top, *below = head.rows
    numbers, words = _numbers(top), _words(top)
    if not below or any(map(BAD_NUMBER.fullmatch, words)):
        return False
    from_zero, several = counts_up(numbers, 0), len(numbers) > 1
    if words:
        first = int(numbers[0]) if several and is_whole(numbers[0]) else 0
        doubtful = guess = counts_up(numbers, first)
    else:
        doubtful = from_zero or (several and _alone_is_whole(head))
        points = all("." in cell for cell in below[0].cells)
        guess = from_zero and several and points and not head.above
    if doubtful:
        shown = ", ".join(top.cells[:3] + ["…"] * (top.size > 3))
        request.doubt(
            f"Line {top.line} ({shown}) could be a header or data, and was read as "
            f"{'a header' if guess else 'data'}. Pass header=True or header=False."
        )
    return guess


def _alone_is_whole(head: Head) -> bool:
    """Whether the first row is written as whole numbers, and no cell below it is."""
    top, *below = head.rows
    under = [cell for row in below for cell in _numbers(row)]
    return (
        all(map(is_whole, _numbers(top)))
        and bool(under)
        and not any(map(is_whole, under))
    )


def _numbers(row: Row) -> list[str]:
    return [cell for cell in row.cells if number(cell) is not None]


def _words(row: Row) -> list[str]:
    return [cell for cell in row.cells if cell and number(cell) is None]
