"""`compress` cuts channels too: beside blocks and int8, or alone for a portable result."""

import numpy as np
import onnxruntime
import paddle
import pytest
from compression_helpers import correlated, cosine, mlp, run
from helpers import momentum, snapshot, train
from paddle import nn
from paddle.static import InputSpec
from program_helpers import exported, served

import sparse_layers as sl
from sparse_layers.cli import main
from sparse_layers.compression import compress as compressing
from sparse_layers.compression import search
from sparse_layers.compression.plan import Options
from sparse_layers.deploy.serving import Exports

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("made_up_times"),
    pytest.mark.filterwarnings("error::sparse_layers.SparsityWarning"),
]
SERVED_TIMES = Exports.times
DATA, FRESH = correlated(16, rows=64), np.concatenate(correlated(16, rows=64, seed=1))
SPEC = [InputSpec([None, 32], name="x")]


@pytest.fixture(autouse=True)
def _few_trials(monkeypatch, made_up_times):
    monkeypatch.setattr(search, "_MOST_TRIALS", 2)


def wide():
    """A model in which a random third of the channels barely reaches the outputs."""
    layers = nn.Linear(32, 192), nn.ReLU(), nn.Linear(192, 192), nn.ReLU(), nn.Linear(192, 10)
    model = nn.Sequential(*layers)
    weight = model[2].weight.numpy()
    weight[np.random.default_rng(0).permutation(192)[:64]] *= 1e-3
    model[2].weight.set_value(weight)
    return model


def test_blocks_line_up_in_the_layers_that_lose_channels(tmp_path, monkeypatch):
    def line(self):
        halves = {w: next(y for y in o.ways if y.sparsity == 0.5) for w, o in self.layers.items()}
        return [self.setting(halves), self.setting(halves, dict.fromkeys(self.groups, 128))]

    monkeypatch.setattr(Options, "line", line)
    model = wide()
    before = snapshot(model)

    result = sl.compress(model, DATA, metric="cosine", max_drop=0.05)

    assert snapshot(model) == before
    small = sl.shrink(result.model, SPEC)
    weight = small.state_dict()["2.weight"].numpy()
    blocks = weight.reshape(32, 4, -1) != 0
    assert len(weight) == 128
    assert np.array_equal(blocks.any(axis=1), blocks.all(axis=1))
    part = result.parts[1]
    assert (part.name, part.precisions) == ("2", {"int8": 1})
    assert (part.cut, part.zeros) == pytest.approx((1 - weight.size / 192**2, 1 - blocks.mean()))
    assert part.zeros > 0.45
    assert "load_kernels" in str(result).splitlines()[-1]
    sl.export(result.fast, tmp_path / "fast" / "net", SPEC)
    for outputs in (served(tmp_path / "fast", {"x": FRESH})[0], run(result.model, FRESH)):
        assert cosine(outputs, run(model, FRESH)) > 0.95

    train(result.model, sl.decorate(momentum(result.model)), 1, paddle.to_tensor(DATA[0]))
    sl.save(result.model, tmp_path / "net.safetensors")
    loaded = sl.load(wide(), tmp_path / "net.safetensors")
    assert sl.report(result.model).ok
    assert sl.report(loaded).ok
    sl.export(loaded, tmp_path / "again" / "net", SPEC)
    again = sl.load_program(tmp_path / "again").state_dict()["2.weight"].numpy()
    assert np.array_equal(again != 0, weight != 0)


def test_a_convolutional_network_is_cut_through_its_norms_and_depthwise_layers():
    model = nn.Sequential(
        *(nn.Conv2D(8, 64, 1), nn.BatchNorm2D(64), nn.ReLU(), nn.Conv2D(64, 64, 3, groups=64)),
        *(nn.Conv2D(64, 64, 2), nn.ReLU(), nn.Conv2D(64, 8, 1), nn.Flatten()),
    )
    model.eval()
    model[4].weight.set_value(model[4].weight.numpy() * np.float32([1, 1e-3] * 32)[:, None, None])
    *data, fresh = (x.reshape(-1, 8, 4, 4) for x in correlated(17, rows=64, width=128))

    result = sl.compress(model, data, metric="cosine", max_drop=0.05)

    shapes = {layer.name: layer.shape for layer in sl.report(result.fast).layers}
    assert shapes["0"][0] == shapes["3"][0] == shapes["4"][1] <= 32
    assert cosine(run(result.fast, fresh), run(model, fresh)) > 0.94


def test_an_excluded_layer_keeps_its_outputs():
    result = sl.compress(wide(), DATA, metric="cosine", exclude="0")

    assert (result.parts[0].cut, result.parts[0].zeros) == (0, 0)
    assert "is excluded" in str(result)


def test_a_metric_that_needs_the_class_gets_no_shrunk_model():
    model = wide()

    result = sl.compress(
        model, DATA, metric=lambda m: cosine(run(m[:], FRESH), run(model, FRESH)), max_drop=0.02
    )

    assert type(result.fast) is nn.Sequential
    assert result.best.sparsity > 0.3
    assert "the shrunk model failed" in str(result)


def test_a_model_that_has_lost_channels_is_shrunk_first():
    model = sl.sparsify(wide(), sl.Channels(0.5), example=DATA[0])

    with pytest.warns(sl.SparsityWarning, match="the time ran out"):
        result = sl.compress(model, DATA, metric="cosine", minutes=1e-9)

    assert [layer.shape for layer in sl.report(result.fast).layers][1] == (96, 96)


def test_a_portable_result_needs_no_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr(compressing, "load_kernels", lambda: pytest.fail("the kernels were built"))
    model = wide()

    result = sl.compress(model, DATA, metric="cosine", portable=True)

    sl.export(result.fast, tmp_path / "net", SPEC)
    weights = [p.numpy() for p in sl.load_program(tmp_path).parameters() if p.ndim == 2]
    assert all(weight.all() for weight in weights)
    assert len(weights[1]) <= 128
    assert cosine(served(tmp_path, {"x": FRESH})[0], run(model, FRESH)) > 0.99


@pytest.mark.parametrize("model", [lambda: nn.Linear(32, 64), mlp], ids=["no group", "too dear"])
def test_it_says_so_if_nothing_can_be_cut(model):
    with pytest.warns(sl.SparsityWarning, match="no channel can be cut"):
        result = sl.compress(model(), DATA, metric="cosine", max_drop=1e-7, portable=True)

    assert result.best.name == "dense"


def test_an_onnx_target_is_judged_in_onnx_runtime_and_can_be_compared(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(search, "_MOST_TRIALS", 1)
    source, target = exported(wide(), SPEC, tmp_path / "source"), tmp_path / "small.onnx"
    np.save(tmp_path / "x.npy", np.concatenate(DATA))
    flags = [*map(str, [source, target, "--data", tmp_path / "x.npy"]), "--metric", "cosine"]
    files, run_session = [], onnxruntime.InferenceSession.run

    def spy(self, *arguments):
        files.append(self._model_path)
        return run_session(self, *arguments)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", spy)

    assert main(["compress", *flags]) == 0

    assert len(set(files)) >= 4  # the dense model, two candidates and the result
    (outputs,) = onnxruntime.InferenceSession(str(target)).run(None, {"x": FRESH})
    assert cosine(outputs, served(source, {"x": FRESH})[0]) > 0.99
    assert target.stat().st_size < 0.8 * 4 * 192 * (32 + 192 + 10)
    assert "in ONNX Runtime" in capsys.readouterr().out
    monkeypatch.setattr(Exports, "times", SERVED_TIMES)
    assert main(["compare", *flags, "--max-drop", "0.01"]) == 0


def test_a_model_with_dead_channels_is_listed_at_the_size_that_it_ships_in():
    model = sl.sparsify(wide(), sl.Channels(0.5), data=DATA[:2])

    with pytest.warns(sl.SparsityWarning, match="not pruned"):
        result = sl.compress(model, DATA, metric="cosine", portable=True, minutes=1e-9)

    assert result.best.name == "dense"
    assert result.best.size == sum(p.numpy().nbytes for p in result.fast.state_dict().values())
