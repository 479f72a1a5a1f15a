"""Running commands side by side, with no process left behind."""

from __future__ import annotations

import os
import signal
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import IO

from .interrupts import uninterrupted

_POLL_SECONDS = 0.02


def run_all(commands: Iterable[list[str]], at_once: int, environment: Mapping[str, str]) -> None:
    """Run the commands, up to `at_once` at a time. Needs a POSIX system.

    After a failure or an interrupt, the others are killed, with the processes that they started.

    Raises:
        subprocess.CalledProcessError: For the first command that fails, with what it printed.
    """
    waiting = deque(commands)
    running: dict[subprocess.Popen[bytes], IO[bytes]] = {}
    with ExitStack() as stack:
        stack.callback(_kill, running)
        while waiting or running:
            while waiting and len(running) < at_once:
                log = stack.enter_context(tempfile.TemporaryFile())
                with uninterrupted():
                    process = subprocess.Popen(
                        waiting.popleft(),
                        stdout=log,
                        stderr=log,
                        env=environment,
                        start_new_session=True,
                    )
                    running[process] = log
            time.sleep(_POLL_SECONDS)
            for process in [process for process in running if process.poll() is not None]:
                printed = running.pop(process)
                if process.returncode:
                    printed.seek(0)
                    output = printed.read().decode(errors="replace")
                    raise subprocess.CalledProcessError(process.returncode, process.args, output)


def _kill(processes: Iterable[subprocess.Popen[bytes]]) -> None:
    """Kill each process and the rest of its group, and wait for it."""
    with uninterrupted():
        for process in processes:
            with suppress(ProcessLookupError, PermissionError):  # it has just ended
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
