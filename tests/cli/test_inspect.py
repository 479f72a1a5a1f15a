import os
import pickle
import shutil

import numpy as np
import onnx
import paddle
import pytest
from helpers import MLP, PADDLE_3, ROOT, run_python, small_cnn, values, write_behind_masks
from onnx import helper, numpy_helper
from paddle import nn
from paddle.quantization import quanters
from paddle.static import InputSpec
from safetensors.numpy import save_file

import sparse_layers as sl

SUFFIX = ".json" if PADDLE_3 else ".pdmodel"


class Assorted(nn.Layer):
    """Each weight has a size of its own."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 6)
        self.stem, self.depthwise = nn.Conv2D(3, 8, 1), nn.Conv2D(8, 8, 3, groups=8)
        self.conv, self.up = nn.Conv2D(8, 12, 1), nn.Conv2DTranspose(12, 8, 2)
        self.line, self.head = nn.Conv1D(8, 16, 1), nn.Linear(16, 7)

    def forward(self, x):
        y = self.line(self.up(self.conv(self.depthwise(self.stem(x)))).flatten(2))
        return self.head(y.mean(2)) + self.table(x.flatten().argmax().reshape([1]) * 0).sum()


X = [InputSpec([1, 3, 4, 4], "float32", "x")]
WRITERS = {
    "net.safetensors": sl.save,
    "net.pdparams": lambda model, path: paddle.save(model.state_dict(), str(path)),
    "nested.pdparams": lambda model, path: paddle.save(
        {"a": model.state_dict(), "b": 1}, str(path)
    ),
    "masked": lambda model, path: paddle.jit.save(model, str(path), input_spec=X),
    "exported": lambda model, path: sl.export(model, path, X),
    "net.onnx": lambda model, path: sl.export(model, path, X),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:no weight of this model is sparse")
@pytest.mark.parametrize("name", WRITERS)
def test_every_kind_of_file_shows_the_same_weights(name, inspect, tmp_path):
    model = Assorted()
    WRITERS[name](model, tmp_path / "dense 文件" / name)
    WRITERS[name](sl.sparsify(model), tmp_path / name)

    status, found = inspect(tmp_path / name, "--require", "2:4")

    assert (status, found["ok"], found["checked"]) == (0, True, 4)
    rows = [
        (np.prod(w["shape"]), w["sparsity"], w["pattern"], w["passes"]) for w in found["weights"]
    ]
    dense = [(size, 0, None, None) for size in (24, 30, 72)]
    assert sorted(rows) == dense + [(size, 0.5, "2:4", True) for size in (96, 112, 128, 384)]
    status, found = inspect(tmp_path / "dense 文件" / name, "--require", "2:4")
    assert (status, found["violations"]) == (1, 4)


def test_a_program_opens_by_its_prefix_or_either_file_and_its_masks_count(inspect, tmp_path):
    model = sl.sparsify(MLP())
    write_behind_masks(model)
    paddle.jit.save(model, str(tmp_path / "net.v2"), input_spec=[InputSpec([1, 8])])

    for ending in ("", SUFFIX, ".pdiparams"):
        _, found = inspect(tmp_path / f"net.v2{ending}")
        assert [(w["pattern"], w["bytes"]) for w in found["weights"]] == [
            ("2:4", 640),
            ("2:4", 320),
        ]


@pytest.mark.parametrize("name", ["paddle2", "paddle3"])
def test_programs_of_both_paddles_open_without_their_kernels(name, inspect):
    _, found = inspect(ROOT / "tests" / "stored" / "kernels-v1" / name)

    assert found["weights"]
    assert all(w["sparsity"] >= 0.5 and "kernels" in w["note"] for w in found["weights"])


@pytest.mark.usefixtures("kernels_win")
@pytest.mark.parametrize("pattern", ["2:4", "1:8", 0.75, sl.Block(0.5, (4, 2))], ids=str)
def test_patterns_are_recognised_in_dense_and_in_kernel_weights(pattern, inspect, tmp_path):
    model = sl.sparsify(nn.Sequential(nn.Conv2D(64, 600, 2, groups=2)), pattern)
    x = paddle.ones([1, 64, 2, 2])
    sl.export(model, tmp_path / "plain", [x])
    paddle.jit.save(sl.accelerate(model, x), str(tmp_path / "fast"), input_spec=[x])

    for name in ("plain", "fast"):
        (weight,) = inspect(tmp_path / name)[1]["weights"]
        assert weight["pattern"] == sl.report(model).layers[0].pattern
        assert weight["sparsity"] == pytest.approx((values(model[0].weight) == 0).mean())


def test_require_with_exclude_and_with_nothing_to_check(inspect, tmp_path):
    file = tmp_path / "net"
    sl.save(sl.sparsify(MLP(), 0.75, exclude="head"), file)

    status, table = inspect(file, "--require", "75%", as_json=False)
    assert status == 1
    assert table.splitlines() == [
        "weight       shape  dtype     size  sparsity  pattern           status",
        "body.weight  8x16   float32  144 B     75.0%  75% unstructured  ok",
        "head.weight  16x4   float32  256 B      0.0%  dense             VIOLATION",
        "packed checkpoint: 2 weights in 400 B, 50.0% zeros",
        "FAILED: 1 of 2 checked weights are not 75% unstructured",
    ]
    assert inspect(file, "--require", "0.75", "--exclude", "head")[0] == 0
    assert inspect(file, "--require", "0.8", "--exclude", "h*.weight")[0] == 1
    status, found = inspect(file, "--require", "2:4", "--exclude", "head", "--exclude", "b*")
    assert (status, found["checked"], found["ok"]) == (1, 0, False)
    status, said = inspect(file, "--require", "2:4", "--exclude", "haed.weight")
    assert (status, 'did you mean "head.weight"' in said) == (2, True)


def test_zeros_along_the_wrong_axis_are_a_violation(inspect, tmp_path):
    weight = np.tile(np.float32([1, 1, -0.0, 0]), (8, 2))
    save_file({"fc.weight": weight, "turned.weight": weight.T.copy()}, tmp_path / "net")

    status, found = inspect(tmp_path / "net", "--require", "2:4")

    assert (status, [w["passes"] for w in found["weights"]]) == (1, [False, True])
    assert "along its outputs" in found["weights"][0]["note"]


@pytest.mark.parametrize("protocol", [2, 3, 4])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_a_state_dict_of_any_dtype_and_protocol(dtype, protocol, inspect, tmp_path):
    layer = sl.sparsify(nn.Linear(8, 8))
    layer.weight.set_value(-values(layer.weight))
    layer.to(dtype=dtype)
    paddle.save(layer.state_dict(), str(tmp_path / "net"), protocol=protocol)

    (weight,) = inspect(tmp_path / "net")[1]["weights"]

    assert (weight["dtype"], weight["pattern"], weight["sparsity"]) == (dtype, "2:4", 0.5)


def test_an_onnx_model_from_another_tool(inspect, tmp_path):
    weight = np.tile(np.int8([1, 1, 0, 0]), (8, 2))
    nodes = [
        helper.make_node("Constant", [], ["a"], value=numpy_helper.from_array(weight.astype("f"))),
        helper.make_node("Gemm", ["x", "a"], ["h"], transB=1),
        helper.make_node("DequantizeLinear", ["b", "scale"], ["wide"]),
        helper.make_node("Transpose", ["wide"], ["turned"], perm=[1, 0]),
        helper.make_node("MatMul", ["h", "turned"], ["i"]),
        helper.make_node("MatMul", ["i", "c"], ["y"]),
    ]
    stored = {"b": weight, "scale": np.float32(1), "c": weight.astype("f")}
    tensors = [numpy_helper.from_array(np.asarray(a), name) for name, a in stored.items()]
    x, y = (helper.make_tensor_value_info(name, 1, [1, 8]) for name in "xy")
    model = helper.make_model(helper.make_graph(nodes, "net", [x], [y], tensors))
    onnx.save(model, str(tmp_path / "net.onnx"), save_as_external_data=True, size_threshold=0)

    _, found = inspect(tmp_path / "net.onnx", "--require", "2:4")

    assert {w["name"]: w["passes"] for w in found["weights"]} == {"a": True, "b": True, "c": False}


class Runs:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def test_code_in_a_file_is_not_run(inspect, tmp_path):
    mark = str(tmp_path / "ran")
    for name in ("paddle2.pdmodel", "paddle2.pdiparams"):
        shutil.copy(ROOT / "tests" / "stored" / "kernels-v1" / name, tmp_path)
    for payload in (Runs(os.mkdir, (mark,)), Runs(eval, (f"open({mark!r}, 'w')", {}))):
        for name in ("net.pdparams", "paddle2.pdiparams.info"):
            (tmp_path / name).write_bytes(pickle.dumps({"w": payload}))
            status, said = inspect(tmp_path / name)
            assert (status, "was not run" in said) == (2, True)
    assert not os.path.exists(mark)


def test_bad_files_get_an_error_that_names_them(inspect, tmp_path):
    model, x = small_cnn()
    sl.sparsify(model)
    sl.save(model, tmp_path / "net.safetensors")
    paddle.save(model.state_dict(), str(tmp_path / "net.pdparams"))
    for name in ("net", "net.onnx"):
        sl.export(model, tmp_path / name, [x])
    rng = np.random.default_rng(0)

    for file in sorted(path for path in tmp_path.iterdir() if path.suffix != ".info"):
        data = file.read_bytes()
        file.write_bytes(data[: len(data) // 2 + 1])
        status, said = inspect(file)
        assert (status, "truncated" in said, file.name in said) == (2, True, True)
        for _ in range(40):
            damaged = np.frombuffer(data, "u1").copy()
            damaged[rng.integers(min(len(data), rng.choice([200, 10**9])), size=2)] = 255
            file.write_bytes(damaged.tobytes())
            status, said = inspect(file)
            assert status == 0 or str(tmp_path) in said
        file.write_bytes(data)

    (tmp_path / "notes.txt").write_text("no weights here")
    (tmp_path / "huge").write_bytes(b"\x80\x04\x8e" + (2**50).to_bytes(8, "little"))
    (tmp_path / "net.pdiparams").unlink()
    causes = {"notes.txt": "no kind", "absent": "does not exist", "": "folder", "huge": "truncated"}
    for name, cause in {**causes, "net": "net.pdiparams"}.items():
        status, said = inspect(tmp_path / name)
        assert (status, cause in said) == (2, True)


@pytest.mark.slow
def test_the_module_runs_as_a_command_and_plots(tmp_path):
    sl.save(sl.sparsify(MLP()), tmp_path / "net")

    arguments = ["inspect", "net", "--require", "2:4", "--plot", "new/net.png"]
    printed = run_python("-m", "sparse_layers", *arguments, cwd=tmp_path)

    assert "PASSED: all 2 checked weights are 2:4" in printed
    assert (tmp_path / "new" / "net.png").read_bytes().startswith(b"\x89PNG")


def with_zeros(shape, *places):
    weight = np.random.default_rng(0).normal(size=shape).astype("float32")
    for place in places:
        weight[place] = 0
    return weight


@pytest.mark.parametrize(
    ("weight", "pattern"),
    [
        (with_zeros((240, 120), np.s_[:, 7]), None),  # a dead output
        (with_zeros((32, 64), np.s_[5]), None),  # a dead input
        (with_zeros((64, 64), np.s_[:2, 0], np.s_[9, 9]), None),
        (with_zeros((4, 4), np.s_[0, :2]), "12.5% unstructured"),
        (with_zeros((128, 120), np.s_[:, :40]), "33.3% blocks of 8x128"),
        (
            with_zeros((60, 60), np.random.default_rng(1).permutation(3600).reshape(60, 60) < 2400),
            "66.6% unstructured",
        ),
    ],
)
def test_chance_zeros_are_no_pattern_and_a_shown_one_holds(inspect, tmp_path, weight, pattern):
    file = tmp_path / "net.safetensors"
    save_file({"linear.weight": weight}, file)

    assert inspect(file)[1]["weights"][0]["pattern"] == pattern
    assert not pattern or inspect(file, "--require", pattern)[0] == 0


def test_a_dense_weight_behind_fake_quantisation_is_a_violation(inspect, tmp_path):
    quanter = quanters.FakeQuanterWithAbsMaxObserver()
    config = paddle.quantization.QuantConfig(activation=None, weight=quanter)
    model = paddle.quantization.QAT(config).quantize(
        sl.finalize(sl.sparsify(MLP(), include="head"))
    )
    paddle.jit.save(model, str(tmp_path / "net"), input_spec=[InputSpec([1, 8])])

    status, found = inspect(tmp_path / "net", "--require", "2:4")

    assert (status, found["checked"], found["violations"]) == (1, 2, 1)


def test_only_a_table_is_guessed_to_be_an_embedding_and_moments_are_no_weights(inspect, tmp_path):
    keys = ["word_embeddings.weight", "patch_embed.proj.weight", "linear_0.w_0_moment1_0"]
    save_file(dict.fromkeys(keys, np.ones((8, 8), "float32")), tmp_path / "net")

    _, found = inspect(tmp_path / "net", "--require", "2:4")

    assert {w["name"]: w["passes"] for w in found["weights"]} == {keys[0]: None, keys[1]: False}
