"""`distill` recovers accuracy, keeps the masks, and never returns a worse model."""

import copy

import numpy as np
import paddle
import pytest
from architectures import CASES, noise
from compression_helpers import Branches, Text, correlated, error_of, mlp, sentences
from helpers import assert_stored_zeros, no_warning, snapshot, values
from paddle import nn

import sparse_layers as sl
from sparse_layers.compression.distillation import training

DATA, FRESH = correlated(24), correlated(4, seed=1)


def pruned(dense, pattern=0.6):
    return sl.sparsify(copy.deepcopy(dense), pattern)


def unevenly_scaled():
    """Channels that differ ten-thousandfold, and inputs with large means."""
    model, scales = mlp(), np.geomspace(0.01, 100, 64).astype("float32")
    model[0].weight.set_value(values(model[0].weight) * scales)
    model[0].bias.set_value(10 * scales)
    model[2].weight.set_value(values(model[2].weight) / scales[:, None])
    return model


@pytest.mark.parametrize("make", [mlp, Branches, lambda: nn.Sequential(mlp(), nn.Softmax())])
def test_most_of_the_error_goes_and_the_zeros_stay(make):
    dense = make()
    model, teacher = pruned(dense), snapshot(dense)
    before = error_of(model, dense, FRESH)

    with paddle.no_grad(), no_warning():
        assert sl.distill(model, dense, iter(DATA), epochs=2) is model

    assert error_of(model, dense, FRESH) < 0.4 * before
    assert_stored_zeros(model, 0.6)
    assert (snapshot(dense), model.training) == (teacher, True)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_it_improves_on_calibration_whatever_the_channels_scales():
    dense = unevenly_scaled()
    model = sl.sparsify(copy.deepcopy(dense), sl.Block(0.7, (1, 4)), data=DATA[:1])
    before = error_of(model, dense, FRESH)

    sl.distill(model, dense, DATA, epochs=3)

    assert error_of(model, dense, FRESH) < 0.8 * before


def test_gradients_pass_through_norms_and_an_lstm_in_eval_mode():
    dense, images = CASES["CRNN"].make(), np.split(noise(40, 3, 16, 32), 10)
    model = sl.sparsify(copy.deepcopy(dense), 0.7, include="backbone")
    dense.eval(), model.eval()
    before, statistics = error_of(model, dense, images), values(model.backbone[1][1]._mean)

    sl.distill(model, dense, images, epochs=3)

    assert error_of(model, dense, images) < 0.9 * before
    assert np.array_equal(values(model.backbone[1][1]._mean), statistics)


def test_padding_does_not_count():
    dense = Text()

    one, other = (sl.distill(pruned(dense), dense, sentences(8, word)) for word in (0, 1))

    assert snapshot(one) == snapshot(other) != snapshot(pruned(dense))


def test_training_that_diverges_leaves_the_model_alone(monkeypatch):
    monkeypatch.setattr(training.Distillation, "_first_rate", lambda *arguments: 1e9)
    dense = mlp()
    model = pruned(dense)
    before = snapshot(model)

    with pytest.warns(sl.SparsityWarning, match="could not improve"):
        sl.distill(model, dense, DATA)

    assert snapshot(model) == before


def test_ctrl_c_leaves_the_model_alone():
    dense, calls = mlp(), []
    model = pruned(dense)
    before = snapshot(model)

    def interrupt(*arguments):
        calls.append(1)
        if len(calls) == 20:
            raise KeyboardInterrupt

    dense.register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        sl.distill(model, dense, DATA)

    assert snapshot(model) == before


def test_mistakes_are_named():
    dense = mlp()
    model = pruned(dense)

    for arguments, message in [
        ((mlp(), dense, DATA), "no masks"),
        ((model, model, DATA), "deepcopy the teacher"),
        ((model, mlp(outputs=3), DATA), r"shapes \[\[32, 10\]\], and the teacher \[\[32, 3\]\]"),
        ((model, dense, DATA[:1]), "at least two batches"),
    ]:
        with pytest.raises(ValueError, match=message):
            sl.distill(*arguments)
