"""Building the kernels on first use. The compiler here is a script that hands out a real build."""

import hashlib
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import run_python

import sparse_layers as sl
from sparse_layers.cli import main
from sparse_layers.deploy.kernels import building

pytestmark = pytest.mark.slow

LOAD = """
import sys, sparse_layers as sl
sys.stderr = sys.stdout
sl.load_kernels()
"""
WITHOUT_COMPILER = """
import paddle, pytest, sparse_layers as sl
model = sl.sparsify(paddle.nn.Linear(8, 8))
for needs_one in (sl.load_kernels, lambda: sl.accelerate(model, paddle.ones([1, 8]))):
    with pytest.raises(RuntimeError, match=r"need a C\\+\\+ compiler.*apt install g\\+\\+"):
        needs_one()
assert sl.report(model).ok
"""


def script(path, body):
    path.write_text(f"#!{sys.executable}\nimport shutil, sys, time\n{body}\n")
    path.chmod(0o755)
    return str(path)


def test_two_processes_at_once_build_once_and_a_third_needs_no_compiler(tmp_path):
    sl.load_kernels()
    link = f"time.sleep(2); shutil.copy({str(building.library_path())!r}, sys.argv[-1][2:])"
    cache = tmp_path / "new 缓存"
    env = {
        "SPARSE_LAYERS_CACHE": str(cache),
        "CXX": script(tmp_path / "cxx", f"if '-shared' in sys.argv: {link}"),
    }

    with ThreadPoolExecutor() as pool:
        said = "".join(pool.map(lambda _: run_python("-c", LOAD, env=env), range(2)))

    assert said.count("building the sparse CPU kernels into") == 1
    assert sorted(path.suffix for path in cache.iterdir()) == [".lock", ".so"]
    assert "sparse_layers:" not in run_python("-c", LOAD, env={**env, "CXX": "absent"})


def test_without_a_compiler_only_the_kernels_fail(tmp_path):
    run_python("-c", WITHOUT_COMPILER, env={"SPARSE_LAYERS_CACHE": str(tmp_path), "CXX": "absent"})


@pytest.fixture
def load_anew(monkeypatch, tmp_path):
    monkeypatch.setenv("SPARSE_LAYERS_CACHE", str(tmp_path / "cache"))
    return building._load.__wrapped__


def test_a_failed_build_shows_the_compilers_words_and_leaves_nothing(
    load_anew, monkeypatch, tmp_path
):
    monkeypatch.setenv("CXX", script(tmp_path / "cxx", "sys.exit('out of registers')"))

    with pytest.raises(RuntimeError, match=r"(?s)failed to build.*out of registers"):
        load_anew()
    assert [path.suffix for path in (tmp_path / "cache").iterdir()] == [".lock"]


def test_a_cache_that_cannot_be_written_names_the_setting(load_anew, tmp_path):
    (tmp_path / "cache").write_text("a file")

    with pytest.raises(RuntimeError, match="set SPARSE_LAYERS_CACHE"):
        load_anew()


def unloadable(library):
    """The library with a right digest, but linked to one that is gone."""
    body = library[:-32].replace(b"libstdc++.so.6", b"libabsent.so.6")
    return body + hashlib.sha256(body).digest()


@pytest.mark.parametrize("spoil", [lambda library: library[:100_000], unloadable])
def test_a_library_that_would_not_load_is_built_anew(spoil, tmp_path):
    sl.load_kernels()
    sound = building.library_path()
    (tmp_path / sound.name).write_bytes(spoil(sound.read_bytes()))
    link = f"if '-shared' in sys.argv: shutil.copy({str(sound)!r}, sys.argv[-1][2:])"
    env = {"SPARSE_LAYERS_CACHE": str(tmp_path), "CXX": script(tmp_path / "cxx", link)}

    assert "building the sparse CPU kernels" in run_python("-c", LOAD, env=env)


def test_the_command_prints_the_path_of_the_library(capsys):
    assert main(["build-kernels"]) == 0

    with open(capsys.readouterr().out.strip(), "rb") as library:
        assert b"sparse_layers_layer" in library.read()


def test_the_command_says_why_it_cannot_build(load_anew, monkeypatch, capsys):
    monkeypatch.setattr(building, "_load", load_anew)
    monkeypatch.setenv("CXX", "absent")

    assert main(["build-kernels"]) == 1
    assert 'CXX names "absent"' in capsys.readouterr().err
