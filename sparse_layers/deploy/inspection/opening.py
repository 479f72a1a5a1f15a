"""Detecting which kind of model a path names, and reading its weights."""

from __future__ import annotations

import os
from pathlib import Path

from ...graph import files as graph_files
from ...graph import foreign
from ...graph.reading import parse_graph
from .. import packed_format
from .onnx_models import read_onnx
from .programs import stored_weights
from .state_dicts import read_packed, read_state_dict, shards_in
from .stored import StoredWeight

_INDEX = ".index.json"
# What trainers save beside a model, in the same formats.
_NOT_MODELS = ("optimizer", "master_weights", "scheduler", "scaler", "rng_state")


def read_weights(path: Path, outputs_first: bool | None = None) -> tuple[str, list[StoredWeight]]:
    """Return the kind of model that `path` names, and its weights.

    Args:
        path: A file, a saved program's prefix, or a folder that holds one model.
        outputs_first: Whether a state dict's Linear weights are `[out, in]`; None if unknown.

    Raises:
        OSError: If a file cannot be read.
        ValueError: If a file is of an unknown kind, truncated or damaged.
    """
    file = _main_file(path)
    try:
        return _read(file, outputs_first)
    except (OSError, ImportError, MemoryError):
        raise
    except Exception as error:
        # A damaged file can make a reader raise any exception. Keep those that name a file.
        if f'"{graph_files.prefix_of(file)}' in str(error) or f'"{file.parent}{os.sep}' in str(
            error
        ):
            raise
        raise ValueError(f'"{file}" is damaged: {error}') from None


def _main_file(path: Path) -> Path:
    """Return the file that stands for the model at `path`."""
    if path.is_file():
        return path
    try:
        return graph_files.program_file(path)
    except (FileNotFoundError, ValueError):
        if not path.is_dir():
            raise FileNotFoundError(f'"{path}" does not exist, or is no regular file') from None
    files = [file for file in sorted(path.iterdir()) if not file.name.startswith(_NOT_MODELS)]
    models = [file for file in files if file.name.endswith(_INDEX)]
    shards = {shard for index in models for shard in shards_in(index)}
    endings = (".onnx", ".safetensors", ".pdparams")
    models += [file for file in files if file.name.endswith(endings) and file not in shards]
    models += [graph_files.weights_file(file) or file for file in graph_files.programs_in(path)]
    if len(models) != 1:
        names = ", ".join(sorted(file.name for file in models))
        found = f"several models ({names})" if models else "no model"
        raise FileNotFoundError(f'"{path}" is a folder with {found}; name a file in it')
    return models[0]


def _read(file: Path, outputs_first: bool | None) -> tuple[str, list[StoredWeight]]:
    """Return the kind of a file, by its first bytes and its name, and the weights in it."""
    with file.open("rb") as opened:
        start = opened.read(10)
    if packed_format.is_safetensors(start):
        try:
            return "packed checkpoint", read_packed(file)
        except packed_format.ForeignFile:
            return "state dict", read_state_dict([file], outputs_first)
    if file.name.endswith(_INDEX):
        return "state dict", read_state_dict(shards_in(file), outputs_first)
    if program := graph_files.program_at(file):
        graph_files.check_not_foreign(program)
        return "saved program", stored_weights(parse_graph(program))
    if start.startswith(b"\x80"):
        return "state dict", read_state_dict([file], outputs_first)
    if file.suffix.lower() == ".onnx":
        return "ONNX model", read_onnx(file)
    if graph_files.holds_tensors(file):
        raise FileNotFoundError(f'"{file}" holds weights, but their program is not beside them')
    if explanation := foreign.explanation(file):
        raise ValueError(explanation)
    problem = "is empty" if not start else "is of no kind that inspect reads"
    raise ValueError(
        f'"{file}" {problem}: give a packed checkpoint, a .pdparams or .safetensors state dict or '
        "its index, a saved program or a .onnx model"
    )
