"""Whole channels, neurons and attention heads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from .._utils.arguments import as_keyword, checked_int
from .._utils.arrays import Array
from .._utils.tensors import count
from .base import Pattern, ScoreSource, checked_sparsity, kept_of, percent
from .channel_groups import ChannelGroup, InputChannels
from .layout import Layout

_LEAST_SHARE = 0.1  # of the overall density, for each group under global allocation


class Ranking(NamedTuple):
    """A group's units in the order of their removal, and what each removal adds to the loss."""

    order: Array
    losses: Array

    def flags(self, kept: int) -> Array:
        """Return which units stay if this many do."""
        return np.isin(np.arange(len(self.order)), self.order[len(self.order) - kept :])


@dataclass(frozen=True, init=False)
class Channels(Pattern):
    """Prune whole channels, neurons and attention heads, which `shrink` and `export` then remove.

    The masks are on the inputs of every layer that reads a pruned channel. `sparsify` finds those
    layers by tracing the model, so it needs `example=` or `data=`.

    Args:
        sparsity: The fraction of the channels to prune.
        multiple: The number of channels that a layer keeps is rounded to a multiple of this.
            Heads, and the groups of a convolution, go whole.
        allocation: `"uniform"` prunes that fraction everywhere. `"global"` saves as many
            multiply-adds, and takes them where they cost the least.

    Raises:
        ValueError: Unless `0 < sparsity < 1` and `multiple` is positive, or for an unknown
            allocation.

    Example:
        >>> model = sparsify(model, Channels(0.3), example=image)
    """

    sparsity: float
    multiple: int
    allocation: str

    def __init__(self, sparsity: float, *, multiple: int = 8, allocation: str = "uniform") -> None:
        if as_keyword(allocation) not in ("uniform", "global"):
            raise ValueError(f'allocation must be "uniform" or "global", got {allocation!r}')
        if (multiple := checked_int(multiple, "multiple")) < 1:
            raise ValueError(f"multiple must be at least 1, got {multiple}")
        sparsity, allocation = checked_sparsity(sparsity), str(as_keyword(allocation))
        vars(self).update(sparsity=sparsity, multiple=multiple, allocation=allocation)

    def __str__(self) -> str:
        return f"{percent(self.sparsity)} {'global ' * (self.allocation == 'global')}channels"

    @property
    def ranks_jointly(self) -> bool:
        return True

    def eased(self, progress: float) -> Pattern | None:
        return replace(self, sparsity=self.sparsity * progress) if progress > 0 else None

    def mask(self, scores: Tensor) -> Tensor:
        (share,) = self.allocate([Layout.along(scores.shape, 2)], [lambda: scores])
        return share.mask(scores)

    def fits(self, support: Tensor) -> bool:
        return count(support.any(axis=[0, 1])) <= kept_of(support.shape[2], self.sparsity)

    def allocate(self, layouts: Sequence[Layout], scores: Sequence[ScoreSource]) -> list[Pattern]:
        """Rank each unit by its share of the squared scores of the weights that read it."""
        readers = [layout.channels or InputChannels.alone(layout.stack[2]) for layout in layouts]
        shares: dict[ChannelGroup, Array] = {}
        for layout, inputs, source in zip(layouts, readers, scores):
            matrices = layout.to_matrices(source())
            squares = (matrices - matrices.min().clip(max=0)).square().sum(axis=[0, 1])
            energies = squares.numpy().astype(np.float64) * inputs.mean_squares()
            for group, columns in inputs.columns.items():
                own = energies[columns].sum(axis=1) / (energies.sum() or 1)
                shares[group] = shares.get(group, 0) + own
        kept = self.kept_units({group: _ranking(own) for group, own in shares.items()})
        return [KeptInputs.of(inputs.flags(kept), self) for inputs in readers]

    def kept_units(self, rankings: Mapping[ChannelGroup, Ranking]) -> dict[ChannelGroup, Array]:
        """Return which units of each group stay."""
        counts = {group: self.uniform_count(group) for group in rankings}
        if self.allocation == "global":
            counts = self._global_counts(rankings)
        return {group: ranking.flags(counts[group]) for group, ranking in rankings.items()}

    def counts_for(self, group: ChannelGroup) -> list[int]:
        """Return the numbers of units that a group may keep, from all of them down."""
        step = ceil(self.multiple / group.width)
        return [group.size, *range((group.size - 1) // step * step, 0, -step)]

    def uniform_count(self, group: ChannelGroup) -> int:
        """Return the allowed number of units that is nearest to the sparsity."""
        wanted = round(group.size * (1 - self.sparsity), 6)
        return min(self.counts_for(group), key=lambda kept: abs(kept - wanted))

    def _global_counts(self, rankings: Mapping[ChannelGroup, Ranking]) -> dict[ChannelGroup, int]:
        """Take the cuts with the least loss for each multiply-add, until enough are saved."""
        cuts = []
        for group, ranking in rankings.items():
            floor = _LEAST_SHARE * (1 - self.sparsity) * group.size
            allowed = np.array([kept for kept in self.counts_for(group) if kept >= floor])
            losses = np.concatenate([[0], np.cumsum(ranking.losses)])[group.size - allowed]
            rates = np.maximum.accumulate(np.diff(losses) / (-np.diff(allowed) * group.cost))
            cuts += [(rate, group, int(kept)) for rate, kept in zip(rates, allowed[1:])]
        counts = {group: group.size for group in rankings}
        missing = self.sparsity * sum(group.size * group.cost for group in rankings)
        for _, group, kept in sorted(cuts, key=lambda cut: cut[0]):
            if missing <= 0:
                break
            missing, counts[group] = missing - (counts[group] - kept) * group.cost, kept
        return counts


@dataclass(frozen=True)
class KeptInputs(Pattern):
    """One weight's share of `Channels`: the inputs that it keeps.

    Attributes:
        kept: One byte for each input, which is 1 if it stays.
    """

    kept: bytes
    parent: Channels

    @classmethod
    def of(cls, flags: Array, parent: Channels | None = None) -> KeptInputs:
        """Return the share with these flags. Without a parent, they give its sparsity."""
        parent = parent or Channels(1 - float(flags.mean()), multiple=1)
        return cls(flags.astype(bool).tobytes(), parent)

    @property
    def flags(self) -> Array:
        return np.frombuffer(self.kept, bool)

    def __str__(self) -> str:
        return str(self.parent)

    def mask(self, scores: Tensor) -> Tensor:
        flags = paddle.to_tensor(self.flags.copy(), place=scores.place)
        return flags.reshape([1, 1, -1]).tile([*scores.shape[:2], 1])

    def fits(self, support: Tensor) -> bool:
        return not (support.any(axis=[0, 1]).numpy() & ~self.flags).any()


def _ranking(shares: Array) -> Ranking:
    """Order units by their shares. A loss is a share of what is left, as in LAMP (Lee et al.)."""
    order = np.argsort(-shares, kind="stable")[::-1]
    left = np.cumsum(shares[order][::-1])[::-1]
    return Ranking(order, shares[order] / np.maximum(left, 1e-300) * shares.sum())
