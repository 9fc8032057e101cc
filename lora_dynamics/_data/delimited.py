"""Tables of numbers as text, the way people and spreadsheets save them."""

import csv
import io
import re

import numpy as np

_DELIMITERS = "\t;|,"
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
# What R and spreadsheets write for a bad number is neither a comment nor a header.
_BAD_NUMBER = re.compile(r"#[A-Z/0]+[!?]|#?N/A|n/a|NA|NULL")
# Nor is a lone decimal in a form that `float` refuses, such as (1.25) or 1,234.5.
_DRESSED = re.compile(r"[($€£<>~]?-?\d[\d\s,]*[.,．]\d+[)*-]?")
_COMMENT = re.compile(rf"\s*(?!{_BAD_NUMBER.pattern})#")
_MISSING = frozenset({"", "na", "n/a", "#n/a", "null", "none", "?", "-"})

Row = tuple[int, list[str]]
"""A line's number, and its cells."""


def read_delimited(content: bytes, name: str | None) -> np.ndarray:
    """The rows of numbers below any titles and header, or the column called `name`."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(
            "it is not IDX, npz or UTF-8 text. Save it as UTF-8."
        ) from None
    rows, delimiter = _rows(text.replace("\N{MINUS SIGN}", "-"))
    header, rows = _split(rows, name)
    columns = _columns(rows, header)
    if name is None:
        return _table(rows, columns)
    column = _named_column(name, header, rows, delimiter)
    return _table(rows, slice(column, column + 1))[:, 0]


def _split(rows: list[Row], name: str | None) -> tuple[list[str], list[Row]]:
    """The header, if there is one, and the rows of data."""
    filled = [row for row in rows if _filled(row[1])]
    first = next((i for i, (_, cells) in enumerate(filled) if _is_data(cells)), None)
    if first is None:
        raise ValueError("it holds no rows of numbers.")
    header: list[str] = []
    for _, cells in filled[:first]:
        words = [cell.strip() for cell in cells]
        # Units may follow the names, but a line with a figure in it may be bad data.
        follows = name in header and name not in words and len(words) == len(header)
        if not follows or re.search(r"\b\d", " ".join(words)):
            header = words
    if len(filled[first][1]) > 1:
        return header, filled[first:]
    # In a lone column, "" is how a missing value is written.
    end_of_titles = filled[first - 1][0] if first else 0
    return header, [row for row in rows if row[0] > end_of_titles]


def _named_column(name: str, header: list[str], rows: list[Row], delimiter: str) -> int:
    if header.count(name) != 1:
        raise ValueError(f"name must be one of the columns {header}; got {name!r}.")
    line, values = rows[0][0], _filled(rows[0][1])
    # R gives its row labels, which are words or whole numbers, no name.
    unnamed = len(header) < values and not any(
        (_number(x[0]) or 0) % 1 for _, x in rows
    )
    # Between spaces, a name of two words shifts all that follow it.
    shifted = delimiter == " " and len(header) > values and name != header[0]
    if unnamed or shifted:
        raise ValueError(
            f"its header has {len(header)} names and line {line} has {values} values, so "
            f"the column {name!r} is ambiguous. Give every column one name."
        )
    return header.index(name)


def _rows(text: str) -> tuple[list[Row], str]:
    """The lines that hold anything but a comment, and what separates their cells."""
    file = io.StringIO(text, newline=None)
    lines = ["" if _COMMENT.match(line) else line for line in file]
    # The end of the file has no titles, whose punctuation could mislead.
    numeric = (line for line in reversed(lines) if re.search(r"\d", line))
    last = re.sub(r'"[^"]*"', "x", next(numeric, "")).strip(" \n")
    delimiter = next(
        (each for each in _DELIMITERS if each in last), " " if " " in last else ","
    )
    reader = csv.reader(
        (line.strip(" \n") for line in lines),
        delimiter=delimiter,
        skipinitialspace=True,
    )
    try:
        rows = [(reader.line_num, x) for x in reader if _filled(x) or x == [""]]
    except csv.Error as cause:
        raise ValueError(f"line {reader.line_num} is not valid CSV: {cause}.") from None
    return rows, delimiter


def _columns(rows: list[Row], header: list[str]) -> slice:
    """The columns in use. Spreadsheets pad a table with empty cells on either side."""
    top_line, top = rows[0]
    for line, cells in rows:
        if not _filled(cells):
            raise ValueError(f"line {line} has no value. Fill it in or remove the row.")
        if len(cells) < _filled(top) or _filled(cells) > len(top):
            raise ValueError(
                f"it is ragged or truncated: line {line} has {_filled(cells)} values, "
                f"and line {top_line} has {_filled(top)}."
            )
    counts_up = len(top) > 1 and top == [str(i) for i in range(len(top))]
    if counts_up and not header and rows[1:] and all("." in x for x in rows[1][1]):
        raise ValueError(
            f"line {top_line} counts 0, 1, …, and could be a header or data. Start it "
            "with # if it is a header, or write 0.0 for 0 if it is data."
        )
    lines = [cells for _, cells in rows] + ([header] if len(header) == len(top) else [])
    first = min(next(i for i, x in enumerate(cells) if x.strip()) for cells in lines)
    return slice(first, max(map(_filled, lines)))


def _filled(cells: list[str]) -> int:
    """How many cells there are, up to the last that holds something."""
    return next((i for i in range(len(cells), 0, -1) if cells[i - 1].strip()), 0)


def _is_data(cells: list[str]) -> bool:
    """One number is enough, so that a first row with a fault is not taken for a header."""
    numeric = any(_number(cell) is not None for cell in cells)
    dressed = len(cells) == 1 and bool(_DRESSED.fullmatch(cells[0]))
    return (
        numeric or dressed or all(_BAD_NUMBER.fullmatch(cell.strip()) for cell in cells)
    )


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return None


def _table(rows: list[Row], columns: slice) -> np.ndarray:
    try:
        table = np.array([cells[columns] for _, cells in rows], float)
        if np.isfinite(table).all() and table.size:
            return table
    except ValueError:
        pass
    return _table_cell_by_cell(rows, columns)


def _table_cell_by_cell(rows: list[Row], columns: slice) -> np.ndarray:
    """The slow way, which reads decimal commas and finds the cell that is at fault."""
    every = [cell.strip() for _, cells in rows for cell in cells[columns]]
    decimal_comma = not any("." in cell for cell in every) and any(
        "," in cell and not _GROUPED.fullmatch(cell) for cell in every
    )

    def read(line: int, cells: list[str], column: int) -> float:
        cell = cells[column].strip() if column < len(cells) else ""
        place, value = f"line {line}, column {column + 1}", _number(cell)
        if cell.lower() in _MISSING:
            raise ValueError(f"{place} has no value. Fill it in or remove the row.")
        if value is None or not np.isfinite(value):
            raise ValueError(f"{place} holds {cell!r}, which is not a finite number.")
        if "," in cell and not decimal_comma:
            raise ValueError(
                f"{place} holds {cell!r}, whose comma could mark decimals or thousands. "
                "Save the file with decimal points and no grouping."
            )
        return value

    wanted = range(columns.start, columns.stop)
    return np.array([[read(*row, column) for column in wanted] for row in rows])
