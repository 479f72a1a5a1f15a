"""Checking a finished copy: its outputs on the example, and whether it gained anything."""

from __future__ import annotations

from typing import Any

import numpy as np
from paddle import nn

from ..._utils.arrays import Array
from ..._utils.warnings import warn
from ...model.examples import counted, largest, outputs_on, tensors_in
from .choosing import Choice

_TOLERANCE = 0.01


def outputs_when_packed(fast: nn.Layer, example: Any) -> list[Array]:
    """Run the converted model. Probing misses some ways to read a weight, so that may fail."""
    try:
        return outputs_on(fast, example)
    except ValueError as error:
        raise _broken_by_packing(f"It raised {error.__cause__!r}") from error


def _broken_by_packing(sign: str) -> ValueError:
    return ValueError(
        "the model does not work once its weights are packed, as happens if forward reaches them "
        "through parameters(); read them as layer.weight instead, which keeps that layer dense. "
        + sign
    )


def _comparable(
    actual: list[Array], expected: list[Array], kinds: str = "f"
) -> list[tuple[Array, Array]]:
    """Pair the outputs of these NumPy kinds. Rounding can flip a threshold, and with it a shape."""
    pairs = zip(actual, expected)
    return [(a, b) for a, b in pairs if b.dtype.kind in kinds and a.shape == b.shape and b.size]


def check_unchanged(actual: list[Array], expected: list[Array]) -> None:
    """Raise ValueError if float32 kernels have changed most of an output."""
    for new, old in _comparable(actual, expected):
        if np.isclose(new, old, _TOLERANCE, _TOLERANCE * largest(old) / 10, True).mean() < 0.5:
            raise _broken_by_packing("Its outputs on the example changed")


def output_error(actual: list[Array], expected: list[Array]) -> float | None:
    """Return the largest change of any float output, as a share of its norm.

    With no such output, return the share of labels that changed, or None if there are none either.
    """
    errors = []
    for pair in _comparable(actual, expected):
        counts = counted(pair[1])
        new, old = (side[counts].astype(np.float64) for side in pair)
        error = np.linalg.norm(new - old) / (np.linalg.norm(old) or 1)
        errors.append(float(np.nan_to_num(error, nan=np.inf, posinf=np.inf)))
    changed = [float(np.mean(new != old)) for new, old in _comparable(actual, expected, "iub")]
    return max(errors or changed, default=None)


def warn_if_unmeasured(error: float | None, actual: list[Array], expected: list[Array]) -> None:
    """Warn if int8's change to the outputs could not be measured."""
    if error is None or [a.shape for a in actual] != [b.shape for b in expected]:
        warn(
            "int8's error could not be measured on an output that is empty or changed its shape; "
            "check the copy's accuracy"
        )


def warn_of_example(example: Any) -> None:
    """Warn if the example is so unlike real data that int8's error on it means nothing."""
    arrays = [tensor.numpy() for tensor in tensors_in(example) if 0 not in tensor.shape]
    if any(np.isnan(array).any() for array in arrays):
        flaw = "holds NaN"
    elif all(array.min() == array.max() for array in arrays):
        flaw = "holds one value throughout"
    elif any(map(_is_noise_image, arrays)):
        flaw = "is random noise"
    else:
        return
    warn(f"the example {flaw}, which hides int8's error; give a real input")


def _is_noise_image(array: Array) -> bool:
    """Whether `array` is an image whose neighbouring pixels are unrelated, in either layout."""
    if array.ndim != 4 or array.dtype.kind != "f" or sorted(array.shape[1:])[1] < 32:
        return False
    with np.errstate(all="ignore"):
        correlation = np.corrcoef(array[:, :, 1:].ravel(), array[:, :, :-1].ravel())[0, 1]
    return bool(abs(correlation) < 0.05)


def warn_of_speed(choices: list[Choice]) -> None:
    """Warn if the copy is dense, or gains nothing from most of its zeros."""
    if all(choice.packed is None for choice in choices):
        warn(
            "no sparse kernel was faster than Paddle's on this example, or accurate enough, so the "
            "copy is dense; see report(copy), and try larger layers or more zeros"
        )
    zeros = [(c.entry.sparsity * c.entry.dense_bytes, c.wastes_zeros) for c in choices]
    if 2 * sum(count for count, is_wasted in zeros if is_wasted) > sum(c for c, _ in zeros):
        warn(
            "the int8 kernel skips only runs of four zeros, so this model is no faster than a "
            "dense one in int8; prune it with Block(sparsity, (1, 4))"
        )
