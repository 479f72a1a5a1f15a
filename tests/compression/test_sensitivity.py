"""`sensitivity` measures costs at the outputs, and `allocate` spends where they are least."""

import copy
from itertools import product

import numpy as np
import paddle
import pytest
from compression_helpers import Branches, correlated, error_of, mlp, zeros_in
from helpers import no_warning, small_cnn, snapshot
from hypothesis import given
from hypothesis import strategies as st
from paddle import nn

import sparse_layers as sl
from sparse_layers.compression.allocating import Option, upgrades
from sparse_layers.evaluation.divergence import Divergence

DATA = correlated(8)


def test_a_cost_is_the_change_in_the_models_outputs():
    model = Branches()
    before = snapshot(model)

    with no_warning():
        loud, quiet = sl.sensitivity(model, iter(DATA), samples=256).layers

    assert snapshot(model) == before
    assert loud.cost(0.7) > 1000 * quiet.cost(0.7)
    for layer in (loud, quiet):
        pruned = sl.sparsify(copy.deepcopy(model), 0.7, include=layer.name, data=DATA)
        # The measurement solves more roughly than `sparsify` does.
        assert 1 < layer.cost(0.7) / error_of(pruned, model, DATA) < 4


@pytest.mark.parametrize("pattern", [0.7, sl.Block(0.7, (1, 4)), sl.NM(2, 4), sl.NM(3, 8)], ids=str)
def test_an_allocation_reaches_its_total_and_beats_a_uniform_one(pattern):
    model = Branches()
    total = 1 - pattern.n / pattern.m if isinstance(pattern, sl.NM) else 0.7

    allocation = sl.sensitivity(model, DATA, pattern).allocate(total)

    allocated, uniform = (
        sl.sparsify(copy.deepcopy(model), each, data=DATA) for each in (allocation, pattern)
    )
    assert zeros_in(allocated) == pytest.approx(total, abs=0.003)
    fresh = correlated(4, seed=1)
    assert error_of(allocated, model, fresh) < 0.6 * error_of(uniform, model, fresh)


def test_an_allocation_covers_the_selected_layers_and_remembers_force():
    model, x = small_cnn()

    found = sl.sensitivity(model, [x, -x], force="0", exclude="9")
    sl.sparsify(model, found.allocate("95%"))

    sparsities = [layer.sparsity for layer in sl.report(model).layers]
    assert sparsities == pytest.approx([0.95, 0.95, 0.95, 0], abs=0.01)
    with pytest.raises(ValueError, match="no layer more than 95%"):
        found.allocate(0.97)


def test_a_bare_layer_can_be_allocated():
    layer = nn.Linear(32, 8)

    assert zeros_in(sl.sparsify(layer, sl.sensitivity(layer, DATA).allocate(0.25))) == 0.25


def test_a_layer_that_never_runs_is_named_and_left_dense():
    model = Branches()
    model.spare = nn.Linear(8, 8)

    with pytest.warns(sl.SparsityWarning, match=r'could not be measured.*\n.*"spare"'):
        assert list(sl.sensitivity(model, DATA).allocate(0.5)) == ["loud", "quiet"]


def test_a_model_that_returns_labels_is_measured_by_their_changes():
    class Labels(Branches):
        def forward(self, x):
            return paddle.argmax(super().forward(x / 10)["sum"][0], axis=1)

    loud, quiet = sl.sensitivity(Labels(), DATA, samples=256).layers

    assert loud.cost(0.9) > 10 * quiet.cost(0.9)


def test_the_table_and_the_plot_show_names_as_text(tmp_path):
    found = sl.sensitivity(nn.Sequential(("<b>$x$", mlp())), DATA, sl.Block(0.5, (1, 4)))

    found.plot(tmp_path / "costs.svg")

    assert str(found).splitlines()[1].split()[:3] == ["<b>$x$.0", "2.05", "k"]
    assert "70% blocks of 1x4" in str(found)
    assert "&lt;b&gt;$x$.0" in found._repr_html_()
    assert "&lt;b&gt;$x$.4" in (tmp_path / "costs.svg").read_text()


OPTIONS = st.lists(st.builds(Option, st.just(0), st.integers(-2, 9), st.integers(0, 9)), max_size=3)


@given(st.lists(OPTIONS, min_size=1, max_size=3))
def test_no_choice_saves_as_much_for_less_than_each_upgrade(layers):
    every = [np.sum(choice, axis=0) for choice in product(*([Option(), *own] for own in layers))]
    chosen = {}
    for key, option in upgrades(dict(enumerate(layers))):
        chosen[key] = option
        _, saving, cost = np.sum(list(chosen.values()), axis=0)

        assert cost == min(other[2] for other in every if other[1] >= saving)
    assert sum(option.saving for option in chosen.values()) == max(other[1] for other in every)


def test_costs_are_those_of_the_method_that_will_prune():
    model = mlp()
    model[2].weight.set_value(model[2].weight * (paddle.arange(64) < 16).astype("float32")[:, None])

    plain, weighed = (
        sl.sensitivity(model, DATA, include="0", method=method).layers[0].cost(0.7)
        for method in ("admm", " KFAC")
    )

    assert weighed < 0.3 * plain
    with pytest.raises(ValueError, match='method must be "admm" or "kfac"'):
        sl.sensitivity(model, DATA, method="wanda")


def test_probabilities_are_compared_by_the_logarithms_of_the_likeliest():
    logits = np.random.default_rng(0).normal(size=(2, 50, 20)).astype("float32")
    logs = logits - np.log(np.exp(logits).sum(2, keepdims=True))
    new, old = ([paddle.to_tensor(np.exp(each))] for each in logs)

    top = np.take_along_axis(logs, np.argsort(logs[1])[None, :, -5:], 2)

    expected = np.mean((top[0] - top[1]) ** 2) / top[1].var()
    assert float(Divergence([old])(new, old)) == pytest.approx(expected, rel=1e-3)
