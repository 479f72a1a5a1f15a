"""Parsing the command line, and turning a command's errors into messages."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import paddle

from .._utils.tables import printable
from . import build_kernels, inspect

_BAD_INPUT = 2


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit code."""
    parser = argparse.ArgumentParser(prog="sparse-layers")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in (inspect, build_kernels):
        command.add_parser(commands).set_defaults(run=command.run)
    options = parser.parse_args(arguments)
    paddle.set_device("cpu")
    try:
        return options.run(options)
    except (OSError, ValueError, ImportError) as error:
        message = printable(str(error))
    except MemoryError:
        message = "out of memory; that says nothing about the file"
    print(f"sparse-layers: {message}", file=sys.stderr)
    return _BAD_INPUT
