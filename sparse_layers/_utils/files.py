"""Paths, and writing files atomically, so that a failure leaves the old files intact."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Union

from .interrupts import uninterrupted, unwinding_on_signals

PathLike = Union[str, os.PathLike[str]]


def as_path(path: object) -> Path:
    """Return `path` as a `Path` with `~` expanded; raise TypeError if it is not a path."""
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path must be a string or a Path, got {type(path).__name__}")
    return Path(path).expanduser()


def first_bytes(path: Path) -> bytes:
    """Return enough of a file's start to tell its format; nothing if it is no readable file."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return b""
    with path.open("rb") as file:
        return file.read(512)


def as_target(path: PathLike) -> Path:
    """Return `path` as an output file or file prefix; raise IsADirectoryError for a folder.

    A prefix must not be a folder either, because `jit.load` refuses such a prefix.
    """
    target = as_path(path)
    if target.is_dir() or target.name in ("", "..") or os.fspath(path).endswith(("/", os.sep)):
        raise IsADirectoryError(f'"{path}" is a folder; add a name for the file')
    _check_replaceable(target)
    return target


def _check_replaceable(target: Path) -> None:
    """Raise OSError if `target` exists but is no regular file, so a rename would destroy it."""
    if target.exists() and not target.is_file():
        raise OSError(f'"{target}" is a folder, pipe or device; give the name of a regular file')


def check_free_folder(target: Path, apart_from: Path | None = None) -> None:
    """Raise FileExistsError unless `target` is new, or a folder with nothing but `apart_from`."""
    if os.path.lexists(target) and (
        not target.is_dir() or any(path != apart_from for path in target.iterdir())
    ):
        raise FileExistsError(f'"{target}" exists already; name a new or empty folder')


def check_writable(target: Path) -> None:
    """Raise OSError unless a file or folder can be made at `target`. Nothing is left behind."""
    real = Path(os.path.realpath(target))
    parent = next(folder for folder in real.parents if os.path.exists(folder))
    try:
        with scratch_folder(parent) as folder:
            (folder / real.relative_to(parent)).mkdir(parents=True)
    except OSError as error:
        is_usable = parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)
        cause = error.strerror if is_usable else f'"{parent}" is no writable folder'
        raise type(error)(f'"{target}" cannot be made: {cause}') from None


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield a temporary folder, which is removed after Ctrl-C, SIGTERM and SIGHUP too.

    It lies in `parent`, or else in the system's folder. Parents that are made for it go with it,
    unless they have gained other files.
    """
    missing = [p for p in (parent, *parent.parents) if not os.path.exists(p)] if parent else []
    scratch = None
    with unwinding_on_signals():
        try:
            with uninterrupted():
                if parent:
                    parent.mkdir(parents=True, exist_ok=True)
                scratch = tempfile.TemporaryDirectory(dir=parent, prefix=".unfinished-")
            yield Path(scratch.name)
        finally:
            with uninterrupted():
                if scratch:
                    scratch.cleanup()
                for folder in missing:
                    with suppress(OSError):
                        folder.rmdir()


def staging(target: Path) -> AbstractContextManager[Path]:
    """Return a `scratch_folder` beside `target`, from which `publish` moves files atomically."""
    return scratch_folder(Path(os.path.realpath(target)).parent)


def publish(finished: dict[Path, Path]) -> None:
    """Flush all source files to disk, then move each to its target.

    `finished` maps sources to targets. A target keeps its permissions. If a target is a symbolic
    link, the file that it points to is replaced.
    """
    for source, target in finished.items():
        _check_replaceable(target)
        with source.open("r+b") as file:
            os.fsync(file.fileno())
        # Some writers make their files private. A new file has the umask's default permissions.
        fresh = source.with_name("permissions")
        fresh.touch()
        shutil.copymode(target if target.exists() else fresh, source)
    with uninterrupted():  # or a new program could stay beside old weights
        for source, target in finished.items():
            source.replace(os.path.realpath(target))


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `target` unless the block raises."""
    with staging(target) as folder:
        draft = folder / f"draft{target.suffix}"
        yield draft
        publish({draft: target})
