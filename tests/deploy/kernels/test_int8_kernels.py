"""Every int8 path gives the bits that integer arithmetic in NumPy does."""

import numpy as np
import paddle
import pytest
from helpers import values
from hypothesis import given
from hypothesis import strategies as st
from kernel_helpers import (
    PATHS,
    THREADS,
    WINDOWS,
    converted,
    convolution,
    fill,
    image_size,
    int8_linear_reference,
    int8_reference,
    normal,
    pairs,
    reusing_fixtures,
    rounded_weight,
    run_on_images,
    running_on,
)
from numpy.testing import assert_array_equal
from paddle import nn

from sparse_layers.deploy.kernels import layers, packing

every_path = pytest.mark.parametrize("path", PATHS)
PATTERNS = st.sampled_from([0, "blocks", "blocks", "rows", "2:4", 0.97])
INPUTS = st.sampled_from([np.positive, np.abs, lambda x: -np.abs(x), lambda x: 1e4 * x**3])


def linear_with(weight):
    layer = nn.Linear(*weight.shape[::-1], bias_attr=False)
    layer.weight.set_value(np.ascontiguousarray(weight.T, "float32"))
    return converted(layer, layers.pack_int8)


@every_path
@reusing_fixtures
@given(
    inputs=st.integers(1, 40) | st.sampled_from([64, 257, 512, 1100]),
    outputs=st.integers(1, 40) | st.sampled_from([256, 257, 600]),
    leading=st.sampled_from([(), (1,), (1, 1), (2, 3, 5)]) | st.tuples(st.integers(2, 140)),
    pattern=PATTERNS,
    shaping=INPUTS,
    threads=THREADS,
)
def test_a_linear_matches_numpy(path, inputs, outputs, leading, pattern, shaping, threads):
    weight, _ = fill(nn.Linear(inputs, outputs), pattern, inputs)
    x = shaping(normal((*leading, inputs), outputs))

    with running_on(path, threads):
        y = linear_with(weight)(paddle.to_tensor(x))

    assert_array_equal(values(y), int8_linear_reference(x, weight))


@every_path
@reusing_fixtures
@given(
    channels=st.tuples(*[st.integers(1, 9) | st.sampled_from([16, 70])] * 2),
    groups=st.sampled_from([1, 1, 2, 5]),
    window=WINDOWS
    | WINDOWS.map(lambda w: ((1, 1), *w[1:]))
    | st.just(((1, 1), (1, 1), ((0, 0), (0, 0)), (1, 1))),
    spare=pairs(0, 18),
    images=st.integers(1, 3),
    last=st.booleans(),
    pattern=PATTERNS,
    shaping=INPUTS,
    threads=THREADS,
)
def test_a_convolution_matches_numpy(
    path, channels, groups, window, spare, images, last, pattern, shaping, threads
):
    layer = convolution(*(groups * n for n in channels), window, groups, last, bias_attr=False)
    weight, _ = fill(layer, pattern, sum(spare))
    x = shaping(normal((images, groups * channels[0], *image_size(window, spare))))

    with running_on(path, threads):
        y = run_on_images(converted(layer, layers.pack_int8), x, last)

    assert_array_equal(y, int8_reference(x, weight, *window[1:], groups))


@every_path
@pytest.mark.parametrize("tokens", [1, 20])
def test_the_largest_products_do_not_saturate(path, tokens):
    runs = [
        [1, 1],
        [-1, -1],
        [1, 0],
        [1, -1],
        [127, 1.49],
        [-127, -1.49],
        [64.5, 63.5],
        [63.5, 64.5],
    ]
    weight = np.tile(np.float32(runs), 2048)
    x = np.full((tokens, 4096), 126.5, "float32")
    x[:, -1] = -126.5  # both ends round outwards, so the other bytes are the largest
    x[1::2] = 1

    with running_on(path):
        y = linear_with(weight)(paddle.to_tensor(x))

    assert_array_equal(values(y), int8_linear_reference(x, weight))
    np.testing.assert_allclose(values(y)[:, :3], (x @ weight.T)[:, :3], rtol=0.01)


@every_path
@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("last", [False, True])
def test_no_image_changes_the_results_of_another(path, kernel, last):
    layer = nn.Conv2D(8, 8, kernel, data_format="NHWC" if last else "NCHW")
    _, bias = fill(layer, "blocks", 0)
    x, layer = normal((7, 8, 5, 5)), converted(layer, layers.pack_int8)
    x[1] *= 1e6
    x[2] = 0
    x[3:, 0, 2, 2] = np.nan, -np.nan, np.inf, -np.inf

    with running_on(path):
        y, alone = run_on_images(layer, x, last), run_on_images(layer, x[:1], last)

    assert_array_equal(y[:1], alone)
    assert (y[2] == bias[:, None, None]).all()
    spoilt = np.ones((3, 3), bool) if kernel == 3 else np.arange(25).reshape(5, 5) == 12
    assert (np.isnan(y[3:]) == spoilt).all()


@every_path
@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_inputs_of_any_magnitude_keep_their_precision(path, size):
    weight, x = normal((8, 64)) / 100, np.random.uniform(-size, size, (5, 64)).astype("float32")

    with running_on(path):
        y = values(linear_with(weight)(paddle.to_tensor(x)))

    expected = x.astype("float64") @ weight.T
    assert np.linalg.norm(y - expected) < 0.02 * np.linalg.norm(expected)


@given(shape=st.tuples(st.integers(1, 300), st.integers(1, 450)), pattern=PATTERNS)
def test_a_packed_weight_holds_the_rounded_one(shape, pattern):
    weight, _ = fill(nn.Linear(*shape[::-1]), pattern, 0)

    integers, _ = packing.unpack(packing.pack_int8(weight[None], 1))

    assert_array_equal(integers[0], rounded_weight(weight)[0])


@pytest.mark.parametrize(
    ("weight", "message"),
    [([1, np.nan], "NaN or infinity"), ([np.inf], "NaN or infinity"), ([1, -1] * 40_000, "32-bit")],
)
def test_a_weight_that_int8_cannot_hold_is_refused(weight, message):
    with pytest.raises(ValueError, match=message):
        packing.pack_int8(np.float32([[weight]]), 1)


@every_path
@pytest.mark.parametrize("density", [0.05, 0.3, 0.5, 0.7, 0.9])
@pytest.mark.parametrize("height", [1, 2, 4])
def test_rows_that_share_columns_give_exact_sums(path, density, height):
    kept = np.random.default_rng(height).random((300, 420)) < density
    weight = normal((299, 1680)) * kept[np.arange(299) // height].repeat(4, axis=1)
    x = normal((70, 1680))

    with running_on(path):
        y = linear_with(weight)(paddle.to_tensor(x))

    assert_array_equal(values(y), int8_linear_reference(x, weight))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_weight_that_is_overwritten_after_its_first_use_counts(axis):
    weight, x = normal((256, 256)), normal((20, 256))
    order = np.r_[:8, 16:24, 8:16, 24:256]  # which leaves the sum of the words as it is
    moved = weight.take(order, axis)
    layer = linear_with(weight)
    layer(paddle.to_tensor(x))

    layer.weight_packed.set_value(linear_with(moved).weight_packed)

    assert_array_equal(values(layer(paddle.to_tensor(x))), int8_linear_reference(x, moved))
