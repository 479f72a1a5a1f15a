"""`LSTM`, `GRU` and `SimpleRNN` under `force=`."""

import copy

import numpy as np
import paddle
import pytest
from helpers import momentum, nm_reference, snapshot, values
from paddle import nn

import sparse_layers as sl

pytestmark = pytest.mark.parametrize("cls", [nn.LSTM, nn.GRU, nn.SimpleRNN])
X = np.random.default_rng(0).normal(size=(2, 5, 8)).astype("float32")


class Reader(nn.Layer):
    def __init__(self, cls, **options):
        super().__init__()
        self.rnn, self.head = cls(8, 8, 2, direction="bidirect", **options), nn.Linear(16, 64)

    def forward(self, x):
        return self.head(self.rnn(x)[0])


def recurrent_weights(model):
    return [own for own in model.rnn.parameters() if own.ndim == 2]


def run(model):
    return values(model(paddle.to_tensor(X)))


def train(model, optimizer, steps=3):
    for _ in range(steps):
        model(paddle.to_tensor(X)).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()


def pruned_in_numpy(model):
    reference = copy.deepcopy(model)
    for weight in recurrent_weights(reference):
        weight.set_value(values(weight) * nm_reference(values(weight), axis=1))
    return reference


def test_a_recurrent_layer_is_pruned_only_under_force(cls):
    model = Reader(cls)
    with pytest.raises(ValueError, match="recurrent layer; force= prunes it"):
        sl.sparsify(model, include="rnn")
    expected = run(pruned_in_numpy(model))

    sl.sparsify(model, include="rnn", force=cls)

    np.testing.assert_allclose(run(model), expected, atol=1e-6)
    assert sl.report(model, X).ok


def test_training_keeps_the_zeros(cls):
    model = Reader(cls)
    optimizer = momentum(model)
    train(model, optimizer)
    sl.sparsify(model, force="rnn", optimizer=optimizer)
    before = [values(weight) for weight in recurrent_weights(model)]

    train(model, optimizer)

    for old, weight in zip(before, recurrent_weights(model)):
        assert np.mean(old == 0) == 0.5
        np.testing.assert_array_equal(values(weight) == 0, old == 0)
        assert (values(weight) != old).any()


def test_a_saved_program_is_masked_whatever_was_written_behind_the_masks(cls, tmp_path):
    model = sl.sparsify(Reader(cls), force="rnn")
    model.eval()
    expected = run(model)
    for weight in recurrent_weights(model):
        paddle.assign(np.where(values(weight) == 0, 9, values(weight)).astype("float32"), weight)

    paddle.jit.save(model, str(tmp_path / "net"), [paddle.static.InputSpec([None, 5, 8])])

    np.testing.assert_allclose(run(paddle.jit.load(str(tmp_path / "net"))), expected, atol=1e-5)


def test_srste_masks_the_forward_pass_and_trains_the_pruned_values(cls):
    model = Reader(cls)
    expected, optimizer = run(pruned_in_numpy(model)), momentum(model)
    schedule, weight = sl.SRSTE(until=3, decay=0), model.rnn.weight_hh_l0
    sl.sparsify(model, include="rnn", force="rnn", optimizer=optimizer, schedule=schedule)
    np.testing.assert_allclose(run(model), expected, atol=1e-6)
    before = values(weight)

    train(model, optimizer, 1)
    assert np.mean(values(weight) != before) > 0.9
    train(model, optimizer, 2)

    assert np.mean(values(weight) == 0) == 0.5


def test_calibration_takes_a_recurrent_layer(cls):
    model = sl.sparsify(Reader(cls), force="rnn", data=[X])

    assert [np.mean(values(weight) == 0) for weight in recurrent_weights(model)] == [0.5] * 8


def test_a_copy_runs_on_its_own_weights_and_finalize_leaves_a_plain_layer(cls):
    model = Reader(cls)
    layers = snapshot(model)[1:]
    twin = copy.deepcopy(sl.sparsify(model, force="rnn"))
    expected = run(model)

    train(model, momentum(model))

    np.testing.assert_array_equal(run(twin), expected)
    assert snapshot(sl.finalize(model))[1:] == layers
