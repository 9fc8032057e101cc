"""What separates the cells of a table."""

import re
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

from .request import Request
from .text import Text

NO_DELIMITER = "\n"

_DIGIT = re.compile(r"\d")
_QUOTED = re.compile(r'"[^"]*"')
_LONE_NUMBER = re.compile(r" *[-+−]?\d+(,\d+([eE][-+]?\d+)?)?\s*")


class _Commas(NamedTuple):
    """What lines such as 0,5 tell of whether they hold one number or two."""

    some_lines_lack_one: bool
    before_padding_zero: bool
    after_row_numbers: bool


def find_delimiter(text: Text, request: Request) -> str:
    if text.declared_delimiter:
        return text.declared_delimiter
    # The end of the file has no titles, whose punctuation could mislead.
    last = ""
    for _, line in text.beginnings():
        last = line if _DIGIT.search(line) else last
    last = _QUOTED.sub('"', last).strip(" \n")
    if re.match(r'" [-\d]', last):  # R's row names, perhaps before decimal commas.
        return " "
    delimiter = next((each for each in "\t;|, " if each in last), ",")
    if delimiter == "," and request.header is not False and _is_lone(text, request):
        return NO_DELIMITER
    return delimiter


def _is_lone(text: Text, request: Request) -> bool:
    """Whether it is one column with decimal commas, which no semicolon gives away."""
    lines, above, gap = text.beginnings(), (0, ""), False
    for number, line in lines:
        if re.match(r' *[-+−"]?\d', line):
            lines, gap = chain([(number, line)], lines), number > above[0] + 1
            break
        above = number, line
    if "," in _QUOTED.sub("", above[1]):
        return False
    if (commas := _survey(line for _, line in lines)) is None:
        return False
    if not (title := above[1].strip('" \n')):
        if commas.before_padding_zero:
            request.doubt(
                "Its commas could mark decimals, but it was read as two columns. Add a "
                "line with the one column's name, or pass header=False."
            )
        return bool(request.header) and commas.some_lines_lack_one
    if commas.some_lines_lack_one or request.header:
        return True
    one_word = not gap and " " not in title
    if request.name == title or (
        one_word and len(title) <= 2
    ):  # Too short for a title.
        if commas.after_row_numbers:
            request.doubt(
                "Its lines begin 1, 2, …, as R's row names do, but it was read as one "
                "column with decimal commas. Pass header=True to confirm that."
            )
        return True
    lone = one_word or commas.before_padding_zero
    request.doubt(
        f"{title!r} could name one column with decimal commas (header=True), or be the "
        f"title of two (header=False). It was read as {'one' if lone else 'two'}."
    )
    return lone


def _survey(lines: Iterable[str]) -> _Commas | None:
    """None, unless each line could be one number and some have a comma."""
    some, lacking, padded, counts, decimals = False, False, False, True, ","
    for row, line in enumerate(lines, 1):
        if not (number := _LONE_NUMBER.fullmatch(line)):
            return None
        lacking = lacking or not decimals  # The last line may merely be cut short.
        decimals = number[1] or ""
        some = some or bool(decimals)
        padded = padded or (decimals.startswith(",0") and len(decimals) > 2)
        counts = counts and line.startswith(f"{row},")
    return _Commas(lacking, padded, counts) if some else None
