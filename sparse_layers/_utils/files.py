"""Writing files so that a failure leaves the old ones whole."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Union

PathLike = Union[str, os.PathLike[str]]


def as_path(path: object) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path must be a string or a Path, got {type(path).__name__}")
    return Path(path).expanduser()


def as_target(path: PathLike) -> Path:
    """A path to write to, or a prefix: `jit.load` refuses one that is a folder too."""
    target = as_path(path)
    if target.is_dir() or target.name in ("", "..") or os.fspath(path).endswith(("/", os.sep)):
        raise IsADirectoryError(f'"{path}" is a folder; add a name for the file')
    return target


@contextmanager
def staging(target: Path) -> Iterator[Path]:
    """A scratch folder beside `target`, from which `publish` can move files in one step."""
    folder = Path(os.path.realpath(target)).parent
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".unfinished-") as scratch:
        yield Path(scratch)


def publish(finished: dict[Path, Path]) -> None:
    """Move files to their targets, once all are on the disk. A link keeps pointing at its file."""
    for source, target in finished.items():
        with source.open("r+b") as file:
            os.fsync(file.fileno())
        # Some writers make their files private. A new one shows what the umask allows.
        fresh = source.with_name("permissions")
        fresh.touch()
        shutil.copymode(target if target.exists() else fresh, source)
    for source, target in finished.items():
        source.replace(os.path.realpath(target))


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path to write to, which becomes `target` if the block ends well."""
    with staging(target) as folder:
        draft = folder / f"draft{target.suffix}"
        yield draft
        publish({draft: target})
