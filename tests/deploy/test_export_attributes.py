"""Attributes that Paddle 3.3 stores in float64 keep their values in Paddle and in ONNX."""

import subprocess
import sys

import numpy as np
import onnxruntime
import paddle
import pytest
from helpers import needs_paddle_3
from paddle import nn
from paddle.static import InputSpec
from program_helpers import assert_same, called, served

import sparse_layers as sl

X = np.random.default_rng(0).normal(size=(1, 4, 10, 10)).astype("float32")
SPECS = [InputSpec([None, 4, None, None], name="x")]


def model_with(*layers):
    model = nn.Sequential(nn.Conv2D(4, 4, 1), *layers)
    model.eval()
    return model


@needs_paddle_3
def test_paddle_reads_every_digit_back(tmp_path):
    # In float32, 0.7 of 10 rows would be 6.
    model = model_with(
        nn.Upsample(scale_factor=0.7),
        nn.Upsample(size=(9, 9), mode="bicubic"),
        nn.Upsample(scale_factor=(2, 3), mode="bilinear"),
        nn.Softplus(2, 3),
    )

    sl.export(model, tmp_path / "net", SPECS)

    assert_same(served(tmp_path, {"x": X}), called(model, [X]))
    assert_same(called(paddle.jit.load(str(tmp_path / "net")), [X]), called(model, [X]))


@needs_paddle_3
@pytest.mark.slow
def test_paddle2onnx_converts_an_exported_program_rightly(tmp_path):
    model = model_with(
        nn.Upsample(scale_factor=2),
        nn.LeakyReLU(0.2),
        nn.Pad2D(1, value=0.5),
        nn.GroupNorm(2, 4, epsilon=0.3),
        nn.Softplus(),
        nn.AvgPool2D(3, 2, 1),
    )
    convert = "import sys, paddle2onnx; paddle2onnx.export(*sys.argv[1:], optimize_tool=None)"

    sl.export(model, tmp_path / "net", SPECS)

    files = ["net.json", "net.pdiparams", "net.onnx"]
    subprocess.run([sys.executable, "-c", convert, *files], cwd=tmp_path, check=True)
    session = onnxruntime.InferenceSession((tmp_path / "net.onnx").read_bytes())
    assert_same(session.run(None, {"x": X}), called(model, [X]))
