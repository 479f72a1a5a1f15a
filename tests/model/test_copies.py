"""Calls that run a copy of the model reach neither the original nor the caller's example."""

import threading
from functools import partial

import paddle
import pytest
from helpers import assert_close, batch, snapshot, values
from paddle import nn
from paddle.static import InputSpec

import sparse_layers as sl
from sparse_layers.model.copies import inference_copy

pytestmark = pytest.mark.usefixtures("kernels_win")


class Cache:
    def __init__(self):
        self.rows, self.lock = [paddle.ones([1, 8])], threading.Lock()


class Net(nn.Layer):
    def __init__(self, link):
        super().__init__()
        self.fc, self.norm, self.drop = nn.Linear(8, 8), nn.BatchNorm1D(8), nn.Dropout(0.5)
        self.steps = [link(self)]

    def forward(self, x, cache=None):
        if cache is not None:
            cache.rows.append(x)
            assert len(cache.rows) == 2
        return self.steps[0](self.fc(x))


def through_a_method(net):
    norm = net.norm.forward
    return lambda x: norm(x)


def with_uncopyable_attributes(net):
    net.guard, net.helper = threading.Lock(), Cache()
    net.last = {"output": net.fc(batch()), "numbers": (n for n in range(3))}
    return net.norm.__call__


LINKS = {
    "self": lambda net: lambda x: net.drop(net.norm(x)),
    "a flag": lambda net: lambda x: x + 1 if net.training else x,
    "a default": lambda net: lambda x, layers=(net.norm, net.drop): layers[1](layers[0](x)),
    "a partial": lambda net: partial(lambda scale, x: scale * net.norm(x), 2.0),
    "a method": through_a_method,
    "uncopyable": with_uncopyable_attributes,
}


def exported(model, example, path):
    sl.export(model, path, [InputSpec([None, 8])])
    return paddle.jit.load(str(path))(batch())


CALLS = {
    "report": lambda model, example, path: sl.report(model, example) and None,
    "accelerate": lambda model, example, path: sl.accelerate(model, example)(batch()),
    "export": exported,
}


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("call", CALLS)
def test_the_copy_computes_the_eval_outputs_and_the_original_is_untouched(link, call, tmp_path):
    model = sl.sparsify(Net(LINKS[link]))
    before = snapshot(model)

    output = CALLS[call](model, batch(), tmp_path / "net")

    assert snapshot(model) == before
    model.eval()
    if output is not None:
        assert_close(output, values(model(batch())))


@pytest.mark.parametrize("link", LINKS)
def test_calibration_and_permutation_leave_the_statistics_alone(link):
    model = Net(LINKS[link])

    sl.permute_channels(model, batch())
    sl.sparsify(model, data=[batch(64)])

    assert not values(model.norm._mean).any()
    assert sl.report(model).layers[0].reconstruction_error > 0


def test_a_route_to_the_original_that_cannot_be_followed_raises():
    outside = Cache()
    model = sl.sparsify(Net(lambda net: lambda x: outside.net.norm(x)))
    outside.net, before = model, snapshot(model)

    with pytest.raises(ValueError, match="called the original's BatchNorm1D"):
        sl.report(model, batch())
    with pytest.raises(ValueError, match="called the original's BatchNorm1D"):
        sl.sparsify(model, 0.9, data=[batch()])

    assert snapshot(model) == before


def test_another_thread_may_run_the_original_meanwhile():
    outside, served = Cache(), []

    def serve(x):
        thread = threading.Thread(target=lambda: outside.log(outside.net.fc(batch())))
        thread.start(), thread.join()
        return x

    model = Net(lambda net: serve)
    outside.net, outside.log = model, served.append

    sl.report(model, batch())

    assert len(served) == 1


def test_the_callers_cache_is_not_appended_to():
    model, example = Net(LINKS["self"]), {"x": batch(64), "cache": Cache()}

    sl.sparsify(model, data=[example])
    sl.report(model, example)
    sl.accelerate(model, example)

    assert len(example["cache"].rows) == 1


def test_random_numbers_drawn_while_a_copy_runs_are_not_drawn_again():
    with inference_copy(sl.sparsify(nn.Linear(8, 8))):
        drawn = values(paddle.randn([4]))

    assert (values(paddle.randn([4])) != drawn).all()
