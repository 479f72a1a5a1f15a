"""Reading `--data` into batches that fit an exported model's inputs, without holding it all."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from .._utils.arrays import Array
from .._utils.files import scratch_folder
from ..graph.graph import Input
from . import pictures
from .arrays import RECORDED, StoredArray, arrays_in
from .batches import Batch

_BATCH_VALUES = 200_000
_MOST_COUNTS = 16  # integers in a sample; more are taken for a signal


@dataclass(frozen=True, eq=False)
class _Samples(Mapping[str, Array]):
    """Some `rows` of a stored array for each input, by name, in that input's shape and dtype.

    An array with exactly its input's fixed first axis, such as a threshold, is always whole.
    """

    file: Path
    arrays: Mapping[Input, StoredArray]
    rows: slice | None = None

    def __iter__(self) -> Iterator[str]:
        return (spec.name for spec in self.arrays)

    def __len__(self) -> int:
        return len(self.arrays)

    def __getitem__(self, name: str) -> Array:
        spec = {spec.name: spec for spec in self.arrays}[name]
        return self.stored(spec).astype(_array_dtype(spec), copy=False)

    def stored(self, spec: Input) -> Array:
        array = _in_shape(self.arrays[spec].view(), spec)
        return array if self.rows is None or array.shape[:1] == spec.shape[:1] else array[self.rows]

    def split(self, size: int) -> list[Batch]:
        """Split the samples into batches of `size`, or of the size that the model has fixed."""
        shapes = {spec: self.stored(spec).shape for spec in self.arrays}
        counts = {spec: shape[0] for spec, shape in shapes.items() if shape[:1] != spec.shape[:1]}
        if len(set(counts.values())) > 1:
            by_name = {spec.name: count for spec, count in counts.items()}
            raise ValueError(f"the inputs differ in their numbers of samples: {by_name}")
        count = max(counts.values(), default=1)
        if fixed := [spec.shape[0] for spec in counts if spec.shape[0] > 0]:
            size, count = fixed[0], count - count % fixed[0]
        if not count:
            raise ValueError(f"it holds too few samples: the model takes {size} at a time")
        parts = (replace(self, rows=slice(start, start + size)) for start in range(0, count, size))
        return [Batch(part, file=str(self.file)) for part in parts]


class DataFiles:
    """The samples in some files, all checked against a model's inputs."""

    def __init__(self, parts: list[_Samples]) -> None:
        self._parts, self._samples = parts, 0
        for part in parts:
            try:
                for batch in part.split(self._batch_size(part, 2**16)):
                    for spec in part.arrays:
                        _check_values(batch.inputs.stored(spec), spec)
                    self._samples += batch.samples
            except ValueError as error:
                raise ValueError(f'"{part.file}" does not fit the model: {error}') from None

    def small_batches(self) -> list[Batch]:
        """Return batches of up to eight samples, and smaller ones if they are few or large."""
        most = min(8, self._samples // 8)
        return [batch for part in self._parts for batch in part.split(self._batch_size(part, most))]

    def example(self, size: int) -> Mapping[str, Array]:
        """Return a batch of `size` samples, in the middle one of the data's sizes."""
        batches = [part.split(checked_batch_size(size)) for part in self._parts]
        ordered = sorted(batches, key=lambda own: own[0].size / own[0].samples)
        middle = np.searchsorted(np.cumsum(list(map(len, ordered))), sum(map(len, ordered)) / 2)
        part = ordered[middle][0].inputs
        if any(spec.shape[0] != -1 for spec in part.arrays if spec.shape[1:]):
            return dict(part)
        shapes = {
            spec.name: (size, *part[spec.name].shape[1:])
            for spec in part.arrays
            if spec.shape[:1] == (-1,)
        }
        # Samples are repeated if too few have that size, as in a recording of single ones.
        return {name: np.resize(a, shapes.get(name, a.shape)) for name, a in part.items()}

    @staticmethod
    def _batch_size(part: _Samples, most: int) -> int:
        arrays = list(map(part.stored, part.arrays))
        samples = max((len(array) for array in arrays if array.ndim), default=1)
        return max(1, min(most, _BATCH_VALUES * samples // sum(array.size for array in arrays)))


@contextmanager
def open_data(paths: Sequence[Path], inputs: Sequence[Input], model: Path) -> Iterator[DataFiles]:
    """Yield the data in these files and folders, whose batches can be used inside the block.

    Args:
        model: The model's file. The `inference.yml` beside it says how to preprocess pictures.

    Raises:
        ValueError: If a file is of another kind, or does not fit the inputs.
    """
    files = {file.resolve(): (file, path) for path in paths for file in _files_at(path)}
    with scratch_folder() as scratch:
        parts, albums = [], defaultdict(list)
        for file, path in files.values():
            if file.suffix.lower() in pictures.SUFFIXES:
                albums[file.parent if file == path else path].append(file)
            else:
                parts += _parts_of(file, inputs, scratch)
        config = model.with_name("inference.yml")
        for index, (path, album) in enumerate(albums.items()):
            sizes = pictures.preprocessed(album, config, inputs, scratch / f"pictures-{index}")
            parts += (_Samples(path, arrays) for arrays in sizes)
        yield DataFiles(parts)


def _files_at(path: Path) -> list[Path]:
    """Return a folder's files of arrays, or if it has none, its pictures."""
    if not path.is_dir():
        return [path]
    shown = [f for f in path.rglob("*") if not any(p[0] == "." for p in f.relative_to(path).parts)]
    for suffixes in ((".npy", ".npz"), pictures.SUFFIXES):
        if files := sorted(f for f in shown if f.suffix.lower() in suffixes and f.is_file()):
            return files
    raise ValueError(
        f'the folder "{path}" holds no .npy or .npz file, and no picture. Preprocess the samples '
        "as you do for the predictor, and write them with numpy.save or numpy.savez"
    )


def _parts_of(file: Path, inputs: Sequence[Input], scratch: Path) -> list[_Samples]:
    """Return the file's array for each input, or several such sets."""
    names = [spec.name for spec in inputs]
    found = arrays_in(file, names, scratch)
    arrays = {name: array for name, array in found.items() if array}
    if not (missing := [name for name in names if name not in arrays]):
        return [_Samples(file, {spec: arrays[spec.name] for spec in inputs})]
    if calls := dict.fromkeys(call[1] for call in map(RECORDED.fullmatch, found) if call):
        if all(f"{call}/{name}" in arrays for call in calls for name in names):
            return [_Samples(file, {s: arrays[f"{c}/{s.name}"] for s in inputs}) for c in calls]
        raise ValueError(f'the model takes {names}, and "{file}" was recorded from another model')
    if len(inputs) == 1 and len(arrays) == len(found):
        return [_Samples(file, {inputs[0]: array}) for array in arrays.values()]
    held = "one array" if list(found) == ["arr_0"] else str(list(found))
    raise ValueError(
        f'the model takes {names}, and "{file}" holds {held}; write it with '
        f"numpy.savez(file, {', '.join(f'{name}=...' for name in names)}), to include {missing}"
    )


def _array_dtype(spec: Input) -> str:
    return "float32" if spec.dtype == "bfloat16" else spec.dtype


def checked_batch_size(size: int) -> int:
    if size < 1:
        raise ValueError(f"--batch-size must be at least 1, got {size}")
    return size


def _in_shape(array: Array, spec: Input) -> Array:
    """Return the samples along the first axis. One sample, or a stack of batches, counts too."""

    def fits(shape: Sequence[int]) -> bool:
        sizes = zip(shape[1:], spec.shape[1:])
        return len(shape) == len(spec.shape) and all(want in (got, -1) for got, want in sizes)

    if not array.size:
        raise ValueError(f'--data holds no samples for "{spec.name}"')
    for shape in (array.shape, (1, *array.shape), (-1, *array.shape[2:])):
        if fits(shape):
            return array.reshape(shape)
    is_channels_last = array.ndim == 4 and fits(array.transpose(0, 3, 1, 2).shape)
    raise ValueError(
        f'the input "{spec.name}" has the shape {list(spec.shape)}, where -1 is any size, but '
        f"--data has {list(array.shape)}"
        + ("; put the channels first, with transpose(0, 3, 1, 2)" if is_channels_last else "")
    )


def _check_values(array: Array, spec: Input) -> None:
    """Raise unless the input's dtype holds the values: floats rounded, and integers as they are."""
    is_float = "float" in spec.dtype
    if array.dtype.kind not in "biuf":
        raise ValueError(f'the input "{spec.name}" takes {spec.dtype}, not {array.dtype.name}')
    with np.errstate(invalid="ignore", over="ignore"):
        converted = array.astype(_array_dtype(spec))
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


def _looks_raw(array: Array) -> bool:
    """Whether `array` holds images or sound as integers, and not flags, sizes or a few counts."""
    is_signal = array.ndim == 2 and array.itemsize <= 2 and array.shape[1] > _MOST_COUNTS
    return array.dtype.kind in "iu" and (array.ndim > 2 or is_signal) and bool(array.max() > 1)
