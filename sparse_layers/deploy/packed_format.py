"""Reading and writing packed checkpoints, which docs/packed-files.md defines."""

from __future__ import annotations

import json
import zlib
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from .._utils import bitmaps, files
from .._utils.arrays import Array
from .._utils.extras import imported
from ..patterns import Pattern
from ..patterns.layout import Layout
from ..patterns.records import from_record, to_record

VERSION = 1
_KEY = "sparse_layers"
_VALUES, _BITMAP = ".values", ".bitmap"


class ForeignFile(ValueError):
    """A valid safetensors file that `save` did not write."""


@dataclass(frozen=True)
class PackedTensor:
    """One tensor of a state dict. bfloat16 is held as its `uint16` bits, as Paddle does."""

    shape: tuple[int, ...]
    values: Array  # flat if there is a bitmap, and otherwise the whole tensor
    bitmap: Array | None = None
    layout: Layout | None = None
    pattern: Pattern | None = None  # set only if the bitmap is a mask
    kept_magnitude: float | None = None
    spared: str | None = None  # why `sparsify` would leave the tensor dense

    def flags(self) -> Array:
        """Return the bitmap as flat booleans, one for each element of the tensor."""
        assert self.bitmap is not None
        return bitmaps.flags_of(self.bitmap, prod(self.shape))

    def whole(self) -> Array:
        """Return the dense array, with zeros where no value is stored."""
        if self.bitmap is None:
            return self.values
        out = np.empty(prod(self.shape), self.values.dtype)
        return bitmaps.spread(self.values, self.flags(), out).reshape(self.shape)

    def stored_bytes(self) -> int:
        return self.values.nbytes + (0 if self.bitmap is None else self.bitmap.nbytes)


@dataclass(frozen=True)
class Checkpoint:
    """The contents of a packed file: its tensors by state-dict key, and their aliases."""

    entries: dict[str, PackedTensor] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # a shared tensor's key -> its main key


def write(checkpoint: Checkpoint, target: Path) -> None:
    """Write a checkpoint to `target` as a safetensors file, atomically."""
    library = imported("safetensors", "safetensors")
    tensors, records = {}, []
    for key, entry in checkpoint.entries.items():
        parts = {key + _VALUES: entry.values, key + _BITMAP: entry.bitmap}
        for name, array in ({key: entry.values} if entry.bitmap is None else parts).items():
            if name in tensors or name == "__metadata__":
                raise ValueError(f'the state dict\'s key "{name}" is one that the format needs')
            tensors[name] = array
        records.append(_record(key, entry))
    index = {"version": VERSION, "tensors": records, "aliases": checkpoint.aliases}
    metadata = {_KEY: json.dumps({**index, "crc32": _checksum(index, tensors)})}
    with files.replacing(target) as draft:
        try:
            imported("safetensors.numpy", "safetensors").save_file(tensors, draft, metadata)
        except library.SafetensorError as error:
            raise OSError(f'could not write "{target}", which is unchanged: {error}') from None


def read(path: Path) -> Checkpoint:
    """Read and validate a packed file. Memory use follows its real size, not the sizes it claims.

    Raises:
        ValueError: If the file is not from `save`, or is truncated, damaged or too new.
    """
    library = imported("safetensors", "safetensors")
    _check_header(path)
    try:
        with library.safe_open(path, framework="np") as file:
            text = (file.metadata() or {}).get(_KEY)
            if text is None:
                raise ForeignFile(
                    f'"{path}" is a safetensors file, but not one from sparse_layers.save'
                )
            index = json.loads(text)
            if _integer(index["version"], "version") <= VERSION:
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                return _parse_checkpoint(index, tensors)
    except ForeignFile:
        raise
    except library.SafetensorError as error:
        raise ValueError(f'"{path}" is truncated or damaged: {error}') from None
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f'"{path}" is damaged: {cause}') from None
    raise ValueError(
        f'"{path}" has format version {index["version"]}, which is newer than this library\'s '
        f"{VERSION}; upgrade sparse_layers"
    )


def is_safetensors(start: bytes) -> bool:
    """Whether a file's first bytes look like safetensors: an 8-byte length, then JSON."""
    return start[8:10] in (b'{"', b"{}", b"{ ", b"{\n")


def _check_header(path: Path) -> None:
    """Raise ValueError unless the file starts as safetensors and is as long as its header."""
    with path.open("rb") as file:
        start = file.read(10)
    if is_safetensors(start):
        claimed, size = int.from_bytes(start[:8], "little"), path.stat().st_size
        if claimed > size - 8:
            raise ValueError(
                f'"{path}" is truncated or damaged: its header claims {claimed:,} bytes, and the '
                f"file has {size:,}"
            )
    elif len(start) < 10:
        raise ValueError(f'"{path}" is truncated: it has only {len(start)} bytes')
    else:
        advice = "; it is a pickle, so try paddle.load" if start.startswith(b"\x80") else ""
        raise ValueError(f'"{path}" is not a packed checkpoint from sparse_layers.save{advice}')


def _record(key: str, entry: PackedTensor) -> dict[str, Any]:
    """Return the JSON record that describes one tensor in the file's index."""
    layout = entry.layout
    record = {
        "key": key,
        "shape": None if entry.bitmap is None else entry.shape,
        "layout": layout and {"split": layout.split, "order": layout.order, "stack": layout.stack},
        "pattern": entry.pattern and to_record(entry.pattern),
        "kept_magnitude": entry.kept_magnitude,
        "spared": entry.spared,
    }
    return {name: value for name, value in record.items() if value is not None}


def _checksum(index: dict[str, Any], tensors: dict[str, Any]) -> int:
    """Return the CRC-32 of the index and of all the tensors' bytes."""
    crc = zlib.crc32(json.dumps(index, sort_keys=True).encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].reshape(-1).view(np.uint8), crc)
    return crc


def _parse_checkpoint(index: dict[str, Any], tensors: dict[str, Array]) -> Checkpoint:
    """Build a checkpoint from a file's index and tensors, and validate it.

    Removes the checksum from `index`.
    """
    stored_crc, unused = index.pop("crc32"), dict(tensors)
    entries = {
        _checked_str(record["key"]): _parse_entry(record, unused) for record in index["tensors"]
    }
    aliases = {alias: _checked_str(key) for alias, key in index["aliases"].items()}
    if unused or len(entries) < len(index["tensors"]) or index["version"] < 1:
        raise ValueError("its index does not match its tensors")
    if not (entries.keys().isdisjoint(aliases) and set(aliases.values()) <= set(entries)):
        raise ValueError("its list of shared tensors does not match its tensors")
    if stored_crc != _checksum(index, tensors):
        raise ValueError("its checksum is wrong")
    return Checkpoint(entries, aliases)


def _parse_entry(record: dict[str, Any], tensors: dict[str, Array]) -> PackedTensor:
    """Build and validate the entry for one index record, and remove its arrays from `tensors`."""
    key, bitmap, pattern = record["key"], None, None
    if "shape" in record:
        shape = _parse_sizes(record["shape"])
        values, bitmap = tensors.pop(key + _VALUES), tensors.pop(key + _BITMAP)
        if bitmap.dtype != np.uint8 or bitmap.shape != (bitmaps.bitmap_bytes(prod(shape)),):
            raise ValueError(f'"{key}" claims shape {list(shape)}, which its bitmap does not have')
        if values.shape != (np.count_nonzero(bitmaps.flags_of(bitmap, prod(shape))),):
            raise ValueError(f'"{key}" does not have one value for each bit of its bitmap')
    else:
        values = tensors.pop(key)
        shape = values.shape
    layout = _parse_layout(record["layout"], shape) if "layout" in record else None
    if "pattern" in record:
        if bitmap is None or layout is None:
            raise ValueError(f'"{key}" has a pattern but no mask')
        pattern = from_record(record["pattern"], bitmaps.flags_of(bitmap, prod(shape)), layout)
        if pattern.obstacle(layout):
            raise ValueError(f'"{key}" cannot have the pattern {pattern}')
    kept_magnitude, spared = record.get("kept_magnitude"), record.get("spared")
    kept_magnitude = None if kept_magnitude is None else float(kept_magnitude)
    return PackedTensor(
        shape, values, bitmap, layout, pattern, kept_magnitude, spared and _checked_str(spared)
    )


def _parse_layout(record: dict[str, Any], shape: tuple[int, ...]) -> Layout:
    """Build a layout from its record, and check that the layout fits `shape`."""
    split, (matrices, outputs, inputs) = (
        _parse_sizes(record["split"]),
        _parse_sizes(record["stack"]),
    )
    order = tuple(_integer(axis, "an axis") for axis in record["order"])
    sizes = {prod(shape), prod(split), matrices * outputs * inputs}
    if len(split) != 4 or sorted(order) != [0, 1, 2, 3] or len(sizes) > 1:
        raise ValueError(f"a layout does not fit shape {list(shape)}")
    return Layout(shape, split, order, (matrices, outputs, inputs))


def _parse_sizes(values: Any) -> tuple[int, ...]:
    """Return `values` as a shape. Raises unless they are one to nine positive integers."""
    sizes = tuple(_integer(value, "a size") for value in values)
    if not 0 < len(sizes) <= 9 or min(sizes) < 1:
        raise ValueError(f"{list(sizes[:10])} is no weight's shape")
    return sizes


def _checked_str(value: object) -> str:
    """Return `value` if it is a string, and otherwise raise TypeError."""
    if not isinstance(value, str):
        raise TypeError(f"its index has a {type(value).__name__} where text belongs")
    return value


def _integer(value: object, name: str) -> int:
    """Return a value from a file's index, or raise TypeError if it is not an integer."""
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    return value
