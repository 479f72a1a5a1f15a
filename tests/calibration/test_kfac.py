"""K-FAC spends a layer's non-zeros on the outputs that reach the model's own."""

import copy
from dataclasses import dataclass

import numpy as np
import paddle
import pytest
from helpers import no_warning, values
from paddle import nn

import sparse_layers as sl
from sparse_layers.calibration.fisher import measure_fishers
from sparse_layers.data.batches import read_batches
from sparse_layers.model.weights import list_layers, list_weights

DATA = list(np.random.default_rng(0).normal(size=(8, 512, 32)).astype("float32"))


def lopsided():
    """Two Linears, of which the second all but ignores half of its inputs."""
    model = nn.Sequential(nn.Linear(32, 16), nn.Identity(), nn.Linear(16, 64))
    model[2].weight.set_value(values(model[2].weight) * np.repeat([[1], [0.01]], 8, 0).astype("f"))
    return model


def pruned(model, method, include="0", pattern=0.5):
    return sl.sparsify(copy.deepcopy(model), pattern, include=include, data=DATA, method=method)


@pytest.mark.parametrize("pattern", [0.5, sl.Block(0.5, (1, 4))], ids=str)
def test_it_keeps_the_outputs_that_matter(pattern):
    model = lopsided()

    with no_warning():
        weighed, plain = (pruned(model, method, pattern=pattern) for method in ("kfac", "admm"))

    def error(sparse):
        change = values(sparse[0].weight) - values(model[0].weight)
        return np.square(change @ values(model[2].weight)).sum()

    kept = values(weighed[0].weight) != 0
    assert kept.mean() == 0.5
    assert kept[:, :8].mean() > 0.75
    assert error(weighed) < 0.2 * error(plain)


def test_the_factor_of_a_linear_model_is_that_of_the_weight_after_it():
    model = lopsided()
    weights, batches = list_weights(list_layers(model)), read_batches(DATA, model, None)

    (fisher,) = measure_fishers(model, weights, batches, lambda *progress: None).values()

    after = values(model[2].weight)
    expected = after @ after.T / np.square(after).sum(1).mean()
    scale = values(fisher.scale)[0]
    undamped = (values(fisher.matrix)[0] - 0.3 * np.eye(16)) / 0.7
    np.testing.assert_allclose(scale * undamped * scale.T, expected, atol=0.25)


def test_the_last_layer_is_fitted_as_without_it():
    model = lopsided()

    weighed, plain = (pruned(model, method, include="2") for method in ("kfac", "admm"))

    np.testing.assert_array_equal(values(weighed[2].weight), values(plain[2].weight))


def test_a_model_without_gradients_is_named_and_still_calibrated():
    class Detached(nn.Sequential):
        def forward(self, x):
            return paddle.argmax(super().forward(x), axis=1)

    model = Detached(*lopsided())

    with pytest.warns(sl.SparsityWarning, match="gives no gradients"):
        weighed = pruned(model, "kfac")

    plain = pruned(model, "admm")
    np.testing.assert_array_equal(values(weighed[0].weight), values(plain[0].weight))


class Wired(nn.Layer):
    """A body and two heads, which `wiring` connects."""

    def __init__(self, wiring):
        super().__init__()
        self.body, self.first, self.second = nn.Linear(32, 16), nn.Linear(16, 8), nn.Linear(16, 8)
        self.rnn, self.wiring = nn.LSTM(16, 16), wiring

    def forward(self, x):
        return self.wiring(self, self.body(x))


@dataclass
class Outputs:
    logits: paddle.Tensor


def with_factors(wiring, data=DATA):
    model = Wired(wiring)
    model.eval()
    weights, batches = list_weights(list_layers(model)), read_batches(data, model, None)
    return set(measure_fishers(model, weights, batches, lambda *progress: None))


@pytest.mark.parametrize(
    "wiring",
    [
        lambda model, h: (model.first(h), model.second(h)),
        lambda model, h: model.first(model.rnn(h.reshape([-1, 4, 16]))[0]),
        lambda model, h: Outputs(model.first(h)),
        lambda model, h: list(model.first(h)),
    ],
    ids=["two heads", "recurrent", "dataclass", "a tensor for each sample"],
)
def test_every_layer_but_the_heads_has_a_factor(wiring):
    with no_warning():
        assert with_factors(wiring, [DATA[0][:8], DATA[1][:4], DATA[2][:12]]) == {"body"}


def test_a_layer_that_no_gradient_reaches_is_named():
    with pytest.warns(sl.SparsityWarning, match='(?s)no finite gradient reaches.*"body"'):
        assert with_factors(lambda model, h: model.first(h.detach())) == set()


def test_a_batch_that_the_model_fails_on_is_an_error_and_no_warning():
    with no_warning(), pytest.raises(ValueError, match="fail"):
        with_factors(lambda model, h: model.first(h), [DATA[0], DATA[1][:, :5]])


@pytest.mark.parametrize(
    ("method", "options", "is_pruned"),
    [("kfac", {}, False), ("kfac", {"force": "1"}, True), ("admm", {}, True)],
)
def test_a_small_output_layer_stays_dense_unless_forced(method, options, is_pruned):
    model = nn.Sequential(nn.Linear(32, 16), nn.Linear(16, 1))

    sl.sparsify(model, method=method, data=DATA, **options)

    assert [bool((layer.weight == 0).any()) for layer in model] == [True, is_pruned]
