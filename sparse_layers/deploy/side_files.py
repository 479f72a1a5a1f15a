"""The files that go along with a model into the folder that replaces it."""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from .._paddle import saved
from ..graph import foreign
from ..graph.files import holds_tensors, is_program, prefix_of, programs_in

_SETTINGS = (".yml", ".yaml", ".json", ".txt", ".prototxt")
_PREDICTOR_CACHE = "_opt_cache"


@dataclass
class SideFiles:
    """What to do with each entry of a model's folder, by its path in that folder.

    Attributes:
        copied: Files and folders. Links are followed, so that the copy needs nothing outside it.
        links: The links that stay links, with their destinations: those that lead nowhere, to the
            model's own files, or back to a folder above them.
        stale: Other forms of the model, which a client could pick up in place of the new one.
        skipped: Everything else that stays behind.
    """

    folder: Path
    copied: list[Path] = field(default_factory=list)
    links: dict[Path, Path] = field(default_factory=dict)
    stale: list[Path] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)

    def copy_to(self, target: Path) -> None:
        for name in self.copied:
            if (self.folder / name).is_dir():
                (target / name).mkdir(exist_ok=True)
            else:
                shutil.copy(self.folder / name, target / name)
        for name, destination in self.links.items():
            (target / name).symlink_to(destination)


def list_side_files(
    folder: Path, own: Collection[Path], target: Path, is_whole_folder: bool
) -> SideFiles:
    """Sort the entries of a model's folder. Nothing is written.

    Args:
        own: The model's own files.
        target: The real path of the new folder, which may lie inside `folder`.
        is_whole_folder: If false, the folder may hold anything, so only settings files are copied.

    Raises:
        OSError: If a file cannot be read, or a link leads to a folder that contains `folder`.
    """
    found, root = SideFiles(folder), _real(folder)
    own_names = {_real(file): file.relative_to(folder) for file in own}

    def visit(name: Path, above: dict[Path, Path]) -> None:
        """Sort one entry. `above` has the name of each folder around it, by real path."""
        path = folder / name
        real = _real(path)
        if path in own or real == target:
            return
        if path.name.startswith("."):
            found.skipped.append(name)
        elif (inside := own_names.get(real) or above.get(real)) is not None:
            found.links[name] = Path(os.path.relpath(root / inside, root / name.parent))
        elif _is_model(path):
            is_same = is_whole_folder or prefix_of(path) in map(prefix_of, own)
            (found.stale if is_same else found.skipped).append(name)
        elif not is_whole_folder and (path.suffix not in _SETTINGS or path.is_dir()):
            found.skipped.append(name)
        elif not os.path.exists(path):
            is_inside = root in real.parents
            found.links[name] = (
                Path(os.path.relpath(real, root / name.parent)) if is_inside else real
            )
        elif real in root.parents:
            raise OSError(
                f'"{path}" is a link to a folder that contains the model\'s own, so it cannot be '
                "copied; remove the link, or name the model's file to copy only its settings"
            )
        elif not os.access(path, os.R_OK):
            raise PermissionError(f'"{path}" cannot be read; allow that, or move it elsewhere')
        elif path.is_file():
            found.copied.append(name)
        elif path.is_dir() and not programs_in(path):
            found.copied.append(name)
            for child in sorted(path.iterdir()):
                visit(name / child.name, {**above, real: name})
        else:  # a pipe or a device, or a folder with another model, such as an earlier target
            found.skipped.append(name)

    for entry in sorted(folder.iterdir()):
        visit(Path(entry.name), {root: Path()})
    return found


def _is_model(path: Path) -> bool:
    """Whether `path` holds a model or its weights, in any form."""
    form = foreign.form_by_name(path)
    is_paddles = path.name.endswith((saved.PARAMS, saved.INFO)) or path.name == _PREDICTOR_CACHE
    is_foreign = form is not None and form.is_model and path.is_file()
    return is_foreign or is_paddles or is_program(path) or holds_tensors(path)


def _real(path: Path) -> Path:
    """Return `path` without links. Unlike `Path.resolve`, this accepts a loop of links."""
    return Path(os.path.realpath(path))
