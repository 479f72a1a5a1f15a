"""`accelerate`: what it converts, what it leaves, and what it reports."""

import copy
import json
import pickle

import numpy as np
import paddle
import pytest
from helpers import (
    MLP,
    ReadsChildWeight,
    assert_close,
    batch,
    mlp_reference,
    needs_paddle_3,
    snapshot,
    values,
    write_behind_masks,
)
from paddle import nn
from paddle.jit import to_static

import sparse_layers as sl
from sparse_layers.deploy.kernels import profile
from sparse_layers.evaluation import timing

pytestmark = pytest.mark.usefixtures("kernels_win")


def choices(fast):
    return {layer.name: layer.reason or layer.kernel for layer in sl.report(fast).layers}


def test_the_copy_is_masked_holds_no_dense_weight_and_leaves_the_model_alone():
    model = sl.sparsify(MLP())
    write_behind_masks(model)
    before = snapshot(model)

    fast = sl.accelerate(model, batch())

    assert snapshot(model) == before
    assert model.training and not fast.training  # noqa: PT018
    assert isinstance(fast, MLP)
    assert isinstance(fast.body, nn.Linear)
    assert {key.split(".")[1] for key in fast.state_dict()} == {"bias", "weight_packed"}
    assert_close(fast(batch(rows=31)), mlp_reference(model, batch(rows=31)))


def test_zeros_are_enough_without_masks():
    model = sl.finalize(sl.sparsify(MLP(), 0.8))

    fast = sl.accelerate(model, values(batch()).astype("float64"))

    assert choices(fast) == {"body": "sparse", "head": "sparse"}
    assert_close(fast(batch()), values(model(batch())))


def test_a_slower_kernel_is_not_used_and_the_report_shows_both_ratios(monkeypatch):
    ratios = iter([3.0, 0.8])
    monkeypatch.setattr(profile, "speedup", lambda *arguments: next(ratios))
    model = sl.sparsify(MLP())

    fast = sl.accelerate(model, batch())

    report = sl.report(fast)
    assert str(report).splitlines() == [
        "layer  shape  pattern  sparsity  speed-up  packed  status",
        "body   8x16   2:4         50.0%     3.00x   416 B  sparse kernel",
        "head   16x4   2:4         50.0%     0.80x   136 B  dense: the sparse kernel is no faster",
        "1 of 2 weights packed, all valid; 50.0% of 192 values are zero",
        "768 B of weights pack to 552 B",
    ]
    assert [e["speedup"] for e in json.loads(json.dumps(report.to_dict()))["layers"]] == [3, 0.8]
    assert_close(fast(batch()), mlp_reference(model, batch()))


def test_a_copy_that_stays_dense_warns(monkeypatch):
    monkeypatch.setattr(profile, "speedup", lambda *arguments: 1.0)

    with pytest.warns(UserWarning, match="no sparse kernel was faster"):
        fast = sl.accelerate(sl.sparsify(MLP()), batch())

    assert not sl.report(fast).ok


def test_the_speedup_weighs_each_shape_by_how_often_it_comes(monkeypatch):
    monkeypatch.undo()
    clock = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def costing(cost):
        return lambda x: clock.append(clock.pop() + cost(x.shape[0]))

    ratio = profile.speedup(costing(lambda rows: rows), costing(lambda rows: 2), {(1,): 3, (9,): 1})

    assert ratio == (3 * 1 + 9) / (3 * 2 + 2)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Mixed(nn.Layer):
    def __init__(self):
        super().__init__()
        self.plain, self.own, self.whole = sl.SparseLinear(8, 8), Doubled(8, 8), nn.Linear(8, 8)
        self.unused, self.read = nn.Linear(8, 8), nn.Linear(8, 8)
        self.wide, self.line = nn.Linear(8, 8), nn.Conv1D(8, 8, 1)
        self.wide.to(dtype="float64")

    def forward(self, x):
        x = self.read(self.whole(self.own(self.plain.forward(x)))) @ self.read.weight
        return self.line(self.wide(x.astype("float64")).astype("float32").unsqueeze(2))


def test_each_layer_that_stays_dense_has_its_reason():
    model = sl.sparsify(Mixed(), exclude="whole")

    fast = sl.accelerate(model, batch())

    assert choices(fast) == {
        "plain": "sparse",
        "own": "has a forward of its own",
        "whole": "under 40% zeros",
        "unused": "did not run on the example",
        "read": "the model reads its weight outside the layer",
        "wide": "only float32 has sparse kernels",
        "line": "only Linear and Conv2D have sparse kernels",
    }
    assert_close(fast(batch()), values(model(batch())))


def test_a_shared_weight_is_packed_once():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight

    fast = sl.accelerate(sl.sparsify(model), batch())

    assert fast[0].weight_packed is fast[1].weight_packed
    assert [layer.shared_with for layer in sl.report(fast).layers] == [("1.weight",)]
    assert_close(fast(batch()), values(model(batch())))


def test_a_weight_that_an_embedding_looks_up_stays_dense():
    model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    words = paddle.arange(8)

    fast = sl.accelerate(sl.sparsify(model, force="1"), words)

    assert choices(fast) == {"1": 'shared with layer "0" (Embedding)', "2": "sparse"}
    assert_close(fast(words), values(model(words)))


def test_a_users_hooks_still_run():
    model = sl.sparsify(MLP())
    model.head.register_forward_post_hook(lambda layer, inputs, output: output + 5)

    assert_close(sl.accelerate(model, batch())(batch()), mlp_reference(model, batch()) + 5)


@pytest.mark.parametrize("example", [lambda x: (x,), lambda x: [values(x)], lambda x: {"x": x}])
def test_an_example_may_be_arguments_or_keywords(example):
    assert sl.report(sl.accelerate(sl.sparsify(MLP()), example(batch()))).ok


@pytest.mark.parametrize("full_graph", [True, False])
def test_the_copy_runs_under_to_static(full_graph):
    model = sl.sparsify(MLP())

    fast = to_static(sl.accelerate(model, batch()), full_graph=full_graph)

    for rows in (6, 1, 40):
        assert_close(fast(batch(rows)), mlp_reference(model, batch(rows)))


class Decorated(MLP):
    @to_static(full_graph=True)
    def forward(self, x):
        return self.head(paddle.tanh(self.body(x)))


@pytest.mark.parametrize(
    "build",
    [
        lambda: to_static(MLP(), full_graph=True),
        lambda: to_static(MLP(), full_graph=False),
        Decorated,
    ],
)
def test_the_copy_of_a_traced_model_shares_no_program_with_it(build):
    model = sl.sparsify(build())
    model.eval()
    expected, kind = values(model(batch())), type(model.forward)

    fast = sl.accelerate(model, batch())
    model.head.bias.set_value(np.ones(4, "float32"))

    assert choices(fast) == {"body": "sparse", "head": "sparse"}
    assert_close(fast(batch()), expected)
    assert type(model.forward) is kind


def pickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("clone", [copy.deepcopy, pytest.param(pickled, marks=needs_paddle_3)])
def test_the_copy_can_be_copied(clone):
    model = sl.sparsify(MLP())

    other = clone(sl.accelerate(model, batch()))

    assert sl.report(other).ok
    assert_close(other(batch()), mlp_reference(model, batch()))


def test_large_outputs_keep_their_values_while_others_are_freed():
    model = sl.sparsify(nn.Linear(8, 64))
    inputs = [paddle.randn([200 + 10 * index, 8]) for index in range(30)]
    fast = sl.accelerate(model, inputs[0])

    kept = [(fast(x), fast(-x))[0] for x in inputs]

    assert choices(fast) == {"": "sparse"}
    for x, y in zip(inputs, kept):
        assert_close(y, values(x) @ values(model.weight) + values(model.bias))


def test_the_report_finds_a_damaged_packed_weight():
    fast = sl.accelerate(sl.sparsify(MLP()), batch())
    fast.head.weight_packed[-1] = 77

    assert choices(fast) == {"body": "sparse", "head": "the packed weight is damaged"}
    assert not sl.report(fast).ok


def test_reading_a_packed_weight_says_where_it_went():
    with pytest.raises(AttributeError, match="accelerate has packed"):
        _ = sl.accelerate(sl.sparsify(MLP()), batch()).body.weight


@pytest.mark.parametrize(
    ("build", "example", "message"),
    [
        (MLP, batch(), r"no layer to run on a sparse kernel: under 40% zeros \(2\)"),
        (lambda: sl.sparsify(ReadsChildWeight(), exclude="head"), batch(), "reads its weight"),
        (lambda: sl.accelerate(sl.sparsify(MLP()), batch()), batch(), "packed already"),
        (lambda: sl.sparsify(MLP()), (batch(), 3), r"failed on \(float32\[6, 8\], int\)"),
    ],
)
def test_a_call_that_cannot_succeed_says_why(build, example, message):
    model = build()
    before = snapshot(model)

    with pytest.raises(ValueError, match=message):
        sl.accelerate(model, example)
    assert snapshot(model) == before


class Reaching(nn.Layer):
    def __init__(self, reach):
        super().__init__()
        self.fc, self.reach = nn.Linear(8, 8), reach

    def forward(self, x):
        return self.fc(input=x) * self.reach(self.parameters())


@pytest.mark.parametrize("reach", [lambda found: found[0].abs().max(), lambda found: found[1].ndim])
def test_a_weight_that_is_reached_through_parameters_is_not_lost_in_silence(reach):
    with pytest.raises(ValueError, match=r"through parameters\(\)"):
        sl.accelerate(sl.sparsify(Reaching(reach)), batch())


def test_a_packed_layer_takes_its_keyword_and_refuses_what_is_no_tensor():
    model = sl.sparsify(Reaching(lambda found: 1))

    fast = sl.accelerate(model, batch())

    assert_close(fast(batch()), values(model(batch())))
    for wrong in (None, np.ones((2, 8), "float32")):
        with pytest.raises(TypeError, match="must be a tensor"):
            fast(wrong)
