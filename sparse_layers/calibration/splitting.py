"""Splitting data into a part to fit and a part to check on."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .batches import Batch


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
    mixed, count = shuffled(batches), max(1, round(share * len(batches)))
    return mixed[count:], mixed[:count]


def first_samples(batches: Sequence[Batch], samples: int) -> list[Batch]:
    """Return the fewest leading batches that hold this many samples, or all of them."""
    totals = np.cumsum([batch.samples for batch in batches])
    return list(batches[: int(np.searchsorted(totals, samples)) + 1])
