"""A forward pass that stops at a layer and goes on later, in a thread of its own.

Only one thread runs at a time, so the order of all work is fixed.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from math import prod
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import paddle

from .._paddle import threads

Stop = TypeVar("Stop")


class _Abandoned(BaseException):
    """Unwinds a paused pass. It is no `Exception`, so that a model's own handlers let it by."""


class PausablePass(Generic[Stop]):
    """`work` is given a function that it calls to pause.

    Attributes:
        stop: What it passed to that, while it is paused.
        held: The bytes of the tensors that its frames hold then.
    """

    def __init__(self, work: Callable[[Callable[[Stop], None]], object]) -> None:
        self._work = work
        self._thread: threading.Thread | None = None
        self.stop: Stop | None = None
        self.held = 0
        self.finished = False

    def advance(self) -> None:
        """Run to the next pause or to the end; from the start, if it was abandoned."""
        self.stop, self.held = None, 0
        if self._thread is None:
            self._orders: SimpleQueue[bool] = SimpleQueue()
            self._news: SimpleQueue[tuple[Stop | None, BaseException | None]] = SimpleQueue()
            self._thread = threading.Thread(target=self._run, name="sparse_layers", daemon=True)
            self._thread.start()
        else:
            self._orders.put(True)
        self.stop, error = self._news.get()
        if self.stop is None:
            self.finished = True
            self.abandon()
        if error:
            raise error

    def abandon(self) -> None:
        if self._thread is not None:
            self._orders.put(False)
            if self._thread.ident is not None:
                self._thread.join()
        self._thread, self.stop, self.held = None, None, 0

    def _run(self) -> None:
        try:
            threads.rest_when_idle()
            self._work(self._pause)
            self._news.put((None, None))
        except _Abandoned:
            pass
        except BaseException as error:
            self._news.put((None, error))

    def _pause(self, stop: Stop) -> None:
        self.held = _bytes_on_stack()
        self._news.put((stop, None))
        if not self._orders.get():
            self._orders.put(False)  # for any pause in a `finally` on the way out
            raise _Abandoned


def _bytes_on_stack() -> int:
    sizes: dict[int, int] = {}
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        for value in list(frame.f_locals.values()):
            items: Any = value.values() if isinstance(value, dict) else value
            for item in items if isinstance(value, (dict, list, tuple)) else [value]:
                if isinstance(item, paddle.Tensor) and not item.persistable:
                    sizes[id(item)] = prod(item.shape) * item.element_size()
        if isinstance(frame.f_locals, dict) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            frame.f_locals.clear()  # before Python 3.13, a snapshot that would keep them alive
    return max(1, sum(sizes.values()))
