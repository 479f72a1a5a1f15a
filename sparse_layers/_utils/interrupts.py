"""Handling Ctrl-C, SIGTERM and SIGHUP, so that nothing is left half done."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

_TERMINATING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_REPEAT_SECONDS = 1.0


class Terminated(BaseException):
    """Raised by SIGTERM or SIGHUP inside `unwinding_on_signals`, as Ctrl-C raises its own error."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Delay Ctrl-C, and the Python handlers of SIGTERM and SIGHUP, until the block ends."""
    handled = [n for n in (signal.SIGINT, *_TERMINATING) if callable(signal.getsignal(n))]
    held: list[int] = []
    try:
        with _handling(handled, held.append):
            yield
    finally:
        for number in dict.fromkeys(held):
            signal.raise_signal(number)


@contextmanager
def unwinding_on_signals(*, then_die: bool = True) -> Iterator[None]:
    """Make SIGTERM and SIGHUP raise `Terminated` in the block, so that its clean-up code runs.

    A signal that the program handles or ignores itself, as under `nohup`, is left alone.

    Args:
        then_die: Whether the signal ends the process after the block, as it would have at once.
    """
    received: list[int] = []
    finished = threading.Event()

    def repeat() -> None:
        while not finished.wait(_REPEAT_SECONDS):
            os.kill(os.getpid(), received[0])

    # Paddle's bare `except` clauses, and any `__del__`, can swallow the exception.
    repeater = threading.Thread(target=repeat, daemon=True)

    def stop(number: int) -> None:
        received.append(number)
        if len(received) == 1:
            repeater.start()
        if not finished.is_set() and not _is_unwinding():
            raise Terminated(number)

    unhandled = [n for n in _TERMINATING if signal.getsignal(n) is signal.SIG_DFL]
    try:
        with _handling(unhandled, stop):
            try:
                yield
            finally:
                finished.set()
                if repeater.is_alive():
                    repeater.join()
    finally:
        if received and then_die:
            signal.raise_signal(received[0])


def _is_unwinding() -> bool:
    """Whether the running code is cleaning up after a `Terminated`."""
    error = sys.exc_info()[1]
    while error is not None and not isinstance(error, Terminated):
        error = error.__context__
    return error is not None


@contextmanager
def _handling(numbers: Iterable[int], handler: Callable[[int], None]) -> Iterator[None]:
    """Give these signals to `handler` in the block. Only the main thread can receive them."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                stack.callback(signal.signal, number, signal.getsignal(number))
                signal.signal(number, lambda received, _: handler(received))
        yield
