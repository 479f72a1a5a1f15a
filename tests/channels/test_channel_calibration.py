"""With data, channels go by their Hessian, and the layers that read them are solved again."""

import copy

import numpy as np
import paddle
import pytest
from architectures import conv_block, noise
from channel_helpers import kept_inputs, with_live_signal
from helpers import values
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec
from program_helpers import exported

import sparse_layers as sl
from sparse_layers.methods.surgeon import Surgeon, removal_order


def error(model, dense, x):
    new, old = (values(each(paddle.to_tensor(x))) for each in (model, dense))
    return np.linalg.norm(new - old) / np.linalg.norm(old - old.mean(axis=0))


@settings(max_examples=10)
@given(seed=st.integers(0, 999), width=st.sampled_from([1, 3]))
def test_each_removal_is_the_one_that_least_squares_finds_cheapest(seed, width):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(200, 6 * width)) @ generator.normal(size=(6 * width, 6 * width))
    weight, hessian = generator.normal(size=(6 * width, 4)), x.T @ x / len(x)

    def loss_with(units):
        kept = x.reshape(len(x), 6, width)[:, sorted(units)].reshape(len(x), -1)
        fitted = kept @ np.linalg.lstsq(kept, x @ weight, rcond=None)[0] if units else 0
        return np.square(x @ weight - fitted).sum() / len(x)

    ranking = removal_order(
        [Surgeon(*map(paddle.to_tensor, (weight, np.linalg.inv(hessian))), width)]
    )

    left = set(range(6))
    for unit, total in zip(ranking.order, np.cumsum(ranking.losses)):
        assert unit == min(left, key=lambda own: loss_with(left - {own}))
        left.remove(unit)
        assert total == pytest.approx(loss_with(left), rel=1e-4)


def test_copies_and_constants_go_first_and_cost_nothing():
    dense = nn.Sequential(nn.Linear(12, 24), nn.Sigmoid(), nn.Linear(24, 5))
    weight = 3 * values(dense[0].weight)
    weight[:, 8:16], weight[:, 16:] = weight[:, :8], 0
    dense[0].weight.set_value(weight)

    model = sl.sparsify(copy.deepcopy(dense), sl.Channels(2 / 3), data=[noise(2000, 12)])

    kept = kept_inputs(model[2]).reshape(3, 8)
    assert (kept[0] != kept[1]).all()
    assert error(model, dense, noise(100, 12)) < 0.02


class Stream(nn.Layer):
    """Two pre-norm blocks. The second has room to spare, with which to repair the first."""

    def __init__(self):
        super().__init__()
        self.up1, self.down1, self.norm = nn.Linear(8, 32), nn.Linear(32, 8), nn.LayerNorm(8)
        self.up2, self.down2 = nn.Linear(8, 256), nn.Linear(256, 8)
        self.down1.weight.set_value(0.3 * self.down1.weight)

    def forward(self, x):
        x = x + self.down1(F.relu(self.up1(x)))
        return x + 0.5 * self.down2(F.relu(self.up2(self.norm(x))))


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_later_block_repairs_the_residual_stream(is_loaded, tmp_path):
    dense, data = Stream(), [noise(4000, 8)]
    if is_loaded:
        dense = sl.load_program(exported(dense, [InputSpec([None, 8])], tmp_path))
    first, second = (layer.name for layer in sl.report(dense).layers[1::2])
    patterns = {first: sl.Channels(0.75), second: sl.Channels(0.05)}

    alone = sl.sparsify(copy.deepcopy(dense), {first: patterns[first]}, data=data)
    both = sl.sparsify(copy.deepcopy(dense), patterns, data=data)

    assert error(both, dense, noise(500, 8)) < 0.75 * error(alone, dense, noise(500, 8))
    assert [name for name, _ in both.named_sublayers()] == [n for n, _ in dense.named_sublayers()]


@pytest.mark.parametrize("method", ["admm", "kfac"])
def test_data_beats_magnitude_on_convolutions(method):
    layers = conv_block(3, 32), conv_block(32, 32, stride=2), nn.Conv2DTranspose(32, 4, 2, 2)
    data, x = [noise(16 + i, 3, 12, 12) for i in range(3)], noise(8, 3, 12, 12)
    dense = with_live_signal(nn.Sequential(*layers), data[:1])

    fitted = sl.sparsify(copy.deepcopy(dense), sl.Channels(0.25), data=data, method=method)
    plain = sl.sparsify(copy.deepcopy(dense), sl.Channels(0.25), example=x)

    assert error(fitted, dense, x) < 0.7 * error(plain, dense, x)
    assert sl.report(fitted).ok


class LoudAndQuiet(nn.Layer):
    """Two branches of equal weights, of which one hardly reaches the outputs."""

    def __init__(self):
        super().__init__()
        self.loud = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 8))
        self.quiet = copy.deepcopy(self.loud)

    def forward(self, x):
        return paddle.tanh(self.loud(x)) + 0.01 * paddle.tanh(self.quiet(x))


def test_global_allocation_goes_by_the_effect_on_the_outputs():
    model = sl.sparsify(LoudAndQuiet(), "37.5% global channels", data=[noise(1000, 32)])

    assert [kept_inputs(branch[2]).sum() for branch in (model.loud, model.quiet)] == [64, 16]


def test_sensitivity_shows_sizes_and_allocates_channels():
    model, data = LoudAndQuiet(), [noise(1000, 32)]

    found = sl.sensitivity(model, data, sl.Channels(0.5))
    sl.sparsify(model, found.allocate(0.25), data=data)

    loud, quiet = found.layers
    assert (loud.name, quiet.name, loud.size) == ("loud.2", "quiet.2", 1000 * 64 * 40)
    assert loud.cost(0.5) > 1000 * quiet.cost(0.5) > 0
    assert "at 40% everywhere, shrinking keeps 80 of 128 inner channels" in str(found)
    assert [kept_inputs(branch[2]).sum() for branch in (model.loud, model.quiet)] == [64, 32]
