import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import paddle
import pytest
from helpers import (
    MLP,
    PADDLE_3,
    assert_matches,
    batch,
    mlp_reference,
    run_python,
    small_cnn,
    small_transformer,
    snapshot,
    values,
    write_behind_masks,
)
from paddle import nn
from paddle.static import InputSpec

import sparse_layers as sl
from sparse_layers.cli import main

SPEC = [InputSpec([None, 8], "float32", "x")]
SUFFIX = ".json" if PADDLE_3 else ".pdmodel"
WITH_PADDLE_ALONE = """
import sys, json
sys.modules["sparse_layers"] = None
import paddle
config = paddle.inference.Config(sys.argv[1], sys.argv[2])
x = paddle.to_tensor(json.loads(sys.argv[3]))
print(paddle.inference.create_predictor(config).run([x])[0].tolist())
"""


@pytest.mark.slow
def test_an_export_runs_with_paddle_alone_and_leaves_the_model_as_it_was(tmp_path):
    model, prefix = sl.sparsify(MLP()), tmp_path / "new folder" / "模型.v2"
    write_behind_masks(model)
    before = snapshot(model)

    sl.export(model, prefix, SPEC)

    assert snapshot(model) == before
    assert model.training
    files = f"{prefix}{SUFFIX}", f"{prefix}.pdiparams"
    printed = run_python("-c", WITH_PADDLE_ALONE, *files, batch().tolist())
    assert_matches(np.array(json.loads(printed.splitlines()[-1])), mlp_reference(model, batch()))
    assert not list(prefix.parent.glob(".*"))


def test_an_export_has_no_masking_and_is_no_larger_than_the_dense_program(tmp_path):
    model, x = small_cnn()
    model.eval()
    paddle.jit.save(model, str(tmp_path / "dense" / "net"), input_spec=[InputSpec(x.shape)])

    sl.export(sl.sparsify(model), tmp_path / "sparse" / "net", [InputSpec(x.shape)])

    dense, sparse = (
        {file.name: file.stat().st_size for file in (tmp_path / side).iterdir()}
        for side in ("dense", "sparse")
    )
    assert sparse.keys() == dense.keys()
    assert all(sparse[name] <= dense[name] for name in dense)
    program = (tmp_path / "sparse" / f"net{SUFFIX}").read_bytes()
    assert not re.search(rb"_mask|multiply|\.py", program)
    # The old IR names this in a table of versions.
    assert program.count(b"elementwise_mul") == (0 if PADDLE_3 else 1)


def test_a_programs_own_file_name_is_taken_for_its_prefix(tmp_path):
    sl.export(sl.sparsify(MLP()), tmp_path / f"net{SUFFIX}", SPEC[0])

    assert (tmp_path / "net.pdiparams").exists()


def polygraphy(path):
    """The number of tensors that it checked, and of those that are not 2:4."""
    script = "import sys; from polygraphy.tools import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "inspect", "sparsity", path]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    checked = int(re.search(r"Finished checking (\d+) tensors", said)[1])
    return checked, len(re.findall("Found non-sparse tensor", said))


# The CNN's first convolution has three input channels, which no group of four fits.
@pytest.mark.slow
@pytest.mark.parametrize(("build", "weights"), [(small_cnn, 3), (small_transformer, 12)])
def test_nvidias_checker_passes_an_onnx_export_and_fails_its_dense_twin(build, weights, tmp_path):
    model, x = build()
    spec = [InputSpec([None, *x.shape[1:]], "float32", "x")]
    sl.export(model, tmp_path / "dense.onnx", spec)
    sl.export(sl.sparsify(model), tmp_path / "稀疏 net.onnx", spec)

    assert polygraphy(tmp_path / "稀疏 net.onnx") == (weights, 0)
    assert polygraphy(tmp_path / "dense.onnx") == (weights, weights)
    model.eval()
    session = onnxruntime.InferenceSession((tmp_path / "稀疏 net.onnx").read_bytes())
    assert_matches(session.run(None, {"x": x.numpy()})[0], model(x))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dense.onnx", "稀疏 net.onnx"]


@pytest.mark.slow
def test_a_conv1d_reads_its_initializer_directly(tmp_path):
    model, x = sl.sparsify(nn.Sequential(nn.Conv1D(8, 4, 3))), paddle.randn([2, 8, 5])

    sl.export(model, tmp_path / "net.onnx", [InputSpec(x.shape, name="x")])

    graph = onnx.load(tmp_path / "net.onnx").graph
    (conv,) = (node for node in graph.node if node.op_type == "Conv")
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    assert conv.input[1] == "0.weight"
    np.testing.assert_array_equal(stored["0.weight"].squeeze(), values(model[0].weight))
    session = onnxruntime.InferenceSession(str(tmp_path / "net.onnx"))
    assert_matches(session.run(None, {"x": x.numpy()})[0], model(x))


class Unconvertible(MLP):
    def forward(self, x):
        return paddle.digamma(self.body(x))


@pytest.mark.slow
def test_a_failed_conversion_names_the_operator_and_keeps_the_old_file(tmp_path):
    (tmp_path / "net.onnx").write_text("old")

    with pytest.raises(RuntimeError, match=r"(?s)could not convert.*digamma"):
        sl.export(sl.sparsify(Unconvertible()), tmp_path / "net.onnx", SPEC)

    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_full_disk_keeps_the_old_program(tmp_path, disk_limit):
    model = sl.sparsify(nn.Sequential(nn.Linear(8, 20000)))
    sl.export(model, tmp_path / "net", SPEC)
    old = {path: path.read_bytes() for path in tmp_path.iterdir()}

    with disk_limit(300_000), pytest.raises(OSError, match="disk"):
        sl.export(sl.sparsify(model, 0.9), tmp_path / "net", SPEC)

    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == old


@pytest.mark.usefixtures("kernels_win")
def test_bad_arguments_are_named(tmp_path):
    model = sl.sparsify(MLP())

    with pytest.raises(TypeError, match="input_spec must be a list"):
        sl.export(model, tmp_path / "net", None)
    with pytest.raises(ValueError, match="could not trace"):
        sl.export(model, tmp_path / "net", [InputSpec([None, 8])] * 2)
    with pytest.raises(ValueError, match="do not match forward's arguments"):
        sl.export(model, tmp_path / "net", SPEC * 2)
    with pytest.raises(IsADirectoryError, match="add a name"):
        sl.export(model, f"{tmp_path}/folder/", SPEC)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("package", "extra", "action"),
    [
        ("paddle2onnx", "onnx", lambda model: sl.export(model, Path("net.onnx"), SPEC)),
        ("safetensors", "safetensors", lambda model: sl.save(model, "net")),
        ("matplotlib", "plot", lambda model: sl.report(model).plot("net.png")),
    ],
)
def test_a_missing_extra_is_named(package, extra, action, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, package, None)

    with pytest.raises(ModuleNotFoundError, match=f'extra "{extra}"'):
        action(sl.sparsify(MLP()))


class Recurrent(nn.Layer):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 8), nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


def test_a_recurrent_model_exports_from_an_array(tmp_path):
    model, x = sl.sparsify(Recurrent()), np.random.rand(2, 3, 8).astype("float32")

    sl.export(model, tmp_path / "net", [x])
    paddle.save({"model": model.state_dict()}, str(tmp_path / "net.pdparams"))

    x = paddle.to_tensor(x)
    assert_matches(paddle.jit.load(str(tmp_path / "net"))(x), model(x))
    for name in ("net", "net.pdparams"):
        assert main(["inspect", str(tmp_path / name), "--require", "2:4"]) == 0
    assert main(["inspect", str(tmp_path / "net"), "--require", "2:4", "--exclude", "head"]) == 1


@pytest.mark.slow
def test_a_norm_that_onnx_would_get_wrong_is_refused(tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1D(8, data_format="NLC"))

    with pytest.raises(ValueError, match="channels-last BatchNorm"):
        sl.export(model, tmp_path / "net.onnx", [InputSpec([1, 8, 8])])


def test_a_failed_export_leaves_no_parameters_for_a_later_trace_to_inherit(tmp_path):
    flat_image = nn.Sequential(nn.Linear(8, 4), nn.Conv2D(4, 4, 1))

    with pytest.raises(ValueError, match="could not trace"):
        sl.export(flat_image, tmp_path / "net", SPEC)

    translator = paddle.jit.dy2static.program_translator.ProgramTranslator.get_instance()
    assert translator._params_recorder.params_dict == {}
