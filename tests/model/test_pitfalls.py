"""A call that will not give the expected sparse model says so, and a sound one is quiet."""

import warnings
from functools import partial

import pytest
from helpers import MLP, no_warning, snapshot
from paddle import nn

import sparse_layers as sl
from sparse_layers import asp


def block_with(method, **attributes):
    def init(self):
        nn.Layer.__init__(self)
        self.wide, self.narrow = nn.Conv2D(8, 8, 3), nn.Conv2D(8, 8, 1)
        vars(self).update(attributes)

    return type("Rep", (nn.Layer,), {"__init__": init, method: lambda self: None})()


@pytest.mark.parametrize("prune", [sl.sparsify, asp.prune_model])
@pytest.mark.parametrize("method", ["rep", "re_parameterize", "convert_to_deploy"])
def test_parallel_branches_name_their_merging_method(method, prune):
    with pytest.warns(sl.SparsityWarning, match=rf'layer "0" \(Rep\): {method}\(\)'):
        prune(nn.Sequential(block_with(method)))


def test_merged_or_excluded_branches_are_quiet():
    merged = block_with("rep")
    del merged.narrow
    model = nn.Sequential(merged, block_with("rep", is_repped=True), block_with("rep"))

    with no_warning():
        sl.sparsify(model, exclude="2")


def test_a_method_that_takes_arguments_merges_no_branches():
    class Vae(nn.Sequential):
        def reparameterize(self, mean, log_variance):
            return mean + log_variance

    with no_warning():
        sl.sparsify(Vae(nn.Linear(8, 8), nn.Linear(8, 8)))


def test_a_model_that_stays_mostly_dense_warns_unless_that_was_asked_for():
    model = nn.Sequential(nn.Embedding(999, 16), nn.LSTM(16, 16), nn.Linear(16, 16))

    with pytest.warns(sl.SparsityWarning, match="89% of the model's weights, embeddings aside"):
        sl.sparsify(model)
    with no_warning():
        sl.sparsify(model, exclude=nn.LSTM)
        sl.sparsify(nn.Sequential(nn.Embedding(999, 16), nn.Linear(16, 16)))


def test_a_frozen_teacher_warns_unless_it_is_excluded_or_named():
    def pair():
        model = nn.Sequential(("student", MLP()), ("teacher", MLP()))
        for parameter in model.teacher.parameters():
            parameter.stop_gradient = True
        return model

    with pytest.warns(sl.SparsityWarning, match=r"(?s)frozen weights.*teacher\.body"):
        sl.sparsify(pair())
    with no_warning():
        sl.sparsify(pair(), exclude="teacher")
        sl.sparsify(pair(), force="teacher")
        sl.sparsify(pair().teacher)


@pytest.mark.parametrize("make", [partial(nn.Conv2D, 17, 1, 1), partial(nn.Linear, 17, 1)])
def test_a_frozen_table_of_constants_stays_dense_unless_forced(make):
    model = nn.Sequential(nn.Linear(8, 8), make(), make())
    model[1].weight.stop_gradient = True

    layers = sl.report(sl.sparsify(model)).layers

    assert [layer.valid for layer in layers] == [True, None, True]
    assert "table of constants; force=" in layers[1].reason
    assert sl.report(sl.sparsify(model, force="1")).layers[1].valid


def test_a_warning_that_is_an_error_changes_nothing():
    model = nn.Sequential(block_with("rep"))
    before = snapshot(model)

    with warnings.catch_warnings():
        warnings.simplefilter("error", sl.SparsityWarning)
        with pytest.raises(sl.SparsityWarning):
            sl.sparsify(model)

    assert snapshot(model) == before
