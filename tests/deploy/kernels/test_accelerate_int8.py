"""`accelerate` in int8: which layers it quantises, and what it says about their error."""

import copy
import json

import numpy as np
import paddle
import pytest
from helpers import MLP, assert_matches, batch, snapshot, values
from kernel_helpers import int8_linear_reference, normal
from paddle import nn

import sparse_layers as sl

pytestmark = [
    pytest.mark.usefixtures("kernels_win"),
    pytest.mark.filterwarnings("error::sparse_layers.SparsityWarning"),
]


def in_int8(model, example, **options):
    return sl.accelerate(model, example, precision="int8", **options)


def precisions(fast):
    return [layer.precision for layer in sl.report(fast).layers]


def relative(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("pattern", [None, sl.Block(0.5, (1, 4))])
def test_every_layer_is_quantised_and_the_report_gives_its_error(pattern):
    model, x = nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 16)), normal((9, 64))
    model[0].bias.set_value(np.full(32, 0.1, "float32"))
    before = snapshot(sl.sparsify(model, pattern) if pattern else model)

    fast = in_int8(model, x)

    assert snapshot(model) == before
    assert precisions(fast) == ["int8", "int8"]
    report, (first, second) = sl.report(fast), (values(layer.weight) for layer in model)
    hidden = x @ first + np.float32(0.1)
    errors = [
        relative(int8_linear_reference(a, w.T), a @ w) for a, w in [(x, first), (hidden, second)]
    ]
    assert [layer.int8_error for layer in report.layers] == pytest.approx(errors, rel=0.02)
    y = int8_linear_reference(int8_linear_reference(x, first.T) + np.float32(0.1), second.T)
    assert_matches(fast(paddle.to_tensor(x)), y)
    assert report.output_error == pytest.approx(relative(y, hidden @ second), rel=0.02)
    assert report.ok
    assert "int8 error" in str(report).splitlines()[0]
    assert json.loads(json.dumps(report.to_dict()))["layers"][0]["precision"] == "int8"
    assert_matches(copy.deepcopy(fast)(paddle.to_tensor(x)), y)


def with_an_outlier(pattern):
    """One huge input, which the first layer ignores, leaves int8 no steps for the others."""
    model, x = nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 16)), normal((9, 64))
    model[0].weight.set_value(values(model[0].weight) * (np.arange(64) > 0)[:, None])
    model[0].bias.set_value(np.full(32, 1e-3, "float32"))
    x[:, 0] = 1000
    return sl.sparsify(model, pattern) if pattern else model, x


@pytest.mark.parametrize(("pattern", "kept"), [(None, None), (sl.Block(0.5, (1, 4)), "float32")])
def test_a_layer_with_a_large_error_stays_float32(pattern, kept):
    fast = in_int8(*with_an_outlier(pattern))

    report = sl.report(fast)
    assert precisions(fast) == [kept, "int8"]
    assert report.layers[0].int8_error > 0.5
    assert "its int8 error is over max_error" in str(report).splitlines()[1]
    assert report.output_error < 0.02


def test_more_layers_stay_float32_while_the_outputs_change_much():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), normal((9, 64))
    offset = 0.99 * model(paddle.to_tensor(x)).detach()
    model = Then(model, lambda y: y - offset)  # which makes 1% of error into 100%

    with pytest.warns(sl.SparsityWarning, match="or accurate enough"):
        fast = in_int8(model, x)

    assert precisions(in_int8(model, x, max_error=float("inf"))) == ["int8", "int8"]
    assert relative(values(fast(paddle.to_tensor(x))), values(model(paddle.to_tensor(x)))) < 0.15


class Then(nn.Layer):
    def __init__(self, model, step):
        super().__init__()
        self.model, self.step = model, step

    def forward(self, x):
        return self.step(self.model(x))


@pytest.mark.parametrize(
    "step",
    [lambda y: paddle.concat([y, y - 1e4]), lambda y: y.argsort()],
    ids=["masked logits", "labels"],
)
def test_the_form_of_the_outputs_does_not_hide_their_error(step):
    model, x = with_an_outlier(None)

    fast = in_int8(Then(model, step), x, max_error=float("inf"))

    assert sl.report(fast).output_error > 0.15


def test_an_error_that_cannot_be_measured_warns():
    model, x = with_an_outlier(None)

    with pytest.warns(sl.SparsityWarning, match="changed its shape"):
        in_int8(Then(model, lambda y: y[y > 0]), x, max_error=float("inf"))


def test_an_example_with_nan_says_so():
    x = normal((4, 8))
    x[0, 0] = np.nan

    with pytest.warns(sl.SparsityWarning, match="holds NaN|the copy is dense") as caught:
        fast = in_int8(nn.Linear(8, 8), x)

    assert "holds NaN" in str(caught[0].message)
    assert sl.report(fast).layers[0].reason == "its outputs on the example are not finite"


def test_the_report_gives_the_size_of_the_packed_weight():
    fast = in_int8(nn.Linear(256, 256), normal((4, 256)))

    assert sl.report(fast).packed_bytes == fast.weight_packed.numpy().nbytes < 1.1 * 256 * 256


def test_a_large_bias_does_not_hide_the_error():
    model, x = with_an_outlier(None)
    model[0].bias.set_value(np.full(32, 1e3, "float32"))

    assert sl.report(in_int8(model, x)).layers[0].int8_error > 0.5


def test_a_weight_that_is_not_finite_stays_float32():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight.set_value(np.full((8, 8), np.inf, "float32"))

    assert sl.report(in_int8(model, batch())).layers[1].reason == "it holds NaN or infinity"


@pytest.mark.parametrize("pattern", ["2:4", 0.6])
def test_zeros_that_cannot_be_skipped_get_advice(pattern):
    with pytest.warns(sl.SparsityWarning, match=r"Block\(sparsity, \(1, 4\)\)"):
        fast = in_int8(sl.sparsify(nn.Linear(64, 64), pattern), normal((4, 64)))

    assert "prune with Block(s, (1, 4))" in sl.report(fast).layers[0].kernel_note


def test_blocks_of_a_convolution_are_the_zeros_that_the_kernel_skips():
    x, sizes = normal((1, 64, 6, 6)), []
    for sparsity in (0.5, 0.9):
        fast = in_int8(sl.sparsify(nn.Conv2D(64, 64, 3), sl.Block(sparsity, (1, 4))), x)
        sizes.append(fast.weight_packed.shape[0] / (64 * 64 * 9))
        assert sl.report(fast).layers[0].kernel_note is None

    assert sizes[0] < 0.8
    assert sizes[1] < 0.25


@pytest.mark.parametrize("fill", [0, 1])
def test_a_blank_example_warns(fill):
    with pytest.warns(sl.SparsityWarning, match="give a real input"):
        in_int8(nn.Linear(8, 8), np.full((2, 8), fill, "float32"))


def test_a_depthwise_layer_keeps_float32():
    model = nn.Sequential(nn.Conv2D(3, 8, 3), nn.Conv2D(8, 8, 3, groups=8), nn.Conv2D(8, 4, 1))

    assert precisions(in_int8(model, normal((1, 3, 9, 9)))) == ["int8", "float32", "int8"]


def test_the_precision_may_be_typed_loosely():
    assert precisions(sl.accelerate(MLP(), batch(), precision=" INT8 ")) == ["int8"] * 2


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"precision": "float16"}, ValueError),
        ({"precision": None}, ValueError),
        ({"max_error": -0.1}, ValueError),
        ({"max_error": 5}, ValueError),
        ({"max_error": float("nan")}, ValueError),
        ({"max_error": None}, TypeError),
        ({"tune": "maybe"}, TypeError),
    ],
)
def test_a_wrong_option_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        sl.accelerate(MLP(), batch(), **options)


def test_layers_can_be_kept_in_float32_by_name():
    fast = in_int8(MLP(), batch(), keep_float32="head")

    assert precisions(fast) == ["int8", None]
    assert sl.report(fast).layers[1].reason == "in keep_float32"
