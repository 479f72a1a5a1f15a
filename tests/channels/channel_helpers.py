"""Checking a shrunk model against its source, in each runtime."""

from math import prod

import numpy as np
import paddle
from paddle import nn
from program_helpers import assert_same, called, served

import sparse_layers as sl


def size_of(model):
    """The values in the matrices and kernels, since a shrunk model has its norms folded in."""
    return sum(prod(own.shape) for own in model.parameters() if own.ndim > 1)


def kept_inputs(layer):
    """Which inputs of a Linear or a convolution hold a non-zero, in plain NumPy."""
    weight = layer.weight.numpy() != 0
    axis = 0 if isinstance(layer, (nn.Linear, nn.Conv2DTranspose)) else 1
    return np.moveaxis(weight, axis, 0).reshape(weight.shape[axis], -1).any(axis=1)


def with_live_signal(model, inputs):
    """Fit the norms to the inputs. With fresh ones, a deep network's outputs ignore its input."""
    generator, norms = np.random.default_rng(0), (nn.BatchNorm1D, nn.BatchNorm2D)
    for parameter in (own for own in model.parameters() if own.ndim == 1):
        if not parameter.stop_gradient:
            parameter.set_value(generator.uniform(0.3, 1.0, parameter.shape).astype("float32"))
    model.eval()
    for layer in (layer for layer in model.sublayers() if isinstance(layer, norms)):
        layer._momentum, layer.training = 0.0, True
    with paddle.no_grad():
        called(model, inputs)
    for layer in (layer for layer in model.sublayers() if isinstance(layer, norms)):
        layer._variance.set_value(layer._variance + 0.1 * layer._variance.mean())
    model.eval()
    return model


def in_onnx_runtime(path, feed):
    import onnxruntime

    return onnxruntime.InferenceSession(str(path)).run(None, feed)


def assert_shrinks(model, specs, calls, folder, *, at_most, onnx=False):
    """The copy and its exports are smaller, and compute what the model does on each call."""
    with paddle.no_grad():
        expected = [called(model, inputs) for inputs in calls]
    small = sl.shrink(model, specs)
    sl.export(small, folder / "small" / "net")
    if onnx:
        sl.export(model, folder / "net.onnx", specs)

    assert size_of(small) <= at_most * size_of(model)
    for inputs, outputs in zip(calls, expected):
        feed = {spec.name: array for spec, array in zip(small.input_spec, inputs)}
        assert_same(called(small, inputs), outputs)
        assert_same(served(folder / "small", feed), outputs)
        if onnx:
            assert_same(in_onnx_runtime(folder / "net.onnx", feed), outputs)
    if onnx:
        values = sum(prod(own.shape) for own in small.parameters())
        assert (folder / "net.onnx").stat().st_size < 4.2 * values + 500_000
    return small
