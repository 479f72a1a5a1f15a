"""Writing a model into files that can stand in for those that it came from."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from paddle import nn

from .._paddle import editing, saved
from .._utils import files
from .._utils.extras import require
from .._utils.interrupts import uninterrupted
from .._utils.warnings import warn
from ..evaluation.onnx_runtime import OnnxSession
from ..evaluation.predictors import Predictor, Served
from ..graph.files import (
    files_with_tensors,
    find_program,
    prefix_of,
    program_file,
    records_file,
    weights_file,
    with_suffix,
)
from ..graph.loading import load_program
from ..graph.reading import parse_graph
from . import onnx_models
from .exporting import export
from .side_files import list_side_files

_NAMES_SHOWN = 10


class Replacement:
    """A source model and the folder for its replacement, both checked before any long work."""

    def __init__(self, source: Path, target: Path, announce: Callable[[str], None]) -> None:
        self.program, self.target = find_program(source), Path(os.path.realpath(target))
        if target.suffix.lower() == ".onnx":
            raise ValueError(
                f'TARGET names a folder for a Paddle model, and "{target}" is named as ONNX, which '
                "has none of the sparse kernels; leave out --accelerate to write ONNX"
            )
        files.check_free_folder(self.target)
        # An empty folder may be writable where its parent is not, as a container's volume is.
        is_enclosed = self.target.is_dir() and not os.access(self.target.parent, os.W_OK)
        self._staged_at = self.target / "model" if is_enclosed else self.target
        files.check_writable(self.target / "model" if self.target.is_dir() else target)
        graph = parse_graph(self.program)
        self._records = records_file(self.program)
        self._weights = files_with_tensors(self.program, graph.tensors) if graph.tensors else ()
        self._has_file_per_tensor = self._weights != (weights_file(self.program),)
        own = {self.program, *self._weights, *filter(None, [self._records])}
        folder = self.program.parent
        self._side_files = list_side_files(folder, own, self.target, source == folder)
        self._say_what_stays_behind(announce)

    def check_beside(self, file: Path) -> None:
        """Raise ValueError if `file` is a name that the target or one of its files needs."""
        real, sides = Path(os.path.realpath(file)), self._side_files
        if real in (self.target, *self.target.parents):
            raise ValueError(
                f'"{file}" is needed for the folder TARGET; give the file another name'
            )
        if real in [self.target / name for name in (*sides.copied, *sides.links)]:
            raise ValueError(f'"{file}" would replace a copy from SOURCE; give it another name')

    @contextmanager
    def writing(self, model: nn.Layer) -> Iterator[Served]:
        """Export `model`, and yield the export to check it. Then give it the source's names.

        No file appears in the target until all are complete and the block has ended.
        """
        with files.staging(self._staged_at) as scratch:
            draft, prefix = scratch / "model", scratch / "export" / "net"
            yield Predictor(
                _export_like(self.program, model, prefix, self.program.suffix != saved.PIR)
            )
            draft.mkdir()
            self._side_files.copy_to(draft)
            self._move_under_source_names(prefix, draft)
            files.check_free_folder(self.target, apart_from=scratch)
            with uninterrupted():
                if not self.target.exists():
                    draft.rename(self.target)
                for path in list(draft.glob("*")):  # into a folder that was there already
                    shutil.move(path, self.target / path.name)

    def _move_under_source_names(self, prefix: Path, draft: Path) -> None:
        """Move an exported program's files into `draft`, in the source's layout."""
        program = program_file(prefix)
        if self._has_file_per_tensor:
            _split_weights(program, draft)
        else:
            with_suffix(prefix, saved.PARAMS).rename(draft / self._weights[0].name)
        if self._records:
            with_suffix(prefix, saved.INFO).rename(draft / self._records.name)
        program.rename(draft / self.program.name)

    def _say_what_stays_behind(self, announce: Callable[[str], None]) -> None:
        sides = self._side_files
        if sides.stale:
            warn(f"not copied, as they would still hold the original model: {_listed(sides.stale)}")
        if sides.skipped:
            announce(f"not copied from {sides.folder}: {_listed(sides.skipped)}")
        if broken := [name for name in sides.links if not os.path.exists(sides.folder / name)]:
            warn(f"these links lead nowhere, in SOURCE and so in TARGET: {_listed(broken)}")


class OnnxFile:
    """A source model and the new ONNX file for its replacement, checked before any long work."""

    def __init__(self, source: Path, target: Path) -> None:
        self.program, self.target = find_program(source), target
        onnx_models.check_installed()
        require("onnxruntime", "onnx")
        self._check_free()
        files.check_writable(target)

    @contextmanager
    def writing(self, model: nn.Layer) -> Iterator[Served]:
        """Export `model`, and yield the export in ONNX Runtime to check it. Then publish it."""
        with files.staging(self.target) as scratch:
            _export_like(self.program, model, scratch / "net", pdmodel=False)
            yield OnnxSession(converted := onnx_models.convert(scratch / "net"))
            self._check_free()
            files.publish({converted: self.target})

    def check_beside(self, file: Path) -> None:
        """Any other file may lie beside this one."""

    def _check_free(self) -> None:
        if os.path.lexists(self.target):
            raise FileExistsError(f'"{self.target}" exists already; name a new file')


def shrink_in_place(program: Path) -> None:
    """Replace the files of a saved program with those of its shrunk copy."""
    with files.staging(program) as scratch:
        _export_like(program, load_program(program), scratch / "net", program.suffix != saved.PIR)
        ends = {file: file.name.removeprefix("net") for file in scratch.iterdir()}
        files.publish({file: with_suffix(prefix_of(program), end) for file, end in ends.items()})


def _export_like(source: Path, model: nn.Layer, prefix: Path, pdmodel: bool) -> Path:
    """Export `model` with the output names of the program `source`, and return its own program."""
    export(model, prefix, pdmodel=pdmodel)
    editing.rename_outputs(program_file(prefix), parse_graph(source).output_names)
    return program_file(prefix)


def _split_weights(program: Path, folder: Path) -> None:
    """Write each of an exported program's tensors into `folder`, as a file with its name."""
    if names := sorted(parse_graph(program).tensors):
        (file,) = files_with_tensors(program, names)
        for name, (_, stored) in zip(names, saved.tensors_in(file)):
            (folder / name).write_bytes(stored)


def _listed(paths: Sequence[Path]) -> str:
    more = f" and {len(paths) - _NAMES_SHOWN} more" if len(paths) > _NAMES_SHOWN else ""
    return ", ".join(map(str, paths[:_NAMES_SHOWN])) + more
