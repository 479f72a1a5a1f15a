"""Parsing the command line, and turning a command's errors into messages."""

from __future__ import annotations

import argparse
import signal
import warnings
from collections.abc import Sequence
from contextlib import suppress

import paddle

from .._paddle import threads
from .._utils.interrupts import Terminated, unwinding_on_signals
from . import build_kernels, compare, compress, inspect, prune, record
from .console import announce

_FAILED, _BAD_INPUT, _SIGNALLED = 1, 2, 128


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit code."""
    parser = argparse.ArgumentParser(prog="sparse-layers")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in (compress, prune, compare, record, inspect, build_kernels):
        command.add_parser(commands).set_defaults(run=command.run)
    options = parser.parse_args(arguments)
    paddle.set_device("cpu")
    threads.choose_fast_products()
    try:
        with unwinding_on_signals(then_die=False), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: announce(f"warning: {message}")
            return options.run(options)
    except (OSError, ValueError, ImportError) as error:
        message = str(error).replace("report(model)", "sparse-layers inspect SOURCE")
        code = _BAD_INPUT
    except MemoryError:
        message, code = "out of memory; that says nothing about the file", _BAD_INPUT
    except RuntimeError as error:  # such as kernels that cannot be built
        message, code = str(error), _FAILED
    except KeyboardInterrupt:
        message, code = "interrupted", _SIGNALLED + signal.SIGINT
    except Terminated as error:
        message, code = f"stopped by {error}", _SIGNALLED + error.number
    with suppress(OSError):  # after SIGHUP, the terminal is gone
        announce(message)
    return code
