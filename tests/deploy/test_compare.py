"""`compare`, as a function and as a command."""

import copy

import numpy as np
import pytest
from compression_helpers import correlated, mlp, run
from helpers import snapshot
from paddle import nn
from paddle.static import InputSpec
from program_helpers import exported

import sparse_layers as sl
from sparse_layers.cli import main

pytestmark = pytest.mark.slow
DATA = correlated(8, rows=64)
X = np.concatenate(DATA)


@pytest.fixture
def models(tmp_path):
    dense = mlp()
    sparse = sl.sparsify(copy.deepcopy(dense), 0.3)
    for name, model in (("dense", dense), ("sparse", sparse)):
        exported(model, [InputSpec([None, 32], name=f"{name}_input")], tmp_path / name)
    return dense, sparse


@pytest.mark.parametrize("from_files", [(False, False), (True, False), (True, True)])
def test_layers_and_files_give_the_drop_that_numpy_does(models, tmp_path, from_files):
    before = list(map(snapshot, models))
    sides = zip(from_files, (str(tmp_path / "dense"), tmp_path / "sparse"), models)

    found = sl.compare(
        *(path if is_file else m for is_file, path, m in sides), DATA, metric="argmax"
    )

    old, new = (run(model, X).argmax(1) for model in models)
    assert 0 < found.drop == pytest.approx(np.mean(old != new))
    assert (found.metric, found.bound > found.drop) == ("classifier", True)
    assert found.sizes[0] == 4 * sum(int(p.size) for p in models[0].parameters())
    assert f"{found.speedup:.2f}x" in str(found)
    assert list(map(snapshot, models)) == before


def test_an_accelerated_export_is_smaller_and_close(models, tmp_path):
    fast = sl.accelerate(models[0], DATA[0], precision="int8", tune=False)
    exported(fast, [InputSpec([None, 32])], tmp_path / "fast")

    found = sl.compare(models[0], tmp_path / "fast", DATA, metric="cosine")

    assert 0 < found.drop < 0.001
    assert found.sizes[1] < found.sizes[0] / 2


@pytest.mark.usefixtures("models")
@pytest.mark.parametrize(("limit", "code"), [([], 0), (["90%"], 0), (["0.001"], 1), (["5"], 2)])
def test_the_command_fails_if_the_limit_is_broken(tmp_path, capsys, monkeypatch, limit, code):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", X[:256])
    np.save("b.npy", X[256:])
    flags = ["--data", "a.npy", "--data", "b.npy", *["--max-drop"] * len(limit), *limit]

    assert main(["compare", "dense", "sparse", *flags]) == code
    assert ("on b.npy" in capsys.readouterr().out) == (code != 2)


def test_a_candidate_that_takes_other_inputs_is_named():
    with pytest.raises(ValueError, match=r"the candidate failed on float32\[64, 32\]"):
        sl.compare(mlp(), mlp(width=16), DATA)


def test_a_candidate_with_other_classes_is_refused():
    with pytest.raises(ValueError, match=r"shape \[64, 10\], and the candidate \[64, 5\]"):
        sl.compare(nn.Linear(32, 10), nn.Linear(32, 5), DATA, metric="classifier")
