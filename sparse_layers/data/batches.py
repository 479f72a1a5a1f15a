"""Reading the user's `data` into batches, and splitting those into parts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import cycle
from math import log2, prod
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import nn

from .._utils.arrays import Array
from .._utils.tensors import FLOAT_DTYPES, widened
from ..model.copies import unwrapped
from .examples import as_tensors, is_tensor_or_array, tensors_in
from .padding import TokenMask, real_tokens


class Batch(NamedTuple):
    """An example of a model's arguments.

    Attributes:
        real: Which of its tokens are real; None if all are.
        file: The data file that it is read from whenever it is used, if any.
    """

    inputs: Any
    real: Array | None = None
    file: str | None = None

    @property
    def groups(self) -> list[str]:
        """The names of the parts of the data that it belongs to: by its size, and by its file."""
        size = 2 ** round(log2(max(1, self.size / self.samples)))
        return [f"inputs of about {size:,} values", *filter(None, [self.file])]

    @property
    def size(self) -> int:
        """The number of values in its tensors."""
        return sum(map(prod, self._shapes()))

    @property
    def samples(self) -> int:
        """The length of its first tensor."""
        return next((max(1, shape[0]) for shape in self._shapes() if shape), 1)

    def _shapes(self) -> list[Sequence[int]]:
        return [each.shape for each in tensors_in(self.inputs, is_tensor_or_array)]


def read_batches(data: Any, model: nn.Layer, token_mask: TokenMask) -> list[Batch]:
    """Return a copy of each batch of `data` as tensors. Raise for a wrong type, NaN or no data."""
    kind = type(data).__name__
    if isinstance(data, (np.ndarray, paddle.Tensor, Mapping)):
        raise TypeError(f"data must be an iterable of batches, got one {kind}; write data=[batch]")
    if isinstance(data, paddle.io.Dataset) and not isinstance(data, paddle.io.IterableDataset):
        raise TypeError(f"data must yield batches, and a {kind} yields samples; use a DataLoader")
    if isinstance(data, (str, bytes)) or not any(
        hasattr(data, n) for n in ("__iter__", "__getitem__")
    ):
        raise TypeError(f"data must be an iterable of batches, got {kind}")
    batches = []
    for index, item in enumerate(data):
        if isinstance(item, Batch):  # from a file, which has been checked
            batches.append(item._replace(real=real_tokens(model, item.inputs, token_mask)))
            continue
        # A copy, since a generator may fill the same buffer again.
        inputs = as_tensors(item, model)
        batches.append(Batch(inputs, real_tokens(unwrapped(model), inputs, token_mask)))
        # Infinity is allowed: attention masks hold it.
        floats = (tensor for tensor in tensors_in(inputs) if tensor.dtype in FLOAT_DTYPES)
        if any(bool(widened(tensor).isnan().any()) for tensor in floats):
            raise ValueError(f"batch {index} of data holds NaN")
    if not batches:
        raise ValueError("data holds no batches; if it is a generator, it may have been used up")
    return batches


def shuffled(batches: Sequence[Batch], seed: int = 0) -> list[Batch]:
    """Return the batches in a seeded order, since data is often sorted by class or by length."""
    return [batches[index] for index in np.random.default_rng(seed).permutation(len(batches))]


def hold_out(batches: Sequence[Batch], share: float) -> tuple[list[Batch], list[Batch]]:
    """Return the batches to fit, and about `share` of them to check on, both shuffled.

    Raises:
        ValueError: If there is only one batch.
    """
    if len(batches) < 2:
        raise ValueError("data needs at least two batches, since some are held out to check on")
    batches, count = shuffled(batches), max(1, round(share * len(batches)))
    return batches[count:], batches[:count]


def first_samples(batches: Sequence[Batch], samples: int) -> list[Batch]:
    """Return the fewest leading batches that hold this many samples, or all of them."""
    totals = np.cumsum([batch.samples for batch in batches])
    return list(batches[: int(np.searchsorted(totals, samples)) + 1])


def hold_out_evenly(
    batches: Sequence[Batch], every: int, most: int
) -> tuple[list[Batch], list[Batch]]:
    """Hold out each `every`th batch, or else the last of several, and no more than `most`."""
    every = max(every, len(batches) // most)
    held = range(max(1, min(every, len(batches)) - 1), len(batches), every)[:most]
    return [b for index, b in enumerate(batches) if index not in held], [batches[i] for i in held]


def mixed(batches: Sequence[Batch]) -> list[Batch]:
    """Shuffle the batches, and lead with one of each group, so that the first few stand for all."""
    batches = shuffled(batches)
    firsts = {tuple(batch.groups): index for index, batch in reversed(list(enumerate(batches)))}
    leading = set(firsts.values())
    return [batches[i] for i in sorted(range(len(batches)), key=lambda i: i not in leading)]


def dealt(batches: Sequence[Batch], turns: Sequence[int]) -> list[list[Batch]]:
    """Deal the batches out to numbered parts in these turns, so that each gets some of each group.

    A group that is too small for every part goes to the part that has the first turn, unless there
    are many such. Every part is `mixed`.
    """
    ordered = sorted(shuffled(batches), key=lambda batch: batch.groups)
    owners = [turn for _, turn in zip(ordered, cycle(turns))]
    sizes = Counter(group for b in ordered for group in b.groups * b.samples)
    seen = {group for b, turn in zip(ordered, owners) if turn == turns[0] for group in b.groups}
    lacking = {g: i for i, b in enumerate(ordered) for g in b.groups if g not in seen}
    for group in sorted(lacking, key=lambda group: -sizes[group])[: len(ordered) // 10]:
        if sizes[group] > 1:
            owners[lacking[group]] = turns[0]
    parts = ([b for b, turn in zip(ordered, owners) if turn == part] for part in sorted(set(turns)))
    return list(map(mixed, parts))


def count_samples(batches: Sequence[Batch]) -> int:
    return sum(batch.samples for batch in batches)
