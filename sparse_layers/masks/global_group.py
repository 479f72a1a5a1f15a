"""Weights that share a global allocation."""

from __future__ import annotations

import weakref
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .. import _paddle
from .._utils.tensors import count, nonzero
from ..patterns import Pattern
from ..patterns.unstructured import TopK

if TYPE_CHECKING:
    from .binding import Binding


class GlobalGroup:
    """Weights that were ranked against each other, and are again when all get new values."""

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern
        self.members: weakref.WeakValueDictionary[int, Binding] = weakref.WeakValueDictionary()

    def share_of(self, member: Binding) -> Pattern:
        """A member's pattern. DataParallel may have broadcast another split of the same total."""
        own = member.pattern
        with _paddle.computing_on(member.mask):
            if isinstance(own, TopK) and own.keep != count(nonzero(member.mask)):
                shares = {
                    m: m.pattern for m in self.members.values() if isinstance(m.pattern, TopK)
                }
                kept = {m: count(nonzero(m.mask)) for m in shares}
                if sum(kept.values()) == sum(share.keep for share in shares.values()):
                    for other, share in shares.items():
                        other.pattern = replace(share, keep=kept[other])
        return member.pattern

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy starts empty, and the bindings that are copied with it join.
        return GlobalGroup, (self.pattern,)
