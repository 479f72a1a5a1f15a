"""Finding the files of a saved program."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn

from .._paddle.runnable import reads_pir
from .._paddle.saved import INFO, OLD_IR, PARAMS, PIR
from .._utils import pickles
from .._utils.files import first_bytes
from . import foreign

# Before Paddle 2, the files had any names, so they are known by their first bytes.
_PROGRAM_START = re.compile(rb'\n[\x80-\xff]{0,4}[\0-\x7f]\x08\0\x10|\{\s*"base_code"')
_TENSOR_START = re.compile(rb"\0{16}.\0{3}\x08", re.DOTALL)
_OLD_DEFAULT_NAME = "__model__"


def prefix_of(path: Path) -> Path:
    """Return `path` without its Paddle suffix: the prefix that a saved program's files share."""
    ending = next((end for end in (PIR, OLD_IR, PARAMS, INFO) if path.name.endswith(end)), "")
    return path.with_name(path.name.removesuffix(ending) or path.name)


def with_suffix(prefix: Path, suffix: str) -> Path:
    """Return `prefix` with `suffix` appended to the file name."""
    # Not `Path.with_suffix`, which would cut "net.v2" short.
    return prefix.with_name(prefix.name + suffix)


def program_file(prefix: Path) -> Path:
    """Return the `.json` or `.pdmodel` file for `prefix`.

    If both exist, return the newer file, because the saved weights belong to that one.
    """
    found = [path for end in (PIR, OLD_IR) if (path := with_suffix(prefix, end)).is_file()]
    if not found:
        raise FileNotFoundError(f'found neither "{prefix}{PIR}" nor "{prefix}{OLD_IR}"')
    return max(found, key=lambda path: path.stat().st_mtime)


def is_program(path: Path) -> bool:
    """Whether `path` is the file of a program, by its name or its first bytes."""
    has_weights = path.suffix == PIR and os.path.isfile(path.with_suffix(PARAMS))
    is_named = has_weights or path.suffix == OLD_IR or path.name == _OLD_DEFAULT_NAME
    return os.path.isfile(path) and (is_named or bool(_PROGRAM_START.match(first_bytes(path))))


def holds_tensors(path: Path) -> bool:
    """Whether `path` is a file with the weights of a program, or with one of them."""
    return bool(_TENSOR_START.match(first_bytes(path)))


def programs_in(folder: Path) -> list[Path]:
    """Return one file for each program in a folder, whatever its formats and the links to it."""
    found: dict[str, Path] = {}
    # Archives from macOS hold a "._" file beside each real one.
    for file in sorted(filter(is_program, folder.glob("[!.]*")), key=lambda f: (f.is_symlink(), f)):
        chosen = program_file(prefix_of(file)) if file.suffix in (PIR, OLD_IR) else file
        found.setdefault(os.path.realpath(chosen), chosen)
    return sorted(found.values())


def weights_file(program: Path) -> Path | None:
    """Return the one file with all of a program's weights, or None if there is no such file."""
    prefix = prefix_of(program)
    if (usual := with_suffix(prefix, PARAMS)).is_file():
        return usual
    if holds_tensors(paired := prefix.with_name(prefix.name.replace("model", "params"))):
        return paired
    if len(programs_in(program.parent)) > 1:
        return None
    candidates = list(filter(holds_tensors, program.parent.glob("[!.]*")))
    return candidates[0] if len(candidates) == 1 else None


def files_with_tensors(program: Path, names: Collection[str]) -> tuple[Path, ...]:
    """Return the file with all these tensors, or else each one's own, in the order of the names."""
    own = {name: program.parent / name for name in sorted(names)}
    is_inside = all(
        program.parent in f.parents and ".." not in Path(n).parts for n, f in own.items()
    )
    missing = [name for name, file in own.items() if not (is_inside and os.path.isfile(file))]
    combined = weights_file(program)
    if combined and combined not in own.values():
        return (combined,)
    if not missing:
        return tuple(own.values())
    if len(missing) < len(own):
        raise FileNotFoundError(
            f'"{program}" has a file for each weight, but "{missing[0]}" is missing'
        )
    prefix = prefix_of(program)
    expected = f"{prefix.name}{PARAMS}" if prefix != program else "__params__ or params"
    remedy = f"put {expected} beside it"
    if with_suffix(prefix, ".pdparams").is_file():
        remedy += (
            ". The .pdparams file is a state dict for training; export the model for inference"
        )
    raise FileNotFoundError(f'the weights of "{program}" are missing; {remedy}')


def find_program(path: Path) -> Path:
    """Return the program's file for a prefix, any of a model's files, or its folder.

    Raises:
        FileNotFoundError: If there is no such model, or a folder holds several.
        ValueError: If the file is of another kind, or this Paddle cannot read its format.
    """
    file = program_at(path) or _refuse(path)
    if file.suffix == PIR and not reads_pir():
        older = with_suffix(prefix_of(file), OLD_IR)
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
    if path.is_file() and (path.suffix == PIR or is_program(path)):
        return path
    if path.name and not (path.is_dir() and not Path(f"{path}{PARAMS}").is_file()):
        prefix = prefix_of(path)
        if any(with_suffix(prefix, end).is_file() for end in (PIR, OLD_IR)):
            return program_file(prefix)
    if not path.is_dir() and not holds_tensors(path):
        return None
    folder = path if path.is_dir() else path.parent
    programs = programs_in(folder)
    if not path.is_dir():
        return next((file for file in programs if weights_file(file) == path), None) or (
            programs[0] if len(programs) == 1 and path.suffix != PARAMS else None
        )
    if len(programs) > 1:
        names = ", ".join(prefix_of(file).name for file in programs)
        raise FileNotFoundError(f'"{folder}" holds several models ({names}); name one of them')
    return next(iter(programs), None)


def check_not_foreign(program: Path) -> None:
    """Raise ValueError if a program's file, or that of its weights, is of another known kind."""
    for file in (program, with_suffix(prefix_of(program), PARAMS)):
        if problem := foreign.explanation(file):
            raise ValueError(problem)


def records_file(program: Path) -> Path | None:
    """Return the file in which `jit.save` noted the state-dict keys, if there is one."""
    weights = weights_file(program) if program.suffix != PIR else None
    return info if weights and (info := with_suffix(weights, ".info")).is_file() else None


def records_beside(file: Path) -> dict[str, dict[str, Any]]:
    """Return what `jit.save` noted of each tensor, such as its state-dict key; for PIR, none."""
    info = records_file(file)
    found = pickles.read(info) if info else {}
    if not isinstance(found, dict) or not all(isinstance(v, dict) for v in found.values()):
        raise ValueError(f'"{info}" is damaged; the model opens without it')
    return found


def _refuse(path: Path) -> NoReturn:
    """Raise the error for a path that stands for no program, with what is there instead."""
    if holds_tensors(path):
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
        if inner := [str(folder) for folder in folders if programs_in(folder)]:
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
