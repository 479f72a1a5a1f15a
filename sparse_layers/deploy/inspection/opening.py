"""Detecting which kind of file a path names, and reading its weights."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from ..._paddle import saved
from .. import packed_format
from . import checkpoints
from .onnx_models import read_onnx
from .programs import read_saved
from .stored import StoredWeight

Reader = Callable[[Path], list[StoredWeight]]


def read_weights(path: Path) -> tuple[str, list[StoredWeight]]:
    """Return the kind of file that `path` names, and the file's weights.

    Raises:
        OSError: If the file cannot be read.
        ValueError: If the file is of an unknown kind, truncated or damaged.
    """
    kind, reader, file = _recognise(path)
    try:
        return kind, reader(file)
    except packed_format.ForeignFile:
        return "state dict", checkpoints.read_safetensors(file)
    except (OSError, ImportError):
        raise
    except Exception as error:
        # A damaged file can make a reader raise any exception. Keep those that name the file.
        if f'"{saved.prefix_of(file)}' in str(error):
            raise
        raise ValueError(f'"{file}" is damaged: {error}') from None


def _recognise(path: Path) -> tuple[str, Reader, Path]:
    """Return the kind of file that `path` names, its reader, and the file to give that reader."""
    prefix = saved.prefix_of(path) if path.name else path
    if not path.is_file():
        try:
            return "saved program", read_saved, saved.program_file(path)
        except (FileNotFoundError, ValueError):
            problem = "is a folder; name a file in it" if path.is_dir() else "does not exist"
            raise FileNotFoundError(f'"{path}" {problem}') from None
    with path.open("rb") as file:
        start = file.read(10)
    if packed_format.is_safetensors(start):
        return "packed checkpoint", checkpoints.read_packed, path
    if path.suffix in (saved.PIR, saved.OLD_IR):
        return "saved program", read_saved, path
    if prefix != path:
        return "saved program", read_saved, saved.program_file(prefix)
    if start.startswith(b"\x80"):
        return "state dict", checkpoints.read_pickled, path
    if path.suffix.lower() == ".onnx":
        return "ONNX model", read_onnx, path
    problem = "is empty" if not start else "is of no kind that inspect reads"
    raise ValueError(
        f'"{path}" {problem}: give a packed checkpoint, a .pdparams or .safetensors state dict, a '
        "saved program or a .onnx model"
    )
