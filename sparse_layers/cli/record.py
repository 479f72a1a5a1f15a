"""`sparse-layers record FOLDER -- COMMAND`."""

from __future__ import annotations

import argparse
import os
import re
import runpy
import shutil
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from .._utils import files
from ..data.recording import Recording, recording
from .console import announce, show

_PYTHON = re.compile(r"python[\d.]*")


def add_parser(commands: Any) -> argparse.ArgumentParser:
    about = "Run a Python program, and save what it feeds each Paddle model, as files for --data."
    parser = commands.add_parser("record", help=about, description=about)
    parser.add_argument("folder", metavar="FOLDER", type=files.as_path, help="a new folder")
    parser.add_argument(
        "program",
        metavar="-- COMMAND",
        nargs=argparse.REMAINDER,
        help="python SCRIPT, python -m MODULE, or a command that is written in Python, such as "
        "paddleocr; with its arguments",
    )
    return parser


def run(options: argparse.Namespace) -> int:
    folder = options.folder
    files.check_free_folder(folder)
    files.check_writable(folder / "model.npz")
    start, arguments, home = _program_of(options.program)
    recordings: dict[Path, Recording] = {}
    try:
        with (
            recording(folder.absolute()) as recordings,
            patch.multiple(sys, argv=arguments, path=[home, *sys.path]),
        ):
            earlier = set(threading.enumerate())
            code = _exit_code_of(start)
            _wait_for_threads(earlier)
    finally:  # a server ends by Ctrl-C
        for each in (each for each in recordings.values() if each.calls):
            show(f'"{folder / each.file.name}" has {each.samples:,} samples for "{each.model}"')
    if not code and not any(each.calls for each in recordings.values()):
        raise ValueError(
            "nothing was recorded: the program ran no predictor from paddle.inference in its own "
            "process. Turn off its worker processes, and any other engine"
        )
    return code


def _program_of(words: Sequence[str]) -> tuple[Callable[[], object], list[str], str]:
    """Return what starts a command, its `sys.argv`, and the folder that it imports from."""
    words = list(words[1:] if words[:1] == ["--"] else words)
    if is_python := bool(words and _PYTHON.fullmatch(Path(words[0]).name)):
        del words[0]
    if is_python and words[:1] == ["-m"] and words[1:]:
        return partial(runpy.run_module, words[1], None, "__main__", True), words[1:], os.getcwd()
    if words and words[0].startswith("-"):
        raise ValueError(f'the command runs in this process, so leave out "{words[0]}"')
    if not words:
        raise ValueError("give a command after --, as in: record seen -- python serve.py photos")
    script = Path(words[0] if is_python else shutil.which(words[0]) or words[0])
    if not script.is_file():
        raise FileNotFoundError(f'there is no script or command "{words[0]}"')
    first_line = files.first_bytes(script).partition(b"\n")[0]
    if not (is_python or script.suffix == ".py" or re.match(rb"#!.*python", first_line)):
        raise ValueError(f'"{words[0]}" is no Python program; give the script that it starts')
    return (
        partial(runpy.run_path, str(script), None, "__main__"),
        words,
        str(script.resolve().parent),
    )


def _exit_code_of(start: Callable[[], object]) -> int:
    try:
        start()
    except SystemExit as end:
        if isinstance(end.code, int) or end.code is None:
            return end.code or 0
        announce(str(end.code))
        return 1
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def _wait_for_threads(earlier: set[threading.Thread]) -> None:
    """Wait for the program's threads, as Python would. An executor's end only with the process."""

    def is_awaited(thread: threading.Thread) -> bool:
        home = getattr(getattr(thread, "_target", None) or thread, "__module__", None) or ""
        return not (thread.daemon or thread in earlier or home.startswith("concurrent.futures"))

    while thread := next(filter(is_awaited, threading.enumerate()), None):
        thread.join()
