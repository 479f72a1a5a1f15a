"""Tables and lists for people to read."""

from __future__ import annotations

import html
import unicodedata
from collections.abc import Collection, Iterable, Sequence


def format_table(rows: Sequence[Sequence[str]], right_aligned: Collection[int] = ()) -> str:
    """Align `rows` in columns. Control characters in a cell are shown as escapes."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_display_width, column)) for column in zip(*cells)]

    def padded(index: int, cell: str) -> str:
        padding = " " * (widths[index] - _display_width(cell))
        return padding + cell if index in right_aligned else cell + padding

    return "\n".join("  ".join(padded(*c) for c in enumerate(row)).rstrip() for row in cells)


def html_table(rows: Sequence[Sequence[str]], right_aligned: Collection[int], caption: str) -> str:
    """Return `rows` as an HTML table, with the first row as the header.

    The CSS classes stop notebooks from reading `$` as mathematics.
    """

    def line(row: Sequence[str], tag: str) -> str:
        sides = ("right" if index in right_aligned else "left" for index in range(len(row)))
        texts = (html.escape(printable(cell)) for cell in row)
        cells = (f'<{tag} style="text-align:{s}">{text}</{tag}>' for s, text in zip(sides, texts))
        return f"<tr>{''.join(cells)}</tr>"

    body = "\n".join(line(row, "td") for row in rows[1:])
    return (
        '<table class="tex2jax_ignore mathjax_ignore">'
        f'<caption style="caption-side:bottom">{html.escape(caption)}</caption>\n'
        f"<thead>{line(rows[0], 'th')}</thead>\n<tbody>{body}</tbody></table>"
    )


def listed(items: Iterable[str], shown: int = 8) -> str:
    """Format the first `shown` items as indented lines, and count the rest, to end a message."""
    lines = list(items)
    more = [f"and {len(lines) - shown} more"] if len(lines) > shown else []
    return "".join(f"\n  {line}" for line in [*lines[:shown], *more])


def with_prefix(number: float, unit: str = "") -> str:
    """Format a number with an SI prefix: `1234567` is `1.23 M`, or `1.23 MB` with the unit `B`."""
    power = next((power for power in range(4) if number < 999.5 * 1000**power), 4)
    return f"{number / 1000**power:.3g} {['', 'k', 'M', 'G', 'T'][power]}{unit}".rstrip()


def printable(text: str) -> str:
    """Return `text` with its unprintable characters replaced by escape sequences."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _display_width(text: str) -> int:
    """Return the width of `text` in terminal columns, where a Chinese character takes two."""
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)
