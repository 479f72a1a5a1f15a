"""The arrays in `.npy` and `.npz` files, which are read from the disk whenever they are used."""

from __future__ import annotations

import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Collection, Iterator
from math import prod
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np

from .._utils.arrays import Array, mapped

RECORDED = re.compile(r"(\d+)/(.+)")  # the name of a call's array: its number, and the input

_DAMAGE = (ValueError, EOFError, zipfile.BadZipFile, zlib.error, TokenError, RuntimeError)


class StoredArray(NamedTuple):
    """Where an array lies in a file."""

    file: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_fortran: bool

    def view(self) -> Array:
        """Return the array. Only the parts that are used take memory, and only while it lives."""
        flat = np.frombuffer(mapped(self.file), self.dtype, prod(self.shape), self.offset)
        return flat.reshape(self.shape, order="F" if self.is_fortran else "C")


def arrays_in(file: Path, wanted: Collection[str], scratch: Path) -> dict[str, StoredArray | None]:
    """Return a file's arrays by name. Those without one are `arr_0` and so on, as NumPy calls them.

    Of an archive with several named arrays, only the `wanted` ones are unpacked into `scratch`. The
    others are None.

    Raises:
        ValueError: If the file is of another kind, or damaged.
    """
    with file.open("rb") as opened:
        is_archive = opened.read(2) == b"PK"
    try:
        if is_archive:
            return dict(_unpacked(file, wanted, scratch))
        return {f"arr_{index}": array for index, array in enumerate(_appended(file))}
    except _DAMAGE as error:
        raise ValueError(
            f'"{file}" is not a whole .npy or .npz file of numbers. Preprocess the samples as you '
            "do for the predictor, and write them with numpy.save or numpy.savez"
        ) from error


def _appended(file: Path) -> list[StoredArray]:
    """Return each array that `numpy.save` wrote into one open file."""
    found, size, npy = list[StoredArray](), file.stat().st_size, np.lib.format
    with file.open("rb") as opened:
        while not found or opened.tell() < size:
            is_first_version = npy.read_magic(opened) == (1, 0)
            read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            shape, is_fortran, dtype = read(opened)
            found.append(StoredArray(file, opened.tell(), shape, dtype, is_fortran))
            if dtype.hasobject or min(shape, default=0) < 0:
                raise ValueError("it holds Python objects")
            if opened.seek(prod(shape) * dtype.itemsize, 1) > size:
                raise EOFError
    return found


def _unpacked(
    file: Path, wanted: Collection[str], scratch: Path
) -> Iterator[tuple[str, StoredArray | None]]:
    with zipfile.ZipFile(file) as archive:
        members = [name for name in archive.namelist() if name.endswith(".npy")]
        if not members:
            raise ValueError("it holds no arrays")
        for member in members:
            name, array = member.removesuffix(".npy"), None
            is_recorded = (call := RECORDED.fullmatch(name)) and call[2] in wanted
            if name in wanted or is_recorded or name.startswith("arr_") or len(members) == 1:
                target = tempfile.NamedTemporaryFile(dir=scratch, delete=False)  # noqa: SIM115
                with target, archive.open(member) as source:
                    shutil.copyfileobj(source, target)
                (array,) = _appended(Path(target.name))
            yield name, array
