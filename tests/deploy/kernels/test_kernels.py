"""The sparse kernels compute what NumPy does, and refuse what they cannot run."""

import os
from contextlib import contextmanager
from unittest import mock

import numpy as np
import paddle
import pytest
from helpers import PADDLE_3, assert_matches, conv_reference, instruction_paths, values
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from paddle import nn
from scipy.special import erf, expit

import sparse_layers as sl
from sparse_layers._paddle import custom
from sparse_layers.deploy.kernels import layers, packing, product

pytestmark = pytest.mark.usefixtures("kernels_win")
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


def converted(layer):
    """`layer` on its kernel, even with fewer zeros than `accelerate` asks for."""
    sl.load_kernels()
    layers.convert(layer, layers.pack_weight(layer))
    return layer


def normal(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


@pytest.mark.parametrize("path", PATHS)
@reusing_fixtures
@given(
    inputs=st.integers(1, 40) | st.sampled_from([64, 256, 257, 700]),
    outputs=st.integers(1, 40) | st.sampled_from([256, 257, 1100]),
    leading=st.sampled_from([(), (1,), (1, 1), (2, 3, 5)]) | st.tuples(st.integers(2, 140)),
    pattern=PATTERNS,
    threads=THREADS,
    has_bias=st.booleans(),
    seed=st.integers(0, 99),
)
def test_a_linear_matches_numpy(path, inputs, outputs, leading, pattern, threads, has_bias, seed):
    layer = nn.Linear(inputs, outputs, bias_attr=None if has_bias else False)
    weight, bias = fill(layer, pattern, seed)
    x = normal((*leading, inputs), seed)

    with running_on(path, threads):
        y = converted(layer)(paddle.to_tensor(x))

    assert_matches(y, x.astype("float64") @ weight.T + bias)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@pytest.mark.parametrize("path", PATHS)
@reusing_fixtures
@given(
    channels=st.tuples(*[st.integers(1, 9) | st.sampled_from([16, 48])] * 2),
    groups=st.sampled_from([1, 1, 2, 5]),
    window=st.tuples(pairs(1, 4), pairs(1, 3), pairs(1, 2), st.tuples(pairs(0, 3), pairs(0, 3))),
    spare=pairs(0, 18),
    images=st.integers(1, 3),
    last=st.booleans(),
    pattern=PATTERNS,
    threads=THREADS,
)
def test_a_convolution_matches_numpy(
    path, channels, groups, window, spare, images, last, pattern, threads
):
    kernel, stride, dilation, padding = window
    layer = nn.Conv2D(
        *(groups * count for count in channels),
        kernel,
        stride,
        [*padding[0], *padding[1]],
        dilation,
        groups,
        data_format="NHWC" if last else "NCHW",
    )
    weight, bias = fill(layer, pattern, sum(spare))
    axes = zip(kernel, dilation, padding, spare)
    size = [max(1, (k - 1) * d + 1 - sum(sides)) + more for k, d, sides, more in axes]
    x = normal((images, groups * channels[0], *size))

    with running_on(path, threads):
        y = values(converted(layer)(paddle.to_tensor(x.transpose(0, 2, 3, 1) if last else x)))

    expected = conv_reference(x, weight, stride, padding, dilation, groups) + bias[:, None, None]
    assert_matches(y.transpose(0, 3, 1, 2) if last else y, expected)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("pattern", ["2:4", 0.8])
def test_threads_share_a_large_product_and_change_no_bit(path, tokens, pattern):
    layer = nn.Linear(512, 1300)
    weight, bias = fill(layer, pattern, 0)
    x, layer = normal((tokens, 512)), converted(layer)
    outputs = []
    for threads in (1, 2, 7):
        with running_on(path, threads):
            outputs.append(values(layer(paddle.to_tensor(x))))

    assert_matches(outputs[0], x @ weight.T + bias)
    assert all(np.array_equal(output, outputs[0]) for output in outputs)


@pytest.mark.parametrize(
    "options",
    [
        {"padding": "SAME", "stride": 2},
        {"padding": "SAME", "dilation": 2},
        {"padding": "VALID"},
        {"padding": [1, 2]},
        {"padding": [[0, 0], [0, 0], [1, 2], [0, 1]]},
        *({"padding": 2, "padding_mode": mode} for mode in ("reflect", "replicate", "circular")),
    ],
    ids=str,
)
def test_every_way_to_write_padding_means_what_it_does_in_paddle(options):
    model, x = sl.sparsify(nn.Conv2D(8, 6, (3, 2), **options)), paddle.randn([2, 8, 9, 10])

    assert_matches(sl.accelerate(model, x)(x), model(x))


ACTIVATIONS = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "silu": lambda x: x * expit(x),
    "gelu": lambda x: x * (1 + erf(x / np.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_accurate_at_every_size_and_keeps_nan(path, name):
    sl.load_kernels()
    x = np.float32([*np.linspace(-12, 12, 2001), -1e10, 1e10, -200, 200, np.nan])[:, None]
    arguments = {
        "x": paddle.to_tensor(x),
        "packed": paddle.to_tensor(packing.pack(np.ones((1, 1, 1), "float32"), 1)),
        **{"inputs": 1, "outputs": 1, "window": [], "channels_last": True},
        **{"epsilon": 0.0, "activation": name},
    }

    with running_on(path):
        y = values(custom.run(*product.arguments(arguments)))

    np.testing.assert_allclose(y, ACTIVATIONS[name](x.astype("float64")), rtol=2e-6, atol=1e-6)


@pytest.fixture
def linear():
    layer = nn.Linear(48, 20)
    fill(layer, 0.7, 0)
    return converted(layer)


def test_a_strided_view_is_read_by_its_strides(linear):
    x = paddle.randn([48, 9]).t()

    assert np.array_equal(values(linear(x)), values(linear(paddle.to_tensor(values(x)))))


@pytest.mark.skipif(not PADDLE_3, reason="Paddle 2.6 refuses an empty result of a custom operator")
def test_an_empty_batch_gives_an_empty_result(linear):
    assert list(linear(paddle.zeros([0, 48])).shape) == [0, 20]


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.ones((3, 47), "float32"), r"needs 48 inputs along axis 1, got shape \[3, 47\]"),
        (np.float32(1), "at least one axis"),
        (np.ones((3, 48)), "float32 input, got float64"),
        (np.ones((3, 48), "int64"), "float32 input, got int64"),
    ],
)
def test_a_wrong_input_is_named(linear, x, message):
    with pytest.raises(ValueError, match=message):
        linear(paddle.to_tensor(x))


@pytest.mark.parametrize(
    ("shape", "message"), [([8, 5, 5], "four axes"), ([1, 8, 2, 5], "spans 3 does not fit")]
)
def test_a_wrong_image_is_named(shape, message):
    with pytest.raises(ValueError, match=message):
        converted(nn.Conv2D(8, 4, 3))(paddle.ones(shape))


def test_an_unknown_instruction_path_lists_those_of_this_processor(linear):
    with running_on("avx1024"), pytest.raises(ValueError, match=f"only: {', '.join(PATHS)}"):
        linear(paddle.ones([2, 48]))


@pytest.mark.parametrize("bias_attr", [None, False])
def test_backward_is_refused(bias_attr):
    y = converted(nn.Linear(8, 4, bias_attr=bias_attr))(paddle.ones([2, 8]))

    with pytest.raises(ValueError, match="for inference and has no backward pass"):
        y.sum().backward()


@pytest.mark.parametrize("tokens", [1, 9])
def test_a_change_to_any_byte_of_a_packed_weight_is_found(linear, tokens):
    packed, x = values(linear.weight_packed), paddle.ones([tokens, 48])
    for position in [*range(128), *range(128, len(packed), 23)]:
        damaged = packed.copy()
        damaged[position] ^= 1 << position % 8
        linear.weight_packed = paddle.to_tensor(damaged)

        with pytest.raises(ValueError, match="damaged"):
            linear(x)
        assert not packing.is_intact(damaged)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda packed: packed[:-16], "its length is wrong"),
        (lambda packed: packed[:10], "cut short"),
        (lambda packed: np.zeros_like(packed), "no signature"),
        (lambda packed: np.r_[packed[:8], np.uint8(2), packed[9:]], "version 2.*upgrade"),
        (lambda packed: packed.astype("float32"), "uint8 packed weight, got float32"),
        (lambda packed: packing.pack(np.ones((1, 21, 48), "float32"), 1), "of another shape"),
    ],
)
def test_a_foreign_packed_weight_is_named(linear, change, message):
    linear.weight_packed = paddle.to_tensor(change(values(linear.weight_packed)))

    with pytest.raises(ValueError, match=message):
        linear(paddle.ones([2, 48]))
