"""Reading `--data` into batches that fit a loaded program's inputs."""

from __future__ import annotations

import pickle
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from .._utils.arrays import Array
from ..graph.graph import Input
from .batches import Batch

_BATCH_VALUES = 200_000
_MOST_COUNTS = 16  # integers in a sample; more are taken for a signal


def read_arrays(path: Path, inputs: Sequence[Input]) -> dict[str, Array]:
    """Return the file's array for each input, in that input's dtype, or raise ValueError."""
    names = [spec.name for spec in inputs]
    try:
        loaded = np.load(path)
        stored = {names[0]: loaded} if isinstance(loaded, np.ndarray) else loaded
        keys = list(stored) if len(stored) == len(names) == 1 else names
        arrays = {name: stored[key] for name, key in zip(names, keys) if key in stored}
    except (ValueError, EOFError, pickle.PickleError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(
            f'"{path}" is not a whole .npy or .npz file of numbers. Write it with numpy.save or '
            "numpy.savez, from samples of one shape"
        ) from error
    if missing := [name for name in names if name not in arrays]:
        found = "one array" if isinstance(loaded, np.ndarray) else str(list(stored))
        raise ValueError(
            f'the model takes {names}, and "{path}" holds {found}; write it with '
            f"numpy.savez(file, {', '.join(f'{name}=...' for name in names)}), to include {missing}"
        )
    return {spec.name: _in_dtype(_in_shape(arrays[spec.name], spec), spec) for spec in inputs}


def checked_batch_size(size: int) -> int:
    if size < 1:
        raise ValueError(f"--batch-size must be at least 1, got {size}")
    return size


def split(arrays: Mapping[str, Array], inputs: Sequence[Input], size: int) -> list[Batch]:
    """Split the samples into batches of `size`, or of the size that the model has fixed.

    An array with exactly its input's fixed first axis, such as a threshold, goes into every batch.
    """
    size = checked_batch_size(size)
    shared = {name for name, shape, _ in inputs if arrays[name].shape[:1] == shape[:1]}
    counts = {name: len(array) for name, array in arrays.items() if name not in shared}
    if len(set(counts.values())) > 1:
        raise ValueError(f"the inputs in --data differ in their numbers of samples: {counts}")
    count = max(counts.values(), default=1)
    if fixed := [shape[0] for name, shape, _ in inputs if name in counts and shape[0] > 0]:
        size, count = fixed[0], count - count % fixed[0]
    if not count:
        raise ValueError(f"--data holds too few samples: the model takes {size} at a time")
    return [
        Batch({name: a if name in shared else a[i : i + size] for name, a in arrays.items()})
        for i in range(0, count, size)
    ]


def small_batches(arrays: Mapping[str, Array], inputs: Sequence[Input]) -> list[Batch]:
    """Split the samples into batches of up to eight, and smaller ones if they are few or large."""
    samples = max((len(array) for array in arrays.values() if array.ndim), default=1)
    fitting = _BATCH_VALUES * samples // sum(array.size for array in arrays.values())
    return split(arrays, inputs, max(1, min(8, samples // 8, fitting)))


def _in_shape(array: Array, spec: Input) -> Array:
    """Return the samples along the first axis. One sample, or a stack of batches, counts too."""

    def fits(shape: Sequence[int]) -> bool:
        sizes = zip(shape[1:], spec.shape[1:])
        return len(shape) == len(spec.shape) and all(want in (got, -1) for got, want in sizes)

    if not array.size:
        raise ValueError(f'--data holds no samples for "{spec.name}"')
    for candidate in (array, array[None], array.reshape(-1, *array.shape[2:])):
        if fits(candidate.shape):
            return candidate
    is_channels_last = array.ndim == 4 and fits(array.transpose(0, 3, 1, 2).shape)
    raise ValueError(
        f'the input "{spec.name}" has the shape {list(spec.shape)}, where -1 is any size, but '
        f"--data has {list(array.shape)}"
        + ("; put the channels first, with transpose(0, 3, 1, 2)" if is_channels_last else "")
    )


def _in_dtype(array: Array, spec: Input) -> Array:
    """Convert to the input's dtype. Floats may be rounded, but integers must stay as they are."""
    is_float = "float" in spec.dtype
    if array.dtype.kind not in "biuf":
        raise ValueError(f'the input "{spec.name}" takes {spec.dtype}, not {array.dtype.name}')
    with np.errstate(invalid="ignore", over="ignore"):
        converted = array.astype("float32" if spec.dtype == "bfloat16" else spec.dtype)
    if not is_float and not np.array_equal(converted, array):
        raise ValueError(f'the input "{spec.name}" takes {spec.dtype}, which its data does not fit')
    if is_float and np.isnan(converted).any():
        raise ValueError(f'the data for "{spec.name}" holds NaN')
    if is_float and (np.isinf(converted) & np.isfinite(array)).any():
        raise ValueError(f'the data for "{spec.name}" has numbers too large for {spec.dtype}')
    if is_float and _looks_raw(array):
        raise ValueError(
            f'the data for "{spec.name}" is {array.dtype.name}, as raw pixels or sound samples '
            "are. Scale and normalise it as you do for the predictor; if the model takes these "
            f'numbers as they are, save them with astype("{converted.dtype.name}")'
        )
    return converted


def _looks_raw(array: Array) -> bool:
    """Whether `array` holds images or sound as integers, and not flags, sizes or a few counts."""
    is_signal = array.ndim == 2 and array.itemsize <= 2 and array.shape[1] > _MOST_COUNTS
    return array.dtype.kind in "iu" and (array.ndim > 2 or is_signal) and bool(array.max() > 1)
