"""What the tests of the kernels share, and NumPy's versions of what the kernels compute."""

import os
from contextlib import contextmanager
from unittest import mock

import numpy as np
import paddle
from helpers import PADDLE_3, conv_reference, instruction_paths, values
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from paddle import inference, nn
from paddle.static import InputSpec
from scipy.special import softmax

import sparse_layers as sl
from sparse_layers.deploy.kernels import layers

SUFFIX = ".json" if PADDLE_3 else ".pdmodel"
reusing_fixtures = settings(suppress_health_check=list(HealthCheck))
PATHS = instruction_paths()
PATTERNS = st.sampled_from(["2:4", "1:4", "4:8", "2:8", "3:7", 0.5, 0.8, 0.97, "blocks", "rows"])
THREADS = st.sampled_from([1, 2, 3, 5])


@contextmanager
def running_on(path, threads=1):
    paddle.base.core.set_num_threads(threads)
    try:
        with mock.patch.dict(os.environ, SPARSE_LAYERS_ISA=path):
            yield
    finally:
        paddle.base.core.set_num_threads(1)


def fill(layer, pattern, seed):
    """Random weights whose zeros follow a pattern, and a random bias."""
    rng = np.random.default_rng(seed)
    linear = isinstance(layer, nn.Linear)
    shape = layer.weight.shape[::-1] if linear else layer.weight.shape
    outputs, inputs = np.indices(shape)[:2]
    if pattern == "blocks":
        kept = rng.random(shape[:2])[outputs // 4, inputs // 4] < 0.3
    elif pattern == "rows":  # from empty to full
        kept = rng.random(shape) < rng.choice([0, 0.1, 1], shape[0])[outputs]
    elif isinstance(pattern, str):
        n, m = map(int, pattern.split(":"))
        kept = (inputs + rng.integers(m, size=shape[:2])[outputs, inputs // m]) % m < n
    else:
        kept = rng.random(shape) > pattern
    weight = (rng.normal(size=shape) * kept).astype("float32")
    layer.weight.set_value(np.ascontiguousarray(weight.T if linear else weight))
    if layer.bias is not None:
        layer.bias.set_value(rng.normal(size=shape[0]).astype("float32"))
    return weight, 0 if layer.bias is None else values(layer.bias)


def converted(layer, pack=layers.pack_weight):
    """`layer` on its kernel, even with fewer zeros than `accelerate` asks for."""
    sl.load_kernels()
    layers.convert(layer, pack(layer))
    return layer


def normal(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


PADDINGS = st.tuples(pairs(0, 3), pairs(0, 3))
WINDOWS = st.tuples(pairs(1, 4), pairs(1, 3), PADDINGS, pairs(1, 2))


def convolution(inputs, outputs, window, groups, last=False, **options):
    kernel, stride, (rows, columns), dilation = window
    options["data_format"] = "NHWC" if last else "NCHW"
    return nn.Conv2D(
        inputs, outputs, kernel, stride, [*rows, *columns], dilation, groups, **options
    )


def image_size(window, spare):
    """The smallest image that a window fits, and `spare` more pixels along each axis."""
    kernel, _, padding, dilation = window
    axes = zip(kernel, dilation, padding, spare)
    return [max(1, (k - 1) * d + 1 - sum(sides)) + more for k, d, sides, more in axes]


def run_on_images(layer, x, last):
    y = values(layer(paddle.to_tensor(x.transpose(0, 2, 3, 1) if last else x)))
    return y.transpose(0, 3, 1, 2) if last else y


def rounded_weight(weight):
    """The integers of a weight `[outputs, channels, ...]`, and the scale of each output."""
    rows = weight.reshape(*weight.shape[:2], -1)
    rows = np.pad(rows, ((0, 0), (0, rows.shape[1] % 2), (0, 0)))
    paired = np.abs(rows[:, 0::2] / 128 + rows[:, 1::2] / 128).max(axis=(1, 2))
    scales = np.maximum(np.abs(rows).max(axis=(1, 2)) / 127, paired).clip(np.finfo("f4").tiny)
    return np.rint(weight.T / scales).T.astype("int64"), scales


def int8_reference(x, weight, stride=(1, 1), padding=((0, 0),) * 2, dilation=(1, 1), groups=1):
    """An int8 convolution without bias: exact integer sums, and then two float32 products."""
    is_pointwise = weight.shape[2:] == (1, 1)
    parts = x.reshape(len(x), groups, -1, *x.shape[2:])
    over = {"axis": 2 if is_pointwise else (2, 3, 4), "keepdims": True, "initial": 0}
    half_span = parts.max(**over) / 2 - parts.min(**over) / 2
    steps = np.maximum(half_span * np.float32(2 / 253), np.float32(1e-37))
    activations = np.rint(parts * (1 / steps)).reshape(x.shape)
    integers, scales = rounded_weight(weight)
    sums = conv_reference(activations, integers, stride, padding, dilation, groups)
    steps = steps[:, :, 0]
    if is_pointwise:
        steps = np.pad(steps, ((0, 0), (0, 0), *padding))[:, :, :: stride[0], :: stride[1]]
    steps = steps.repeat(len(weight) // groups, axis=1)
    return sums.astype("float32") * steps * scales[:, None, None]


def int8_linear_reference(x, weight):
    y = int8_reference(x.reshape(-1, x.shape[-1], 1, 1), weight[:, :, None, None])
    return y.reshape(*x.shape[:-1], -1)


def max_pool_reference(x, kernel, stride, padding):
    x = np.pad(x, ((0, 0), (0, 0), *padding), constant_values=-np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(x, kernel, axis=(2, 3))
    return windows[:, :, :: stride[0], :: stride[1]].max(axis=(4, 5))


def layer_norm_reference(x, gamma, beta, epsilon):
    centred = x - x.mean(axis=-1, keepdims=True, dtype="float64")
    return centred / np.sqrt(centred.var(axis=-1, keepdims=True) + epsilon) * gamma + beta


def attention_reference(q, k, v, mask, scale):
    return softmax(scale * q.astype("float64") @ k.swapaxes(2, 3) + mask, axis=-1) @ v


def with_lifelike_norms(model):
    for name, tensor in model.state_dict().items():
        if len(tensor.shape) == 1:
            low = 0.5 if name.endswith(("_variance", "weight")) else -0.5
            tensor.set_value(np.random.uniform(low, low + 1, tensor.shape).astype("float32"))
    model.eval()
    return model


def saved(model, x, folder, shape=None, **options):
    fast = sl.accelerate(sl.sparsify(with_lifelike_norms(model)), x, **options)
    paddle.jit.save(fast, str(folder / "net"), input_spec=[InputSpec(shape or x.shape)])
    return str(folder / "net")


def operators_in(prefix):
    """The kinds of a saved program's operators, by their names in Paddle 3."""
    program = paddle.jit.load(prefix).program()  # its operators die with it
    operators = program.global_block().ops
    names = [op.name().partition(".")[2].rstrip("_") if PADDLE_3 else op.type for op in operators]
    newer = {"elementwise_add": "add", "elementwise_mul": "multiply", "matmul_v2": "matmul"}
    newer.update(hard_swish="hardswish", hard_sigmoid="hardsigmoid", transpose2="transpose")
    return [newer.get(name, name) for name in names]


def predict(prefix, x, onednn=False):
    config = inference.Config(prefix + SUFFIX, prefix + ".pdiparams")
    config.disable_glog_info()
    config.enable_mkldnn() if onednn else getattr(config, "disable_mkldnn", lambda: None)()
    predictor = inference.create_predictor(config)
    # By handles: on 2.6, `run([x])` returns oneDNN's own layout. Nothing of one run may stay.
    for array in (np.zeros(x.shape, "float32"), values(x)):
        predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(array)
        predictor.run()
    return [predictor.get_output_handle(n).copy_to_cpu() for n in predictor.get_output_names()]
