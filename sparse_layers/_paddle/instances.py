"""Finding live objects that Paddle gives no reference to."""

from __future__ import annotations

import gc
from typing import TypeVar

T = TypeVar("T")


def live_instances(*classes: type[T]) -> list[T]:
    """Return all live instances of `classes`, using the garbage collector, not a registry."""
    # `get_referrers` is faster, but misses subclasses: an instance refers only to its own class.
    has_subclasses = any(cls.__subclasses__() for cls in classes)
    objects = gc.get_objects() if has_subclasses else gc.get_referrers(*classes)
    # Not `isinstance`, which would trigger lazy proxies by reading their `__class__`.
    return [found for found in objects if issubclass(type(found), classes)]
