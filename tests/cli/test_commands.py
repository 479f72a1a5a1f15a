"""What all commands share: early checks of their outputs, signals, and a quiet start."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from helpers import MLP, ROOT, batch, values
from paddle.static import InputSpec
from program_helpers import exported

from sparse_layers._utils.interrupts import uninterrupted
from sparse_layers.cli import build_kernels, main, prune
from sparse_layers.deploy.kernels import building, profile, tuning
from sparse_layers.evaluation import predictors

pytestmark = pytest.mark.filterwarnings("always::sparse_layers.SparsityWarning")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder, with a model, its data, and the folder for temporary files."""
    monkeypatch.chdir(tmp_path)
    exported(MLP(), [InputSpec([None, 8])], tmp_path / "source")
    (tmp_path / "source" / "figure.png").touch()
    np.save("x.npy", values(batch(32)))
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return tmp_path


@pytest.mark.parametrize(
    ("target", "plot", "cause"),
    [
        ("out", "new/trials.pgn", "must end in .png"),
        ("out", "trials.pgf", "must end in .png"),
        ("out", "", "is a folder"),
        ("out", "x.npy/trials.png", "no writable folder"),
        ("out", "new/" + "long" * 80 + ".png", "too long"),
        ("out.png", "out.png", "needed for the folder"),
        ("out.png/fast", "out.png", "needed for the folder"),
        ("out", "out/figure.png", "would replace a copy"),
    ],
)
def test_a_bad_plot_is_refused_before_the_model_is_loaded(folder, capsys, target, plot, cause):
    before = set(folder.rglob("*"))

    code = main(["compress", "source", target, "--data", "x.npy", "--plot", plot])

    said = capsys.readouterr().err
    assert (code, cause in said, "loading" in said) == (2, True, False), said
    assert set(folder.rglob("*")) == before


def test_inspect_checks_its_plot_before_it_reads(inspect):
    assert "must end in .png" in inspect("absent", "--plot", "net.pgn")[1]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_a_signal_while_writing_leaves_nothing(folder, monkeypatch, number):
    before, handler = set(folder.rglob("*")), signal.getsignal(number)
    monkeypatch.setattr(prune, "_losses", lambda *_: signal.raise_signal(number))

    code = main(["prune", "source", "new/target", "--data", "x.npy"])

    assert (code, set(folder.rglob("*")), signal.getsignal(number)) == (
        128 + number,
        before,
        handler,
    )


def test_a_signal_waits_for_a_step_that_cannot_be_undone(monkeypatch):
    done = []

    def run(_):
        with uninterrupted():
            signal.raise_signal(signal.SIGTERM)
            done.append("inside")
        done.append("after")

    monkeypatch.setattr(build_kernels, "run", run)

    assert (main(["build-kernels"]), done) == (143, ["inside"])


def test_a_swallowed_signal_comes_again(monkeypatch):
    def run(_):
        with suppress(BaseException):
            signal.raise_signal(signal.SIGTERM)
        time.sleep(20)

    monkeypatch.setattr(build_kernels, "run", run)

    assert main(["build-kernels"]) == 143


def test_a_hangup_stays_ignored_under_nohup(monkeypatch):
    monkeypatch.setattr(build_kernels, "run", lambda _: signal.raise_signal(signal.SIGHUP) or 0)
    handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert main(["build-kernels"]) == 0
    finally:
        signal.signal(signal.SIGHUP, handler)


def has_ended(pid):
    """Whether a process is gone, or is dead and waits to be collected, within a moment."""
    for _ in range(100):
        try:
            if Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z":
                return True
        except OSError:
            return True
        time.sleep(0.02)
    return False


@pytest.mark.slow
def test_a_signal_during_the_build_ends_the_compilers_own_children(folder, monkeypatch):
    compiler = folder / "cxx"
    compiler.write_text(
        f'#!/bin/sh\nsleep 30 &\necho $! >> {folder}/pids\ntouch "$TMPDIR/cc.s"\n'
        f"mkdir {folder}/once && kill {os.getpid()}\nwait\n"
    )
    monkeypatch.setenv("CXX", f"sh {compiler}")
    monkeypatch.setenv("SPARSE_LAYERS_CACHE", str(folder / "cache"))
    monkeypatch.setattr(building, "_load", building._load.__wrapped__)

    assert main(["build-kernels"]) == 143

    assert all(map(has_ended, Path("pids").read_text().split()))
    assert ([file.suffix for file in Path("cache").iterdir()], os.listdir("tmp")) == ([".lock"], [])


@pytest.mark.slow
def test_a_signal_during_the_timing_ends_its_process(folder, monkeypatch):
    timer = (
        "import os, time; open('pid', 'w').write(str(os.getpid())); "
        f"os.kill({os.getpid()}, {signal.SIGHUP:d}); time.sleep(30)"
    )
    monkeypatch.setattr(predictors, "_TIMER", timer)
    monkeypatch.setattr(tuning, "_MIN_WORK", 0)
    monkeypatch.setattr(profile, "speedup", lambda *_: 2.0)

    assert main(["prune", "source", "target", "--accelerate", "float32", "--unchecked"]) == 129

    assert has_ended(Path("pid").read_text())
    assert (os.listdir("tmp"), Path("target").exists()) == ([], False)


@pytest.mark.slow
def test_a_script_imports_quietly_and_still_dies_of_sigterm_after_cleaning_up(tmp_path):
    script = """
import os, signal, warnings
import numpy
before = list(warnings.filters)
import sparse_layers as sl, paddle
assert [entry for entry in warnings.filters if entry in before or "ccache" in str(entry)] == before
os.fsync = lambda _: signal.raise_signal(signal.SIGTERM)
sl.save(sl.sparsify(paddle.nn.Linear(8, 8)), "new/net")
"""
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}

    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )

    assert (done.returncode, os.listdir(tmp_path)) == (-signal.SIGTERM, []), done.stderr
    assert "ccache" not in done.stderr
