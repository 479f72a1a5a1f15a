"""A call that will not give the expected sparse model says so, and a sound one is quiet."""

import warnings
from functools import partial

import pytest
from helpers import MLP, batch, no_warning, snapshot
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
    model = nn.Sequential(block_with(method))
    before = snapshot(model)

    with pytest.raises(ValueError, match=rf'layer "0" \(Rep\): {method}\(\)'):
        prune(model)

    assert snapshot(model) == before


def test_branches_that_will_stay_unmerged_can_be_forced():
    model = sl.sparsify(nn.Sequential(block_with("rep")), force="0")

    assert sl.report(sl.sparsify(model, "existing")).sparsity == 0.5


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


def with_teacher():
    model = nn.Sequential(("student", MLP()), ("teacher", MLP()))
    for parameter in model.teacher.parameters():
        parameter.stop_gradient = True
    return model


@pytest.mark.parametrize(
    "prune",
    [
        sl.sparsify,
        asp.prune_model,
        partial(sl.sparsify, include=nn.Linear),
        partial(sl.sparsify, pattern={"*": sl.Unstructured(0.5, allocation="global")}),
        lambda model: sl.sparsify(model, data=[batch()], exclude="*.head"),
    ],
)
def test_a_frozen_teacher_stays_as_it_is(prune):
    model = with_teacher()
    model.forward = lambda x: model.student(x) - model.teacher(x)
    before = snapshot(model.teacher)[0]

    prune(model)

    assert snapshot(model.teacher)[0] == before
    assert sl.report(model.student).sparsity > 0.3
    assert "frozen" in sl.report(model.teacher).layers[0].reason


@pytest.mark.parametrize(
    "prune",
    [
        partial(sl.sparsify, force="teacher"),
        partial(sl.sparsify, include=["student", "teacher"]),
        partial(sl.sparsify, pattern={"teacher": "2:4", "student": 0.8}),
        lambda model: sl.sparsify(model.teacher),
    ],
)
def test_frozen_weights_that_are_named_are_pruned(prune):
    model = with_teacher()

    prune(model)

    assert sl.report(model.teacher).sparsity == 0.5


def test_a_warning_that_is_an_error_changes_nothing():
    model = nn.Sequential(nn.Linear(4, 4), nn.Conv2D(3, 8, 3))
    before = snapshot(model)

    with warnings.catch_warnings():
        warnings.simplefilter("error", sl.SparsityWarning)
        with pytest.raises(sl.SparsityWarning):
            sl.sparsify(model)

    assert snapshot(model) == before
