"""What the commands share: reading a pattern, and printing results, progress and warnings."""

from __future__ import annotations

import argparse
import sys

from .._utils.arguments import parsed_number
from .._utils.tables import printable
from ..patterns import Pattern, as_pattern


def parse_pattern(text: str) -> Pattern:
    """Parse the value of a flag, such as "2:4", "90%" or "50% blocks of 1x4"."""
    try:
        return as_pattern(text.removesuffix(" unstructured"))  # as `inspect` prints it
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).partition(", or use")[0]) from None


def parse_number(text: str) -> float:
    """Parse the value of a flag, such as "0.01" or "1%"."""
    if (number := parsed_number(text)) is None:
        raise argparse.ArgumentTypeError(f'"{text}" is not a number such as 0.01')
    return number


def show(text: str) -> None:
    """Print a result, with escapes for what the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def announce(text: str) -> None:
    """Print a line of progress, a warning or an error."""
    lines = "\n  ".join(printable(line.strip()) for line in text.split("\n"))
    print(f"sparse-layers: {lines}", file=sys.stderr, flush=True)
