"""The float32 kernels compute what NumPy does, and all kernels refuse what they cannot run."""

import numpy as np
import paddle
import pytest
from helpers import PADDLE_3, assert_matches, conv_reference, values
from hypothesis import given
from hypothesis import strategies as st
from kernel_helpers import (
    PADDINGS,
    PATHS,
    PATTERNS,
    THREADS,
    WINDOWS,
    converted,
    convolution,
    fill,
    image_size,
    normal,
    pairs,
    reusing_fixtures,
    run_on_images,
    running_on,
)
from paddle import nn
from scipy.special import erf, expit

import sparse_layers as sl
from sparse_layers._paddle import custom
from sparse_layers.deploy.kernels import layers, operators, packing

pytestmark = pytest.mark.usefixtures("kernels_win")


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


@pytest.mark.parametrize("path", PATHS)
@reusing_fixtures
@given(
    channels=st.tuples(*[st.integers(1, 9) | st.sampled_from([16, 48])] * 2),
    groups=st.sampled_from([1, 1, 2, 5]),
    window=WINDOWS,
    spare=pairs(0, 18),
    images=st.integers(1, 3),
    last=st.booleans(),
    pattern=PATTERNS,
    threads=THREADS,
)
def test_a_convolution_matches_numpy(
    path, channels, groups, window, spare, images, last, pattern, threads
):
    layer = convolution(*(groups * count for count in channels), window, groups, last)
    weight, bias = fill(layer, pattern, sum(spare))
    x = normal((images, groups * channels[0], *image_size(window, spare)))

    with running_on(path, threads):
        y = run_on_images(converted(layer), x, last)

    assert_matches(y, conv_reference(x, weight, *window[1:], groups) + bias[:, None, None])


@pytest.mark.parametrize("path", PATHS)
@reusing_fixtures
@given(
    channels=st.sampled_from([2, 7, 40]),
    copies=st.sampled_from([1, 1, 3]),
    window=WINDOWS
    | st.tuples(st.sampled_from([(3, 3), (5, 5), (7, 7)]), pairs(1, 2), PADDINGS, pairs(1, 1)),
    spare=pairs(0, 40),
    images=st.integers(1, 3),
    threads=THREADS,
)
def test_a_depthwise_convolution_matches_numpy(
    path, channels, copies, window, spare, images, threads
):
    layer = convolution(channels, copies * channels, window, channels)
    weight, bias = fill(layer, 0, sum(spare))
    x = normal((images, channels, *image_size(window, spare)))

    with running_on(path, threads):
        y = run_on_images(converted(layer), x, False)

    assert layer.weight_packed.shape[0] < weight.nbytes + 128
    assert_matches(y, conv_reference(x, weight, *window[1:], channels) + bias[:, None, None])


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
    "sigmoid": expit,
    "silu": lambda x: x * expit(x),
    "gelu": lambda x: x * (1 + erf(x / np.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_accurate_at_every_size_and_keeps_nan(path, name):
    sl.load_kernels()
    x = np.float32([*np.linspace(-12, 12, 2001), -1e10, 1e10, -200, 200, np.nan])[:, None]
    one = paddle.to_tensor(packing.pack(np.ones((1, 1, 1), "float32"), 1))
    geometry = {"inputs": 1, "outputs": 1, "window": [], "channels_last": True}

    with running_on(path):
        y = values(custom.run(*operators.layer(paddle.to_tensor(x), [one], geometry, [name])))

    np.testing.assert_allclose(y, ACTIVATIONS[name](x.astype("float64")), rtol=2e-6, atol=1e-6)


@pytest.fixture(params=[layers.pack_weight, layers.pack_int8], ids=["float32", "int8"])
def linear(request):
    layer = nn.Linear(48, 20)
    fill(layer, "blocks", 0)
    return converted(layer, request.param)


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
        (lambda packed: np.r_[packed[:8], np.uint8(3), packed[9:]], "version 3.*upgrade"),
        (lambda packed: packed.astype("float32"), "uint8 packed weight, got float32"),
        (lambda packed: packing.pack(np.ones((1, 21, 48), "float32"), 1), "of another shape"),
    ],
)
def test_a_foreign_packed_weight_is_named(linear, change, message):
    linear.weight_packed = paddle.to_tensor(change(values(linear.weight_packed)))

    with pytest.raises(ValueError, match=message):
        linear(paddle.ones([2, 48]))
