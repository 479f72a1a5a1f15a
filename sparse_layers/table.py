"""Plain-text tables."""

from __future__ import annotations

import unicodedata
from collections.abc import Collection, Sequence


def format_table(rows: Sequence[Sequence[str]], right_aligned: Collection[int] = ()) -> str:
    """Align `rows` in columns. Control characters in a cell are shown as escapes."""
    cells = [[_printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells)]

    def padded(index: int, cell: str) -> str:
        padding = " " * (widths[index] - _width(cell))
        return padding + cell if index in right_aligned else cell + padding

    return "\n".join("  ".join(padded(*c) for c in enumerate(row)).rstrip() for row in cells)


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _width(text: str) -> int:
    """Columns on a terminal, where a Chinese character takes two."""
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)
