"""`inspect --require` passes no weight that it has not read, along the right axis."""

import json
import tracemalloc

import numpy as np
import onnx
import paddle
import pytest
from helpers import MLP, batch
from onnx import TensorProto, helper, numpy_helper
from paddle import nn
from safetensors.numpy import save_file

import sparse_layers as sl

KEPT = np.tile([[1], [1], [0], [0]], (4, 16))  # 2:4 along axis 0
SPARSE, DENSE = KEPT.astype("float32"), np.ones((16, 16), "float32")


def write_safetensors(path, **tensors):
    """Write `(dtype, array)` pairs, of types that NumPy need not have."""
    header, data = {}, b""
    for key, (dtype, array) in tensors.items():
        offsets = [len(data), len(data) + array.nbytes]
        header[key] = {"dtype": dtype, "shape": list(array.shape), "data_offsets": offsets}
        data += array.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_onnx(path, nodes, tensors, sparse=()):
    nodes = [helper.make_node("MatMul", ["x", "first"], ["a"]), *nodes]
    stored = [
        numpy_helper.from_array(array, key) for key, array in {"first": SPARSE, **tensors}.items()
    ]
    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 16])] for name in "xy")
    graph = helper.make_graph(nodes, "g", *ends, stored, sparse_initializer=sparse)
    onnx.save(helper.make_model(graph), path)


@pytest.mark.parametrize(
    ("dtype", "array", "passes"),
    [
        ("U8", KEPT.astype("u1"), True),
        ("U8", DENSE.astype("u1") * 128, False),
        ("F8_E4M3", np.where(KEPT, 57, 128).astype("u1"), True),  # 128 is -0.0
        ("F8_E5M2", DENSE.astype("u1"), False),
        ("I32", KEPT.astype("i4"), False),
    ],
)
def test_a_state_dicts_weights_of_every_type_are_checked(dtype, array, passes, inspect, tmp_path):
    ids = ("I64", np.arange(16).reshape(1, 16))
    write_safetensors(
        tmp_path / "m", first=("F32", SPARSE), weight=(dtype, array), position_ids=ids
    )

    status, found = inspect(tmp_path / "m", "--require", "2:4")

    assert (status, found["checked"]) == (0 if passes else 1, 2)
    assert inspect(tmp_path / "m", "--require", "2:4", "--exclude", "weight")[0] == 0


@pytest.mark.parametrize("kept", [KEPT, DENSE], ids=["sparse", "dense"])
@pytest.mark.parametrize("zero", [np.uint8(128), np.int8(-3), np.arange(16, dtype="u1")], ids=str)
@pytest.mark.parametrize("operator", ["DequantizeLinear", "MatMulInteger"])
def test_a_quantised_onnx_weight_is_read_from_its_zero_point(
    operator, zero, kept, inspect, tmp_path
):
    nodes = [helper.make_node("MatMulInteger", ["a", "q", "", "z"], ["y"])]
    if operator == "DequantizeLinear":
        nodes = [
            helper.make_node(operator, ["q", "s", "z"], ["w"]),
            helper.make_node("MatMul", ["a", "w"], ["y"]),
        ]
    # In the dense case the stored numbers are 2:4, and the weight is not.
    stored = zero + 5 * KEPT if kept is KEPT else KEPT * (zero + 5)
    tensors = {"q": stored.astype(zero.dtype), "z": np.array(zero), "s": np.ones(zero.shape, "f")}
    write_onnx(tmp_path / "m.onnx", nodes, tensors)

    status, found = inspect(tmp_path / "m.onnx", "--require", "2:4")

    assert (status, found["checked"]) == (0 if kept is KEPT else 1, 2)


@pytest.mark.parametrize("array", [SPARSE, DENSE], ids=["sparse", "dense"])
@pytest.mark.parametrize("indices_of", [np.flatnonzero, np.argwhere])
def test_a_sparse_initializer_is_checked(array, indices_of, inspect, tmp_path):
    parts = (
        numpy_helper.from_array(array[array != 0], "w"),
        numpy_helper.from_array(indices_of(array)),
    )
    nodes = [helper.make_node("MatMul", ["a", "w"], ["y"])]
    write_onnx(tmp_path / "m.onnx", nodes, {}, [helper.make_sparse_tensor(*parts, [16, 16])])

    status, found = inspect(tmp_path / "m.onnx", "--require", "2:4")

    assert (status, found["checked"]) == (0 if array is SPARSE else 1, 2)


def test_a_weight_quantised_for_an_unknown_operator_fails(inspect, tmp_path):
    nodes = [helper.make_node("MatMulNBits", ["a", "q"], ["y"], domain="com.microsoft")]
    write_onnx(tmp_path / "m.onnx", nodes, {"q": np.zeros((16, 1, 8), "u1")})

    status, found = inspect(tmp_path / "m.onnx", "--require", "2:4")

    assert status == 1
    assert "does not know" in found["weights"][1]["note"]


@pytest.mark.parametrize(
    ("metadata", "option", "outputs_first"),
    [
        (None, [], False),
        ({"format": "pt"}, [], True),
        ({"format": "np"}, ["--linear-layout", "out-in"], True),
        ({"format": "pt"}, ["--linear-layout", "in-out"], False),
    ],
)
def test_the_linear_layout_comes_from_the_option_or_the_metadata(
    metadata, option, outputs_first, inspect, tmp_path
):
    for transposed in (False, True):
        save_file(
            {"q.weight": (SPARSE.T if transposed else SPARSE).copy()}, tmp_path / "m", metadata
        )

        assert inspect(tmp_path / "m", "--require", "2:4", *option)[0] == int(
            transposed != outputs_first
        )


@pytest.mark.parametrize("suffix", ["safetensors", "pdparams"])
def test_a_folder_or_an_index_stands_for_all_its_shards(suffix, inspect, tmp_path):
    write = save_file if suffix == "safetensors" else paddle.save
    shards = {"a.weight": f"model-1.{suffix}", "b.weight": f"model-2.{suffix}"}
    for (key, name), array in zip(shards.items(), (SPARSE, DENSE)):
        write({key: array}, str(tmp_path / name))
    index = tmp_path / f"model.{suffix}.index.json"
    for path in (index, tmp_path / "optimizer.safetensors.index.json"):
        path.write_text(json.dumps({"weight_map": shards}))

    for path in (tmp_path, index):
        status, found = inspect(path, "--require", "2:4")
        assert (status, found["checked"], found["violations"]) == (1, 2, 1)
    write({"w": DENSE}, str(other := tmp_path / f"other.{suffix}"))
    assert "several models" in inspect(tmp_path)[1]
    other.unlink()
    (tmp_path / shards["b.weight"]).unlink()
    assert f'the shard "model-2.{suffix}", which does not exist' in inspect(tmp_path)[1]
    index.write_text(json.dumps({"weight_map": {"a.weight": "../other"}}))
    assert "outside its folder" in inspect(tmp_path)[1]


@pytest.mark.parametrize("key", ["q.qweight", "q.weight_packed", "linear_0.w_0"])
def test_integers_that_may_pack_weights_fail_a_requirement(key, inspect, tmp_path):
    save_file({"a.weight": SPARSE, key: np.ones((8, 8), "int32")}, tmp_path / "m")

    assert inspect(tmp_path / "m", "--require", "2:4")[0] == 1


def test_a_folder_must_hold_one_model(inspect, tmp_path):
    assert "with no model" in inspect(tmp_path)[1]
    (tmp_path / "config.json").write_text("{}")
    sl.export(sl.sparsify(MLP()), tmp_path / "inference", [batch()])
    assert inspect(tmp_path, "--require", "2:4")[0] == 0
    save_file({"w": DENSE}, tmp_path / "other.safetensors")
    assert "several models (inference.pdiparams, other.safetensors)" in inspect(tmp_path)[1]


@pytest.mark.parametrize("name", ["m.safetensors", "m.pdparams"])
def test_a_file_is_not_held_twice(name, inspect, tmp_path):
    state = {f"{index}.weight": np.ones((256, 256), "float32") for index in range(64)}
    (paddle.save if name.endswith("params") else save_file)(state, str(tmp_path / name))
    tracemalloc.start()
    try:
        assert inspect(tmp_path / name)[0] == 0
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert peak < (1.3 if name.endswith("params") else 0.3) * (tmp_path / name).stat().st_size


def test_running_out_of_memory_does_not_blame_the_file(inspect, tmp_path, monkeypatch):
    def exhausted(*arguments):
        raise MemoryError

    save_file({"w": DENSE}, tmp_path / "m")
    monkeypatch.setattr(np, "frombuffer", exhausted)

    assert inspect(tmp_path / "m") == (
        2,
        "sparse-layers: out of memory; that says nothing about the file\n",
    )


def test_a_transposed_convolution_does_not_fit_the_tensor_cores():
    model = nn.Sequential(nn.Conv2D(32, 32, 1), nn.Conv2DTranspose(32, 32, 1))
    model.to(dtype="float16")

    plain, transposed = sl.report(sl.sparsify(model)).layers

    assert (plain.fits_tensor_cores, transposed.fits_tensor_cores) == (True, False)
    assert (transposed.tensor_core_obstacle, transposed.tensor_core_dtypes) == (
        "transposed convolution",
        (),
    )
