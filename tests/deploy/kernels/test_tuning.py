"""Choosing for the whole model. Where a choice depends on times, the test supplies them."""

import paddle
import pytest
from helpers import assert_matches, values
from paddle import nn

import sparse_layers as sl
from sparse_layers.deploy import serving
from sparse_layers.deploy.kernels import tuning


@pytest.fixture(autouse=True)
def _any_model_is_tuned(kernels_win, monkeypatch):
    monkeypatch.setattr(tuning, "_MIN_WORK", 0)


def network():
    model = nn.Sequential(nn.Conv2D(3, 8, 3), nn.ReLU(), nn.Conv2D(8, 8, 3))
    return sl.sparsify(model, include="2"), paddle.randn([1, 3, 9, 9])


def with_times(monkeypatch, times):
    """`times` has each plan's milliseconds without and with oneDNN."""
    seconds = [{False: off / 1000, True: on / 1000} for off, on in times]
    monkeypatch.setattr(serving, "served_times", lambda models, example: seconds[: len(models)])


@pytest.mark.parametrize(
    ("times", "kernels", "onednn"),
    [
        ([(9, 8), (7, 5), (6, 6)], ["dense", "sparse"], True),
        ([(9, 8), (7, 5), (4, 6)], ["sparse", "sparse"], False),
        ([(9, 8), (5.05, 5), (6, 6)], ["dense", "sparse"], False),
    ],
)
def test_the_fastest_plan_and_setting_are_chosen(times, kernels, onednn, monkeypatch):
    with_times(monkeypatch, times)
    model, x = network()

    fast = sl.accelerate(model, x)

    report = sl.report(fast)
    assert ([layer.kernel for layer in report.layers], report.onednn) == (kernels, onednn)
    assert f"config.{'enable' if onednn else 'disable'}_mkldnn()" in str(report).splitlines()[-1]
    assert_matches(fast(x), model(x))


def test_float32_is_never_slower_than_dense(monkeypatch):
    with_times(monkeypatch, [(9, 3), (7, 5), (6, 6)])

    with pytest.warns(sl.SparsityWarning, match="the copy is dense"):
        report = sl.report(sl.accelerate(*network()))

    assert report.layers[1].reason == "the whole model is faster without sparse kernels"
    assert report.onednn


def test_without_tuning_nothing_is_timed(monkeypatch):
    with_times(monkeypatch, [(9, 3), (7, 5), (6, 6)])

    report = sl.report(sl.accelerate(*network(), tune=False))

    assert (report.layers[1].kernel, report.serving) == ("sparse", None)


class Keyed(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.fc = nn.Embedding(9, 8), nn.Linear(8, 8)

    def forward(self, inputs, doubled, unused=None):
        y = self.fc(self.words(inputs["words"])) * inputs["gain"]
        return {"y": 2 * y if doubled else y, "name": "a"}


@pytest.mark.slow
def test_a_model_with_nested_arguments_is_timed_in_the_predictor():
    inputs = {"words": paddle.arange(6), "gain": paddle.randn([6, 1])}

    report = sl.report(
        sl.accelerate(Keyed(), {"inputs": inputs, "doubled": True}, precision="int8")
    )

    assert report.serving.startswith("serve with config.")


class Untraceable(nn.Layer):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def forward(self, x):
        return self.fc(paddle.to_tensor(values(x).cumsum(axis=1)))


def test_a_model_that_cannot_be_saved_is_still_accelerated():
    model, x = sl.sparsify(Untraceable()), paddle.randn([4, 8])

    fast = sl.accelerate(model, x)

    assert sl.report(fast).serving.startswith("not timed in the predictor: ")
    assert sl.report(fast).onednn is None
    assert_matches(fast(x), model(x))
