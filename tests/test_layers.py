"""`SparseLinear` and `SparseConv2D`."""

import inspect

import numpy as np
import paddle
import pytest
from helpers import (
    assert_close,
    assert_stored_zeros,
    batch,
    mask_of,
    nm_reference,
    snapshot,
    values,
    write_behind_masks,
)
from numpy.lib.stride_tricks import sliding_window_view
from paddle import nn

import sparse_layers as sl

CASES = {
    "linear": (sl.SparseLinear, nn.Linear, (8, 6), [3, 8]),
    "conv": (sl.SparseConv2D, nn.Conv2D, (8, 6, 3), [2, 8, 7, 7]),
}
both_classes = pytest.mark.parametrize(
    ("cls", "parent", "args", "shape"), CASES.values(), ids=CASES
)


def attribute(value):
    return paddle.ParamAttr(initializer=nn.initializer.Uniform(value, 2 * value), learning_rate=0.5)


SHARED_OPTIONS = [{"weight_attr": attribute(1)}, {"bias_attr": False}, {"bias_attr": attribute(3)}]
OPTIONS = {
    "linear": [*SHARED_OPTIONS, {"name": "mine"}],
    "conv": [
        *SHARED_OPTIONS,
        {"stride": 2},
        {"padding": "SAME"},
        {"dilation": (1, 2)},
        {"groups": 2},
        {"padding": 1, "padding_mode": "reflect"},
        {"data_format": "NHWC"},
    ],
}
if "dtype" in inspect.signature(nn.Conv2D.__init__).parameters:
    OPTIONS["conv"] += [{"dtype": "float64"}, {"device": "cpu"}, {"bias": False}]


def test_linear_forward_and_gradients_match_numpy():
    layer, x = sl.SparseLinear(8, 6, bias_attr=attribute(1)), batch()
    x.stop_gradient = False
    weight, upstream = values(layer.weight), np.random.normal(size=(6, 6)).astype("float32")
    write_behind_masks(layer)

    y = layer(x)
    y.backward(paddle.to_tensor(upstream))

    assert_close(y, values(x) @ weight + values(layer.bias))
    assert_close(x.grad, upstream @ weight.T)
    assert_close(layer.weight.grad, values(x).T @ upstream * (weight != 0))
    assert_close(layer.bias.grad, upstream.sum(axis=0))


def test_conv_forward_and_gradients_match_numpy():
    layer, x = sl.SparseConv2D(8, 6, 3, bias_attr=attribute(1)), paddle.randn([2, 8, 5, 5])
    x.stop_gradient = False
    weight, upstream = values(layer.weight), np.random.normal(size=(2, 6, 3, 3)).astype("float32")
    windows = sliding_window_view(values(x), (3, 3), axis=(2, 3))
    spread = sliding_window_view(np.pad(upstream, [(0, 0)] * 2 + [(2, 2)] * 2), (3, 3), axis=(2, 3))
    write_behind_masks(layer)

    y = layer(x)
    y.backward(paddle.to_tensor(upstream))

    bias = values(layer.bias).reshape(6, 1, 1)
    assert_close(y, np.einsum("nchwij,ocij->nohw", windows, weight) + bias)
    assert_close(x.grad, np.einsum("nohwij,ocij->nchw", spread, weight[:, :, ::-1, ::-1]))
    assert_close(
        layer.weight.grad, np.einsum("nchwij,nohw->ocij", windows, upstream) * (weight != 0)
    )
    assert_close(layer.bias.grad, upstream.sum(axis=(0, 2, 3)))


@pytest.mark.parametrize("case", CASES)
def test_the_options_below_cover_every_argument_of_the_parent(case):
    _, parent, args, _ = CASES[case]
    optional = list(inspect.signature(parent.__init__).parameters)[1 + len(args) :]

    assert set(optional) == {name for options in OPTIONS[case] for name in options}


@pytest.mark.parametrize(("case", "options"), [(c, o) for c in CASES for o in OPTIONS[c]])
def test_each_argument_means_what_it_does_in_the_parent(case, options):
    cls, parent, args, shape = CASES[case]
    paddle.seed(1)
    sparse = cls(*args, **options)
    paddle.seed(1)
    dense = parent(*args, **options)
    weight = values(dense.weight)
    dense.weight.set_value(weight * nm_reference(weight, axis=int(case == "conv")))
    x = paddle.randn(shape, dense.weight.dtype)
    x = x.transpose([0, 2, 3, 1]) if "data_format" in options else x

    assert isinstance(sparse, parent)
    assert sparse.weight.optimize_attr == dense.weight.optimize_attr
    assert repr(sparse) == f"Sparse{repr(dense)[:-1]}, pattern=2:4)"
    assert_close(sparse(x), values(dense(x)))


@both_classes
def test_state_dict_round_trip(cls, parent, args, shape):
    source, target = cls(*args, pattern="1:4"), cls(*args)

    assert list(source.state_dict()) == ["weight", "bias", "weight_mask"]
    target.set_state_dict(source.state_dict())

    assert snapshot(target) == snapshot(source)
    assert "pattern=1:4" in repr(target)


@both_classes
def test_a_dense_checkpoint_gets_a_mask_of_its_own(cls, parent, args, shape):
    dense, sparse = parent(*args), cls(*args)

    sparse.set_state_dict(dense.state_dict())

    expected = nm_reference(values(dense.weight), axis=int(parent is nn.Conv2D))
    np.testing.assert_array_equal(mask_of(sparse), expected)
    np.testing.assert_array_equal(values(sparse.weight), values(dense.weight) * expected)


@both_classes
def test_export(cls, parent, args, shape, tmp_path):
    layer, x = cls(*args), paddle.randn(shape)
    expected = values(layer(x))
    write_behind_masks(layer)

    paddle.jit.save(layer, str(tmp_path / "layer"), input_spec=[x])

    assert_close(paddle.jit.load(str(tmp_path / "layer"))(x), expected)


@both_classes
def test_a_later_sparsify_sets_its_own_pattern_and_finalize_removes_it(cls, parent, args, shape):
    layer = sl.sparsify(cls(*args), 0.75)

    assert_stored_zeros(layer, 0.75)
    assert "pattern=75% unstructured" in repr(layer)
    assert "pattern" not in repr(sl.finalize(layer))


@pytest.mark.parametrize("options", [{"in_channels": 2}, {"in_channels": 8, "groups": 8}])
def test_they_count_as_forced(options):
    layer = sl.SparseConv2D(out_channels=8, kernel_size=3, pattern=0.5, **options)
    assert_stored_zeros(layer)

    assert_stored_zeros(sl.sparsify(sl.finalize(layer), 0.75), 0.75)


def test_a_shape_that_cannot_take_the_pattern_raises():
    with pytest.raises(ValueError, match=r"SparseLinear cannot take 2:4.*axis of 3"):
        sl.SparseLinear(3, 8)
    with pytest.raises(ValueError, match="SparseConv2D cannot take 2:4"):
        sl.SparseConv2D(8, 8, 3, groups=4)
    with pytest.raises(ValueError, match=r'"0" \(SparseLinear\) cannot take 2:8'):
        sl.sparsify(nn.Sequential(sl.SparseLinear(4, 8), nn.Linear(8, 8)), "2:8")
    with pytest.raises(ValueError, match='did you mean "2:4"'):
        sl.SparseLinear(8, 8, pattern="4:2")
