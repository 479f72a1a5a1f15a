"""A forward pass that can pause at a layer and resume later, in a thread of its own.

Only one thread runs at a time, so the order of all work is fixed.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from contextvars import copy_context
from math import prod
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import paddle

from .._paddle import adopt_current_device, threads

Stop = TypeVar("Stop")


class _Abandoned(BaseException):
    """Raised to unwind a paused pass. Not an `Exception`, so a model's handlers do not catch it."""


class PausablePass(Generic[Stop]):
    """Runs `work` in its own thread, and passes it a function to call in order to pause.

    Attributes:
        stop: The value that `work` passed to the pause function; None unless paused.
        held: The bytes of the tensors in the local variables of the paused thread.
    """

    def __init__(self, work: Callable[[Callable[[Stop], None]], object]) -> None:
        self._work = work
        self._thread: threading.Thread | None = None
        self.stop: Stop | None = None
        self.held = 0
        self.finished = False

    def advance(self) -> None:
        """Run the pass to its next pause or its end. An abandoned pass starts again."""
        self.stop, self.held = None, 0
        if self._thread is None:
            self._resume: SimpleQueue[bool] = SimpleQueue()
            self._events: SimpleQueue[tuple[Stop | None, BaseException | None]] = SimpleQueue()
            self._thread = threading.Thread(
                target=copy_context().run, args=[self._run], name="sparse_layers", daemon=True
            )
            self._thread.start()
        else:
            self._resume.put(True)
        self.stop, error = self._events.get()
        if self.stop is None:
            self.finished = True
            self.abandon()
        if error:
            raise error

    def abandon(self) -> None:
        """Unwind the pass and wait for its thread to end, which frees the tensors that it holds."""
        if self._thread is not None:
            self._resume.put(False)
            if self._thread.ident is not None:
                self._thread.join()
        self._thread, self.stop, self.held = None, None, 0

    def _run(self) -> None:
        """Run `work` in the pass's thread, and report its end or its exception to `advance`."""
        try:
            adopt_current_device()
            threads.rest_when_idle()
            self._work(self._pause)
            self._events.put((None, None))
        except _Abandoned:
            pass
        except BaseException as error:
            self._events.put((None, error))

    def _pause(self, stop: Stop) -> None:
        """Hand `stop` to `advance`, and block until the pass is resumed or abandoned."""
        self.held = _bytes_on_stack()
        self._events.put((stop, None))
        if not self._resume.get():
            self._resume.put(False)  # for any pause in a `finally` on the way out
            raise _Abandoned


def _bytes_on_stack() -> int:
    """Return the bytes of non-persistable tensors in the callers' local variables; at least 1."""
    sizes: dict[int, int] = {}
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        for value in list(frame.f_locals.values()):
            items: Any = value.values() if isinstance(value, dict) else value
            for item in items if isinstance(value, (dict, list, tuple)) else [value]:
                if isinstance(item, paddle.Tensor) and not item.persistable:
                    sizes[id(item)] = prod(item.shape) * item.element_size()
        if isinstance(frame.f_locals, dict) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            # Before Python 3.13, `f_locals` is a snapshot that would keep the tensors alive.
            frame.f_locals.clear()
    return max(1, sum(sizes.values()))
