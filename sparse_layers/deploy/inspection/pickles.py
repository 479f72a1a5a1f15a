"""Reading a pickle of arrays without running it: each name that it may call is a stand-in."""

from __future__ import annotations

import io
import pickle
import pickletools
from pathlib import Path
from typing import Any

import numpy as np

from ..._utils.arrays import Array


class _Refused(ValueError):
    pass


class _Dtype:
    def __init__(self, code: str, *options: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code  # the byte order


class PickledArray:
    """An array's parts. NumPy's own unpickling would trust their sizes, and could hold objects."""

    def __init__(self, *ignored: object) -> None:
        self._state: tuple[Any, ...] = ()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._state = state[-4:]

    def array(self) -> Array | None:
        """None unless it holds numbers."""
        shape, dtype, fortran, data = self._state
        if dtype.code[1] not in "biuf":
            return None
        return np.frombuffer(data, dtype.code).reshape(shape, order="F" if fortran else "C")


class _Table(dict[Any, Any]):
    """Stands in for an OrderedDict, which may come with attributes."""


def _from_buffer(data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: str) -> PickledArray:
    array = PickledArray()
    array.__setstate__((shape, dtype, order == "F", data))
    return array


def _look_up(expression: str, names: dict[str, Any]) -> Any:
    """Paddle pickles a static graph's tensor as `eval("data", {"data": array})`."""
    if expression != "data":
        raise _Refused("eval")
    return names[expression]


_STAND_INS: dict[tuple[str, str], Any] = {
    ("builtins", "eval"): _look_up,
    ("builtins", "tuple"): tuple,
    ("collections", "OrderedDict"): _Table,
    ("_codecs", "encode"): lambda text, codec: str.encode(text, "latin1"),
    ("builtins", "bytes"): lambda: b"",
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): PickledArray,
    ("numpy.core.multiarray", "_reconstruct"): PickledArray,
    ("numpy.core.multiarray", "scalar"): lambda *parts: None,
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
}


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        usual = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if (usual, name) not in _STAND_INS:
            raise _Refused(f"{module}.{name}")
        stand_in = _STAND_INS[usual, name]
        # A new function each time, so that the file can set no attribute of ours.
        return lambda *arguments: stand_in(*arguments)


def read(path: Path) -> Any:
    data = path.read_bytes()
    try:
        # This pass checks every length, for which the unpickler would allocate on trust.
        for opcode, argument, _ in pickletools.genops(data):
            if opcode.name.endswith("PUT") and int(argument or 0) > len(data):
                raise ValueError("it claims an absurd number of objects")
        return _Reader(io.BytesIO(data)).load()
    except _Refused as name:
        raise ValueError(
            f'"{path}" holds more than arrays: loading it would call {name}, which was not run'
        ) from None
    except Exception as error:
        raise ValueError(f'"{path}" is truncated or damaged: {error}') from None
