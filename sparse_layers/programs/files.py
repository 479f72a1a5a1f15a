"""Finding the files of a saved program."""

from __future__ import annotations

import glob
from pathlib import Path
from typing import Any, NoReturn

from .._paddle import graphs, saved
from .._utils import pickles
from . import foreign


def find_program(path: Path) -> Path:
    """Return the program's file for a prefix, any of a model's files, or its folder.

    Raises:
        FileNotFoundError: If there is no such model, or a folder holds several.
        ValueError: If the file is of another kind, or this Paddle cannot read its format.
    """
    file = program_at(path) or _refuse(path)
    if file.suffix == saved.PIR and not graphs.reads_pir():
        older = saved.with_suffix(saved.prefix_of(file), saved.OLD_IR)
        if file == path or not older.is_file():
            raise ValueError(
                f'"{file}" is in the format of Paddle 3, which this Paddle cannot read'
            )
        file = older
    check_not_foreign(file)
    return file


def program_at(path: Path) -> Path | None:
    """Return the file of the program that `path` stands for, in either format, or None.

    Raises:
        FileNotFoundError: If `path` could stand for several programs.
    """
    if path.is_file() and (path.suffix == saved.PIR or saved.is_program(path)):
        return path
    if path.name and not (path.is_dir() and not Path(f"{path}{saved.PARAMS}").is_file()):
        prefix = saved.prefix_of(path)
        if any(saved.with_suffix(prefix, end).is_file() for end in (saved.PIR, saved.OLD_IR)):
            return saved.program_file(prefix)
    if not path.is_dir() and not saved.holds_tensors(path):
        return None
    folder = path if path.is_dir() else path.parent
    programs = saved.programs_in(folder)
    if not path.is_dir():
        return next((file for file in programs if saved.weights_file(file) == path), None) or (
            programs[0] if len(programs) == 1 and path.suffix != saved.PARAMS else None
        )
    if len(programs) > 1:
        names = ", ".join(saved.prefix_of(file).name for file in programs)
        raise FileNotFoundError(f'"{folder}" holds several models ({names}); name one of them')
    return next(iter(programs), None)


def check_not_foreign(program: Path) -> None:
    """Raise ValueError if a program's file, or that of its weights, is of another known kind."""
    for file in (program, saved.with_suffix(saved.prefix_of(program), saved.PARAMS)):
        if problem := foreign.explanation(file):
            raise ValueError(problem)


def records_file(program: Path) -> Path | None:
    """Return the file in which `jit.save` noted the state-dict keys, if there is one."""
    weights = saved.weights_file(program) if program.suffix != saved.PIR else None
    return info if weights and (info := saved.with_suffix(weights, ".info")).is_file() else None


def records_beside(file: Path) -> dict[str, dict[str, Any]]:
    """Return what `jit.save` noted of each tensor, such as its state-dict key; for PIR, none."""
    info = records_file(file)
    found = pickles.read(info) if info else {}
    if not isinstance(found, dict) or not all(isinstance(v, dict) for v in found.values()):
        raise ValueError(f'"{info}" is damaged; the model opens without it')
    return found


def _refuse(path: Path) -> NoReturn:
    """Raise the error for a path that stands for no program, with what is there instead."""
    if saved.holds_tensors(path):
        raise FileNotFoundError(
            f'"{path}" holds weights, but their program is not beside them; it is a .pdmodel or '
            ".json file of the same name, or __model__"
        )
    if path.is_file():
        raise ValueError(
            foreign.explanation(path)
            or f'"{path}" is not a saved Paddle program; give a .pdmodel, .json or __model__ file, '
            "or its folder"
        )
    if path.is_dir():
        problem, nearby = f'"{path}" holds no .pdmodel, .json or __model__ program', path.iterdir()
        folders = sorted(filter(Path.is_dir, path.glob("[!.]*")))
        if inner := [str(folder) for folder in folders if saved.programs_in(folder)]:
            raise FileNotFoundError(f"{problem}; try {', '.join(inner)}")
    elif path.is_symlink():
        raise FileNotFoundError(f'"{path}" is a link to "{path.readlink()}", which does not exist')
    else:
        problem = f'found neither "{path}" nor a .json or .pdmodel file with that prefix'
        nearby = path.parent.glob(f"{glob.escape(path.name)}.*")
    named = filter(foreign.form_by_name, sorted(nearby))
    raise FileNotFoundError(
        ". ".join([problem, *filter(None, map(foreign.explanation, named))][:2])
    )
