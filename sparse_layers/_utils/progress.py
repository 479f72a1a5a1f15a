"""The clock of long work: its time limit, and a progress bar that shows only on a terminal."""

from __future__ import annotations

import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from math import inf
from typing import TypeVar

from .tables import printable

Item = TypeVar("Item")

_PATIENCE = 2.0  # seconds before the bar appears
_WIDTH = 20


class OutOfTime(Exception):
    """The time limit has passed."""


class Clock:
    """Counts seconds from its creation. Work calls `tick` often, which raises after `limit`."""

    def __init__(self, title: str, limit: float = inf) -> None:
        self.limit, self._title, self._start, self._shown = limit, title, time.monotonic(), False

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        return self.limit - self.elapsed

    def tick(self, share: float, stage: str, label: str = "") -> None:
        """Show that `share` of a stage is done, or raise `OutOfTime`."""
        if self.left < 0:
            raise OutOfTime
        self.show(share, stage, label)

    def at_most(self, seconds: float, items: Iterable[Item]) -> Iterator[Item]:
        """Yield the first item, and then others until the caller has spent `seconds` on them."""
        end = self.elapsed + seconds
        for item in items:
            yield item
            if self.elapsed > end:
                return

    def show(self, share: float, count: str, label: str) -> None:
        """Redraw the bar, if stderr is a terminal and the work has taken long enough."""
        seconds = self.elapsed
        if seconds >= _PATIENCE and sys.stderr is not None and sys.stderr.isatty():
            bar = ("#" * int(_WIDTH * min(share, 1))).ljust(_WIDTH, ".")
            line = f"{self._title} [{bar}] {count}, {seconds:.0f} s: {label}"
            self._write(printable(line)[: shutil.get_terminal_size().columns - 1])
            self._shown = True

    def note(self, text: str) -> None:
        """Print a line that stays, on any kind of stderr, if the work has taken long enough."""
        if (seconds := self.elapsed) >= _PATIENCE and sys.stderr is not None:
            self.close()
            print(printable(f"{self._title}, {seconds:.0f} s: {text}"), file=sys.stderr, flush=True)

    def close(self) -> None:
        """Erase the bar, if it was shown."""
        if self._shown:
            self._write("")

    @staticmethod
    def _write(line: str) -> None:
        """Replace the terminal's current line with `line`."""
        print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
