import gc
import json
import os
import resource
from contextlib import contextmanager
from pathlib import Path

# Workers of pytest-xdist would otherwise fight over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["SPARSE_LAYERS_CACHE"] = str(Path(__file__).parent.parent / "build" / "kernels")

import numpy as np
import paddle
import pytest
from hypothesis import HealthCheck, settings

from sparse_layers import asp
from sparse_layers._paddle.tracing import forget_failed_traces
from sparse_layers.cli import main

settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("repeatable")
pytest.register_assert_rewrite("helpers", "language_models", "toolkit_helpers")


@pytest.fixture(autouse=True)
def _small_heap():
    """Hide the imported modules from the collector, which makes searches of the heap quick."""
    if gc.get_freeze_count() < 10_000:  # at the start, and after a test has thawed them
        gc.collect()
        gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    paddle.seed(0)
    np.random.seed(0)


@pytest.fixture(autouse=True)
def _no_leaked_trace():
    """Keep a trace that failed inside Paddle's own `jit.save` from breaking a later test's."""
    forget_failed_traces()


@pytest.fixture
def inspect(capsys):
    def run(*arguments, as_json=True):
        capsys.readouterr()
        status = main(["inspect", *map(str, arguments), *(["--json"] if as_json else [])])
        out, err = capsys.readouterr()
        return status, err if status == 2 else json.loads(out) if as_json else out

    return run


@pytest.fixture
def kernels_win(monkeypatch):
    """Every sparse kernel is the faster, so that no test depends on the clock."""
    monkeypatch.setattr("sparse_layers.deploy.kernels.profile.speedup", lambda *arguments: 2.0)
    monkeypatch.setattr("sparse_layers.deploy.kernels.tuning._MIN_WORK", float("inf"))


@pytest.fixture
def fresh_asp(monkeypatch):
    """Generated names that start from `linear_0`, and none of another test's ASP lists."""
    monkeypatch.setattr("sparse_layers.asp.registry._added", {})
    with paddle.utils.unique_name.guard():
        yield
    asp.reset_excluded_layers()


@pytest.fixture
def disk_limit():
    """A context in which a write fails, as on a full disk, once a file has so many bytes."""

    @contextmanager
    def limited(size):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limited
