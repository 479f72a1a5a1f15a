"""The weights that share one global allocation."""

from __future__ import annotations

import weakref
from dataclasses import replace
from typing import Any, Generic, Protocol, TypeVar

from paddle import Tensor

from .. import _paddle
from .._utils.tensors import count, nonzero
from ..patterns import Pattern
from ..patterns.unstructured import TopK


class _Masked(Protocol):
    """The attributes of a `Binding` that a global group uses."""

    mask: Tensor
    pattern: Pattern


Member = TypeVar("Member", bound=_Masked)


class GlobalGroup(Generic[Member]):
    """Weights that are ranked together under global allocation.

    They are ranked again when all of them are reloaded.
    """

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern
        self.members: weakref.WeakValueDictionary[int, Member] = weakref.WeakValueDictionary()

    def share_of(self, member: Member) -> Pattern:
        """Return one member's pattern, after updating all `TopK` counts to match the masks.

        DataParallel may have broadcast masks that split the same total in another way. The counts
        are corrected only if the total is unchanged.
        """
        own = member.pattern
        with _paddle.computing_on(member.mask):
            if isinstance(own, TopK) and own.keep != count(nonzero(member.mask)):
                members = self.members.values()
                shares = {m: m.pattern for m in members if isinstance(m.pattern, TopK)}
                kept = {m: count(nonzero(m.mask)) for m in shares}
                if sum(kept.values()) == sum(share.keep for share in shares.values()):
                    for other, share in shares.items():
                        other.pattern = replace(share, keep=kept[other])
        return member.pattern

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy starts empty, and the bindings that are copied with the group join the copy.
        return GlobalGroup, (self.pattern,)
