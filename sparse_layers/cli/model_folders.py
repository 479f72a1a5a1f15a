"""Writing a model into a folder that can stand in for the one that it came from."""

from __future__ import annotations

import argparse
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from paddle import nn

from .._paddle import editing, saved
from .._utils import files
from .._utils.arrays import Array
from .._utils.interrupts import uninterrupted
from .._utils.warnings import warn
from ..deploy.exporting import export
from ..deploy.kernels.predictors import open_predictor, run_predictor
from ..graph.files import (
    files_with_tensors,
    find_program,
    program_file,
    records_file,
    weights_file,
    with_suffix,
)
from ..graph.reading import parse_graph
from .console import announce
from .data_files import Batch
from .side_files import list_side_files

NEEDS_KERNELS = "call sparse_layers.load_kernels() before a predictor opens this model"
_NAMES_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "an exported model: its folder, its prefix, or one of its files"
    parser.add_argument("source", metavar="SOURCE", type=files.as_path, help=about)
    parser.add_argument("target", metavar="TARGET", type=files.as_path, help="a new folder")
    for flag, verb in (("--include", "prune only"), ("--exclude", "do not prune")):
        about = f"{verb} these layers, named as by inspect; may be repeated"
        parser.add_argument(flag, action="append", type=_layer_glob, metavar="GLOB", help=about)


def _layer_glob(text: str) -> str:
    """Return a layer's name for its weight's, which is what `inspect` prints."""
    return text.strip().removesuffix(".w_0")


class Replacement:
    """A source model and the folder for its replacement, both checked before any long work."""

    def __init__(self, source: Path, target: Path) -> None:
        self.program, self.target = find_program(source), Path(os.path.realpath(target))
        if target.suffix.lower() == ".onnx":
            raise ValueError(
                f'TARGET names a folder for a Paddle model, and "{target}" is named as ONNX; for '
                "that, pass the folder to load_program, and the model to export"
            )
        self._check_free()
        # An empty folder may be writable where its parent is not, as a container's volume is.
        is_enclosed = self.target.is_dir() and not os.access(self.target.parent, os.W_OK)
        self._staged_at = self.target / "model" if is_enclosed else self.target
        files.check_writable(self.target / "model" if self.target.is_dir() else target)
        graph = parse_graph(self.program)
        self._output_names, self._records = graph.output_names, records_file(self.program)
        self._weights = files_with_tensors(self.program, graph.tensors) if graph.tensors else ()
        self._has_file_per_tensor = self._weights != (weights_file(self.program),)
        own = {self.program, *self._weights, *filter(None, [self._records])}
        folder = self.program.parent
        self._side_files = list_side_files(folder, own, self.target, source == folder)
        self._say_what_stays_behind()

    def check_beside(self, file: Path) -> None:
        """Raise ValueError if `file` is a name that the target or one of its files needs."""
        real, sides = Path(os.path.realpath(file)), self._side_files
        if real in (self.target, *self.target.parents):
            raise ValueError(
                f'"{file}" is needed for the folder TARGET; give the file another name'
            )
        if real in [self.target / name for name in (*sides.copied, *sides.links)]:
            raise ValueError(f'"{file}" would replace a copy from SOURCE; give it another name')

    def write(self, model: nn.Layer, batches: Sequence[Batch]) -> list[Array]:
        """Export `model` under the source's names, and return its served outputs on `batches`.

        No file appears in the target until all are complete and have run.
        """
        with files.staging(self._staged_at) as scratch:
            draft, prefix = scratch / "model", scratch / "export" / "net"
            export(model, prefix, pdmodel=self.program.suffix != saved.PIR)
            editing.rename_outputs(program_file(prefix), self._output_names)
            outputs = _served(prefix, batches) if batches else []
            draft.mkdir()
            self._side_files.copy_to(draft)
            self._move_under_source_names(prefix, draft)
            self._check_free(apart_from=scratch)
            with uninterrupted():
                if not self.target.exists():
                    draft.rename(self.target)
                for path in list(draft.glob("*")):  # into a folder that was there already
                    shutil.move(path, self.target / path.name)
        return outputs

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

    def _check_free(self, apart_from: Path | None = None) -> None:
        if os.path.lexists(self.target) and (
            not self.target.is_dir() or any(path != apart_from for path in self.target.iterdir())
        ):
            raise FileExistsError(f'"{self.target}" exists already; name a new or empty folder')

    def _say_what_stays_behind(self) -> None:
        sides = self._side_files
        if sides.stale:
            warn(f"not copied, as they would still hold the original model: {_listed(sides.stale)}")
        if sides.skipped:
            announce(f"not copied from {sides.folder}: {_listed(sides.skipped)}")
        if broken := [name for name in sides.links if not os.path.exists(sides.folder / name)]:
            warn(f"these links lead nowhere, in SOURCE and so in TARGET: {_listed(broken)}")


def _split_weights(program: Path, folder: Path) -> None:
    """Write each of an exported program's tensors into `folder`, as a file with its name."""
    if names := sorted(parse_graph(program).tensors):
        (file,) = files_with_tensors(program, names)
        for name, (_, stored) in zip(names, saved.tensors_in(file)):
            (folder / name).write_bytes(stored)


def _listed(paths: Sequence[Path]) -> str:
    more = f" and {len(paths) - _NAMES_SHOWN} more" if len(paths) > _NAMES_SHOWN else ""
    return ", ".join(map(str, paths[:_NAMES_SHOWN])) + more


def _served(prefix: Path, batches: Sequence[Batch]) -> list[Array]:
    predictor, outputs = open_predictor(prefix, onednn=False), []
    for batch in batches:
        run_predictor(predictor, batch)
        handles = map(predictor.get_output_handle, predictor.get_output_names())
        outputs += [handle.copy_to_cpu() for handle in handles]
    return outputs
