"""What a profile measures, and the plans that follow from it. The tests supply the clock."""

import numpy as np
import paddle
import pytest
from helpers import assert_close, values
from paddle import nn

import sparse_layers as sl
from sparse_layers.deploy.kernels import profile as profiling
from sparse_layers.deploy.kernels.convert import convert
from sparse_layers.deploy.kernels.plan import plan_kernels


class Repeating(nn.Layer):
    """Calls `first` twice on three rows and once on one, and `twin` in the same way."""

    def __init__(self):
        super().__init__()
        self.first, self.twin, self.last = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 4)

    def forward(self, x):
        for layer in (self.first, self.twin):
            x = layer(layer(x)) + layer(x[:1])
        return self.last(x)


def without_smallest_quads(weight, share):
    sizes = np.abs(weight).reshape(-1, 4, weight.shape[1]).sum(1)
    return weight * (sizes > np.quantile(sizes, share)).repeat(4, axis=0)


@pytest.mark.parametrize("int8", [False, True])
def test_times_run_each_pattern_on_the_kernel_in_the_shapes_of_the_example(int8, monkeypatch):
    model, timed = Repeating(), []

    def best_times(works):
        timed.append([values(work()) for work in works])
        return [10 ** (index // 2) * len(y) for index, y in enumerate(timed[-1])]

    monkeypatch.setattr(profiling, "best_times", best_times)
    profile = profiling.profile(model, paddle.randn([3, 16]), int8)
    first, twin, _ = (costs.weight for costs in profile.layers)
    patterns = [None, sl.Block(0.75, (1, 4))]

    assert profile.times(first, patterns) == profile.times(twin, patterns) == [7, 70, 700]

    (outputs,), weight = timed, values(model.first.weight)
    for index, used in enumerate([weight, weight, without_smallest_quads(weight, 0.75)]):
        for rows, y in zip((3, 1), outputs[2 * index :]):
            np.testing.assert_allclose(y, np.ones((rows, 16)) @ used, atol=0.03 if int8 else 1e-5)


@pytest.mark.usefixtures("kernels_win")
def test_one_profile_serves_several_plans():
    model, x = Repeating(), paddle.randn([3, 16])
    profile = profiling.profile(model, x, int8=True)
    expected = values(model(x))

    mixed = convert(profile, plan_kernels(profile, 0.05, [profile.layers[1].weight]))
    exact = convert(profile, plan_kernels(profile, 0, []))

    assert [layer.precision for layer in sl.report(mixed.fast).layers] == ["int8", None, "int8"]
    error = np.linalg.norm(values(mixed.fast(x)) - expected) / np.linalg.norm(expected)
    assert 0 < mixed.int8_change.loss == pytest.approx(error, rel=1e-3)
    assert (exact.plan.is_dense, exact.int8_change) == (True, None)
    assert_close(exact.fast(x), expected)
