"""Rounding to int8 keeps the mean of each output, within the limits that the kernels need."""

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernel_helpers import normal
from paddle import nn

import sparse_layers as sl
from sparse_layers.deploy.kernels import packing


@given(st.integers(0, 999), st.integers(1, 13), st.integers(1, 3), st.sampled_from([0.3, 1.0]))
def test_integers_stay_near_and_in_range_and_zeros_stay_zero(seed, channels, taps, density):
    generator = np.random.default_rng(seed)
    shape = (2 * taps, 5, channels)
    weight = generator.choice([-1, -0.5, 0.49, 0.5, 1], shape) * (generator.random(shape) < density)
    moments = generator.normal(size=(2, 2 * channels)) * 10.0 ** generator.integers(-3, 3)
    moments[1] = np.abs(moments[1]) * 1e-3

    plain, kept = (
        packing.unpack(packing.pack_int8(weight.astype("float32"), 2, given))[0].astype(int)
        for given in (None, moments)
    )

    assert np.abs(kept - plain).max() <= 2
    assert not kept[weight == 0].any()
    assert np.abs(kept).max() <= 127
    assert np.abs(kept[..., :-1:2] + kept[..., 1::2]).max(initial=0) <= 129


@pytest.mark.usefixtures("kernels_win")
@pytest.mark.parametrize("kernel", [1, 3])
def test_inputs_with_large_means_leave_no_offset_on_new_inputs(kernel):
    layer, means = nn.Conv2D(128, 32, kernel, groups=2), 10 * normal((128, 1, 1))
    example, x = (paddle.to_tensor(means + normal((1, 128, 40, 40), seed)) for seed in (1, 2))

    def offsets(example):
        fast = sl.accelerate(layer, example, precision="int8")
        return np.linalg.norm((fast(x) - layer(x)).numpy().mean(axis=(0, 2, 3)))

    too_small_to_learn_from = example[:, :, :3, :3]
    assert offsets(example) < 0.2 * offsets(too_small_to_learn_from)
