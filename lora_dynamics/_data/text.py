"""The lines of a text file, without its comments."""

import io
import re
from collections.abc import Iterator
from itertools import takewhile

Piece = tuple[int, bool, str]
"""A line's number, whether this piece begins it, and the text."""

BAD_NUMBER = re.compile(r"#[A-Z/0]+[!?]|#?N/A|n/a|NA|NULL")
"""What R and spreadsheets write for one. It is neither a comment nor a name."""

_COMMENT = re.compile(rf"\s*(?!{BAD_NUMBER.pattern})#")
_DECLARATION = re.compile(r'"?sep=([\t ,;:|~^])"?[,;]*\n')
_LONGEST_PIECE = 2**16


class Text:
    """A file that is read several times over, so that it is never held whole."""

    def __init__(self, file: io.TextIOBase) -> None:
        self._file = file
        declaration = _DECLARATION.fullmatch(file.readline(_LONGEST_PIECE))
        self.declared_delimiter = declaration[1] if declaration else None

    def pieces(self, first_line: int = 1, *, comments: bool = False) -> Iterator[Piece]:
        """The lines that are not blank, with the long ones in several pieces."""
        self._file.seek(0)
        first_line = max(first_line, 2 if self.declared_delimiter else 1)
        line, begins, wanted = 1, True, False
        while piece := self._file.readline(_LONGEST_PIECE):
            if len(piece) < _LONGEST_PIECE and piece[-1] != "\n":
                piece += "\n"
            if begins:
                comment = "#" in piece and bool(_COMMENT.match(piece))
                wanted = line >= first_line and comment == comments
                wanted = wanted and not piece.isspace()
            if wanted:
                yield line, begins, piece
            begins = piece[-1] == "\n"
            line += begins
        if wanted and not begins:
            yield line, False, "\n"

    def beginnings(self, first_line: int = 1) -> Iterator[tuple[int, str]]:
        return ((line, x) for line, begins, x in self.pieces(first_line) if begins)

    def beginning(self, line: int) -> str:
        return next(self.beginnings(line))[1].strip()

    def comment(self, line: int) -> Iterator[Piece]:
        """What follows the # on `line`, if that is a comment."""
        pieces = takewhile(lambda x: x[0] == line, self.pieces(line, comments=True))
        return ((n, begins, x.lstrip("# ") if begins else x) for n, begins, x in pieces)
