"""A progress bar that shows only on a terminal, and only once the work has taken a while."""

from __future__ import annotations

import shutil
import sys
import time

from .._utils.tables import printable

_PATIENCE = 2.0  # seconds before the bar appears
_WIDTH = 20


class Progress:
    """A one-line progress bar on stderr that counts calibrated weights."""

    def __init__(self, total: int) -> None:
        self._total, self._start, self._shown = total, time.monotonic(), False

    def show(self, done: int, label: str) -> None:
        """Redraw the bar, if stderr is a terminal and the work has taken long enough."""
        seconds = time.monotonic() - self._start
        if seconds >= _PATIENCE and sys.stderr is not None and sys.stderr.isatty():
            bar = ("#" * (_WIDTH * done // self._total)).ljust(_WIDTH, ".")
            line = f"sparsify [{bar}] {done}/{self._total} weights, {seconds:.0f} s: {label}"
            self._write(printable(line)[: shutil.get_terminal_size().columns - 1])
            self._shown = True

    def close(self) -> None:
        """Erase the bar, if it was shown."""
        if self._shown:
            self._write("")

    @staticmethod
    def _write(line: str) -> None:
        """Replace the terminal's current line with `line`."""
        print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
