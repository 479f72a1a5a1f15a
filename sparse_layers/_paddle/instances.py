"""Finding live objects: in a registry, on the call stack or, as a last resort, on the heap."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Iterator
from itertools import chain, compress, starmap
from types import FrameType
from typing import Any, Generic, TypeVar

from .private import is_instance_of

T = TypeVar("T")


class WeakRegistry(Generic[T]):
    """A set of weakly held objects that one thread may list while another adds to it."""

    def __init__(self) -> None:
        self._objects: weakref.WeakValueDictionary[int, T] = weakref.WeakValueDictionary()

    def add(self, thing: T) -> None:
        self._objects[id(thing)] = thing

    def alive(self) -> list[T]:
        """Return the objects that still exist, in the order in which they were added."""
        return [thing for ref in self._objects.valuerefs() if (thing := ref()) is not None]


def paddle_frames() -> Iterator[FrameType]:
    """Yield the frames of Paddle's own functions on this thread's call stack, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals.get("__name__", "").startswith("paddle."):
            yield frame
        frame = frame.f_back


def callers(*class_names: str) -> list[Any]:
    """Return the instances of these Paddle classes whose methods have led to this call."""
    methods = (frame for frame in paddle_frames() if frame.f_code.co_varnames[:1] == ("self",))
    owners = (frame.f_locals.get("self") for frame in methods)
    return list({id(o): o for o in owners if is_instance_of(o, *class_names)}.values())


def search_heap(*classes: type[T]) -> list[T]:
    """Return the live instances of `classes`, except those that `gc.freeze()` has hidden.

    This takes time in proportion to the whole heap, so it must not run in a training step.
    """
    wanted, unvisited = set(), list(classes)
    while unvisited:
        wanted.add(id(cls := unvisited.pop()))
        unvisited += type.__subclasses__(cls)
    # Another thread fails if it resizes a tuple that the list of all objects refers to. So the
    # list is made, filtered and freed in one call that runs no Python code, and keeps the GIL.
    heap: list[Any] = []
    fill = map(heap.extend, starmap(gc.get_objects, [()]))
    matches = compress(heap, map(wanted.__contains__, map(id, map(type, heap))))
    empty = starmap(heap.clear, [()])
    return list(chain(filter(None, fill), matches, filter(None, empty)))
