"""How `export` matches specs to arguments, and what it does with files that it cannot finish."""

import os
from contextlib import suppress
from functools import partial
from itertools import product

import onnxruntime
import paddle
import pytest
from helpers import MLP, PADDLE_3, assert_close, batch, mlp_reference, values
from paddle import nn
from paddle.static import InputSpec

import sparse_layers as sl
from sparse_layers.cli import main


class Three(nn.Layer):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def forward(self, x, shift=None, scale=None, *, power=None):
        y = self.fc(x if shift is None else x + shift)
        return (y if scale is None else y * scale) + (0 if power is None else power * power)


class Detector(Three):
    def forward(self, inputs):
        _ = inputs["im_shape"] * 2
        return self.fc(inputs["image"])


def spec(name=None):
    return InputSpec([None, 8], "float32", name)


def inputs_of(prefix):
    suffix = ".json" if PADDLE_3 else ".pdmodel"
    config = paddle.inference.Config(f"{prefix}{suffix}", f"{prefix}.pdiparams")
    return paddle.inference.create_predictor(config).get_input_names()


@pytest.mark.parametrize(
    ("specs", "names"),
    [
        ([spec("x"), spec("scale")], ["x", "scale"]),
        ([spec("scale"), spec("x")], ["scale", "x"]),
        ([spec(), spec("power")], ["x", "power"]),
        ({"scale": spec(), "x": batch()}, ["scale", "x"]),
    ],
)
def test_named_specs_go_to_their_arguments(specs, names, tmp_path):
    model, inputs = sl.sparsify(Three()), [batch(seed=1), batch(seed=2)]

    sl.export(model, tmp_path / "net", specs)

    expected = model(**dict(zip(names, inputs)))
    assert_close(paddle.jit.load(str(tmp_path / "net"))(*inputs), values(expected))
    assert inputs_of(tmp_path / "net") == names
    assert main(["inspect", str(tmp_path / "net"), "--exclude", "fc.weight"]) == 0


def test_a_key_that_is_no_argument_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"names \['scael'\], but forward takes"):
        sl.export(sl.sparsify(Three()), tmp_path / "net", {"x": spec(), "scael": spec()})


@pytest.mark.parametrize("wrap", [lambda specs: specs, lambda specs: [specs]])
def test_an_unused_input_is_dropped(wrap, tmp_path):
    model = sl.sparsify(Detector())

    sl.export(model, tmp_path / "net", wrap({"im_shape": spec("im_shape"), "image": spec("image")}))

    assert inputs_of(tmp_path / "net") == ["image"]
    assert_close(paddle.jit.load(str(tmp_path / "net"))(batch()), values(model.fc(batch())))


@pytest.mark.slow
def test_a_model_that_upsamples_reaches_onnx(tmp_path):
    ups = [nn.Upsample(scale_factor=2), nn.Upsample(scale_factor=[1.5, 2], mode="bilinear")]
    model, x = sl.sparsify(nn.Sequential(nn.Conv2D(8, 8, 1), *ups)), paddle.randn([1, 8, 4, 6])

    sl.export(model, tmp_path / "net.onnx", [InputSpec([1, 8, None, None], name="x")])

    (y,) = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"x": x.numpy()})
    assert_close(y, values(model(x)))


@pytest.mark.parametrize("share", [1 / 3, 0.5, 2 / 3, 0.99])
def test_a_disk_that_fills_anywhere_keeps_the_old_files(share, tmp_path, disk_limit):
    model = sl.sparsify(nn.Sequential(*(nn.Linear(64, 64, bias_attr=False) for _ in range(3))))
    export = partial(sl.export, model, tmp_path / "net", [InputSpec([None, 64])])
    export()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    with (
        disk_limit(round(share * len(before[tmp_path / "net.pdiparams"]))),
        pytest.raises(OSError, match=r"disk full|too large"),
    ):
        export()

    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("net", lambda model, folder: sl.save(model, folder / "net")),
        ("net.pdiparams", lambda model, folder: sl.export(model, folder / "net", [spec()])),
        ("net.png", lambda model, folder: sl.report(model).plot(folder / "net.png")),
    ],
)
def test_a_pipe_is_not_replaced(name, write, tmp_path):
    os.mkfifo(tmp_path / name)

    with pytest.raises(OSError, match="pipe or device"):
        write(sl.sparsify(MLP()), tmp_path)

    assert [path.is_fifo() for path in tmp_path.iterdir()] == [True]


@pytest.mark.parametrize(("saved_counts", "loading_counts"), list(product([False, True], repeat=2)))
def test_the_counters_of_paddle_flops_do_not_stop_a_load(saved_counts, loading_counts, tmp_path):
    saved, model = sl.sparsify(MLP()), MLP()
    for net, counts in ((saved, saved_counts), (model, loading_counts)):
        with suppress(TypeError):  # its last line fails under NumPy 2.4
            counts and paddle.flops(net, [1, 8])
        assert ("body.total_ops" in net.state_dict()) == counts
    sl.save(saved, tmp_path / "net")

    assert_close(sl.load(model, tmp_path / "net")(batch()), mlp_reference(saved, batch()))
