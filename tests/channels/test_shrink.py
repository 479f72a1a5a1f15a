"""`shrink` finds dead channels from zeros, whoever made them, and `export` runs it."""

import json

import numpy as np
import paddle
import pytest
from architectures import IMAGES, conv_block, noise
from channel_helpers import assert_shrinks, in_onnx_runtime, size_of, with_live_signal
from helpers import no_warning, snapshot, values
from paddle import nn
from paddle.static import InputSpec
from program_helpers import assert_same, called, exported, served

import sparse_layers as sl
from sparse_layers.cli import main

CALLS = [[noise(2, 3, 8, 8)], [noise(1, 3, 12, 10)]]
DEAD = [1, 2, 7, 12]


def two_convolutions(kernel=3):
    model = nn.Sequential(
        conv_block(3, 16, activation=nn.ReLU), nn.Conv2D(16, 4, kernel, padding=kernel // 2)
    )
    return with_live_signal(model, CALLS[0])


def zero(tensor, index):
    array = tensor.numpy()
    array[index] = 0
    tensor.set_value(array)


def shapes(model):
    return [own.shape for own in model.parameters() if own.ndim > 1]


def by_columns(model):
    zero(model[1].weight, np.s_[:, DEAD])


def by_scale_and_shift(model):
    zero(model[0][1].weight, DEAD)
    zero(model[0][1].bias, DEAD)


def by_filters(model):
    zero(model[0][0].weight, DEAD)


def by_scale(model):
    zero(model[0][1].weight, DEAD)


@pytest.mark.parametrize(
    ("prune", "kernel"), [(by_columns, 3), (by_scale_and_shift, 3), (by_filters, 1), (by_scale, 1)]
)
def test_another_tools_zeros_shrink_and_a_constant_channel_moves_into_the_bias(
    prune, kernel, tmp_path
):
    prune(model := two_convolutions(kernel))
    before = snapshot(model)

    small = assert_shrinks(model, IMAGES, CALLS, tmp_path, at_most=0.75)
    sl.export(model, tmp_path / "default" / "net", IMAGES)

    assert shapes(small) == [[12, 3, 3, 3], [4, 12, kernel, kernel]]
    assert shapes(sl.load_program(tmp_path / "default")) == shapes(small)
    assert snapshot(model) == before


def test_a_constant_channel_stays_before_padding_since_the_border_would_differ():
    by_scale(model := two_convolutions(kernel=3))

    with pytest.warns(sl.SparsityWarning, match="no channel is dead"):
        small = sl.shrink(model, IMAGES)

    assert size_of(small) == size_of(model)


def test_a_channel_that_is_silent_only_on_made_up_inputs_stays():
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))
    model[0].weight.set_value(-np.abs(values(model[0].weight)))
    zero(model[2].weight, DEAD)
    x = -np.abs(noise(5, 4))

    small = sl.shrink(model, [InputSpec([None, 4])])

    assert shapes(small) == [[4, 12], [12, 3]]
    assert_same(called(small, [x]), called(model, [x]))


def test_a_layer_of_zeros_keeps_one_channel():
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))
    zero(model[2].weight, np.s_[:])

    assert shapes(sl.shrink(model, example=noise(2, 4))) == [[4, 1], [1, 3]]


@pytest.mark.parametrize("pattern", ["2:4", sl.Block(0.5, (1, 4))], ids=str)
def test_dead_inputs_go_only_in_whole_groups_of_another_pattern(pattern):
    model = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 32))
    sl.finalize(sl.sparsify(model, pattern, include="2"))
    zero(model[2].weight, [8, 9, 10, 11, 21] if pattern == "2:4" else [8, 9, 10, 11])

    small = sl.shrink(model, example=noise(2, 4))

    expected = np.delete(values(model[2].weight), [8, 9, 10, 11], axis=0)
    assert np.array_equal(values(small.state_dict()["2.weight"]), expected)


def test_export_keeps_the_full_size_if_asked_or_if_no_channel_is_dead(tmp_path):
    model = sl.sparsify(two_convolutions(), sl.Channels(0.5), example=CALLS[0])

    with no_warning():
        sl.export(model, tmp_path / "whole" / "net", IMAGES, shrink=False)
        sl.export(sl.sparsify(two_convolutions(), 0.9), tmp_path / "sparse" / "net", IMAGES)

    for name in ("whole", "sparse"):
        assert shapes(sl.load_program(tmp_path / name)) == shapes(model)


class Looping(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 16), nn.Linear(16, 3)

    def forward(self, x):
        x = self.first(x)
        while x.abs().sum() < 100:
            x = x * 2
        return self.last(x)


def test_a_model_with_zeros_that_cannot_shrink_is_still_exported(tmp_path):
    zero((model := Looping()).last.weight, DEAD)

    with pytest.warns(sl.SparsityWarning, match="keeps its full size.*control flow"):
        sl.export(model, tmp_path / "net", [InputSpec([None, 4], name="x")])

    assert_same(served(tmp_path, {"x": noise(2, 4)}), called(model, [noise(2, 4)]))


def test_a_wrong_rewrite_is_caught(monkeypatch):
    by_filters(model := two_convolutions(kernel=3))
    monkeypatch.setattr("sparse_layers.channels.dead._takes_offset", lambda reader: True)

    with pytest.raises(RuntimeError, match='other results, after a "conv2d"'):
        sl.shrink(model, IMAGES)


class Named(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body, self.head = two_convolutions()

    def forward(self, image, gain):
        scores = self.head(self.body(image)) * gain
        return {"scores": scores, "summary": (scores.mean(), scores.max())}


@pytest.mark.usefixtures("kernels_win")
@pytest.mark.parametrize("precision", [None, pytest.param("int8", marks=pytest.mark.slow)])
def test_an_example_leaves_sizes_open_and_the_outputs_as_the_model_gives_them(precision):
    example = {"image": CALLS[0][0], "gain": np.float32([2])}
    model = sl.sparsify(Named(), sl.Channels(0.5), example=example)
    other = {"gain": paddle.to_tensor([3.0]), "image": paddle.to_tensor(CALLS[1][0])}

    if precision:
        small = sl.accelerate(
            model, example, precision=precision, keep_float32=model.body, tune=False
        )
    else:
        small = sl.shrink(model, example=example)

    rows = {layer.name: layer for layer in sl.report(small).layers}
    assert (rows["body.0"].shape, rows["head"].shape) == ((8, 3, 3, 3), (4, 8, 3, 3))
    assert (rows["body.0"].precision, rows["head"].precision) == (None, precision)
    actual, expected = small(**other), model(**other)
    paddle.utils.assert_same_structure(actual, expected)
    assert_same(*map(paddle.utils.flatten, (actual, expected)), 0.05 if precision else 1e-4)


def test_blocks_can_follow_on_the_shrunk_model():
    small = sl.shrink(sl.sparsify(two_convolutions(), "50% channels", example=CALLS[0]), IMAGES)

    sl.sparsify(small, sl.Block(0.5, (1, 4)), include="1")

    assert (values(getattr(small, "1").weight) == 0).mean() == 0.5


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model: sl.shrink(model), TypeError, "needs input_spec or example="),
        (lambda model: sl.shrink("net"), TypeError, "must be a paddle.nn.Layer"),
        (lambda model: sl.shrink(model, example=noise(2, 5)), ValueError, "the model failed on"),
        (lambda model: sl.SparseLinear(8, 8, pattern="50% channels"), ValueError, "several layers"),
    ],
)
def test_bad_calls_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(two_convolutions())


def test_the_report_counts_what_shrinking_leaves():
    model = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 4))
    sl.sparsify(model, sl.Channels(0.25), example=noise(1, 10))

    found = sl.report(model, noise(3, 10))

    assert found.shrinking.before == (32, 10 * 32 + 32 + 32 * 4 + 4, 3 * 14 * 32)
    assert found.shrinking.after == (24, 10 * 24 + 24 + 24 * 4 + 4, 3 * 14 * 24)
    assert [(w.inputs_kept, w.shrunk_shape) for w in found.layers] == [
        (None, (10, 24)),
        ((24, 32), (24, 4)),
    ]
    assert "keeps 24 of 32 inner channels; parameters go from 484 to 364 (75%)" in str(found)
    assert json.loads(json.dumps(found.to_dict()))["shrinking"]["after"]["channels"] == 24
    assert "report(model, example) shows" in str(sl.report(model))


def test_inspect_shows_the_channels_of_a_full_size_program(inspect, tmp_path):
    model = sl.sparsify(two_convolutions(), sl.Channels(0.5), example=CALLS[0])
    sl.export(model, tmp_path / "net", [InputSpec([None, 3, 8, 8])], shrink=False)

    _, found = inspect(tmp_path, "--shrunk")

    assert [weight["pattern"] for weight in found["weights"]].count("50% channels") == 1
    before, after = found["shrinking"].values()
    assert (before["channels"], after["channels"]) == (16, 8)
    assert before["multiply_adds"] == 2 * after["multiply_adds"] == 64 * 9 * 16 * (3 + 4)
    assert "--shrunk shows" in inspect(tmp_path, as_json=False)[1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sparse_layers.SparsityWarning")
@pytest.mark.parametrize("target", ["small", "small.onnx"])
def test_the_command_writes_a_smaller_standard_model(target, tmp_path, capsys):
    model = nn.Sequential(nn.Linear(6, 64), nn.Linear(64, 3))  # whose neurons six can stand for
    source, x = (
        exported(model, [InputSpec([None, 6], name="x")], tmp_path / "source"),
        noise(256, 6),
    )
    np.save(tmp_path / "x.npy", x)
    arguments = [
        source,
        tmp_path / target,
        "--pattern",
        "50% channels",
        "--data",
        tmp_path / "x.npy",
    ]

    assert main(["prune", *map(str, arguments)]) == 0

    assert "keeps 32 of 64 inner channels" in capsys.readouterr().out
    run = in_onnx_runtime if target.endswith("onnx") else served
    assert_same(run(tmp_path / target, {"x": x}), called(model, [x]), 0.02)
    assert main(["inspect", str(tmp_path / target)]) == 0
    assert "6x32" in capsys.readouterr().out
    assert main(["prune", *map(str, arguments)]) == 2
    assert "exists already" in capsys.readouterr().err


class Difference(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 4))

    def forward(self, first, second):
        return self.body(first - 2 * second)


def test_the_copy_is_called_and_exported_as_the_class_is(tmp_path):
    one, other = noise(2, 3, 4)
    example = {"second": other, "first": one}
    model = sl.sparsify(Difference(), sl.Channels(0.5), example=example)

    small = sl.shrink(model, example=example)

    expected = called(model, [one, other])
    assert_same(called(small, [one, other]), expected)
    sl.export(small, tmp_path / "net", [InputSpec([None, 4], name=name) for name in "ab"])
    assert_same(served(tmp_path, {"a": one, "b": other}), expected)


class Pooled(nn.Layer):
    """The positions meet the mask, so at a traced length they seem to fix its length."""

    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(20, 4), nn.Embedding(32, 4)
        self.body = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 4))

    def forward(self, ids, types=None, mask=None):
        x = self.body(self.words(ids) + self.positions(paddle.arange(ids.shape[1])))
        x = x * mask.reshape([mask.shape[0], mask.shape[1], 1]) * mask.unsqueeze(2)
        return x.sum(axis=1) / mask.shape[1]


def tokens(length):
    return {"ids": np.arange(2 * length).reshape(2, -1) % 20, "mask": noise(2, length)}


@pytest.mark.parametrize("example", [tokens(7), (tokens(7)["ids"], None, tokens(7)["mask"])])
def test_an_example_fixes_no_length_and_optional_arguments_stay(example, tmp_path):
    model, feed = sl.sparsify(Pooled(), sl.Channels(0.5), example=example), tokens(14)
    ids, mask = map(paddle.to_tensor, feed.values())

    small = sl.shrink(model, example=example)

    expected = [values(model(ids, mask=mask))]
    for outputs in (small(ids, None, mask), small(mask=mask, types=None, ids=ids)):
        assert_same([values(outputs)], expected)
    specs = [InputSpec([None, None], "int64", "ids"), None, InputSpec([None, None], name="mask")]
    sl.export(small, tmp_path / "net", specs)
    assert_same(served(tmp_path, feed), expected)
    with pytest.raises(TypeError, match="the model takes"):
        small(ids, ids, mask)


def test_a_size_that_the_trace_has_fixed_is_refused_if_it_changes():
    model = sl.sparsify(Pooled(), sl.Channels(0.5), example=tokens(7))
    small = sl.shrink(model, {name: paddle.to_tensor(x) for name, x in tokens(7).items()})

    with pytest.raises(ValueError, match=r"traced with the shape \[2, 7\]"):
        small(**{name: paddle.to_tensor(x) for name, x in tokens(14).items()})
