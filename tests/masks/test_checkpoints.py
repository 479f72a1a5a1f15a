import copy
import pickle

import numpy as np
import paddle
import pytest
from helpers import (
    MLP,
    ReadsChildWeight,
    assert_close,
    assert_stored_zeros,
    batch,
    loss_of,
    mask_of,
    mlp_reference,
    momentum,
    nm_reference,
    run_python,
    snapshot,
    train,
    values,
    warm_momentum,
    write_behind_masks,
)
from hypothesis import given
from hypothesis import strategies as st
from paddle import nn

import sparse_layers as sl

GLOBAL = sl.Unstructured(0.7, allocation="global")
PATTERNS = [
    "2:4",
    "1:8",
    0.3,
    GLOBAL,
    sl.Unstructured(0.7, allocation="erk"),
    sl.NM(2, 4, transposable=True),
    sl.Block(0.5, (2, 4)),
]


needs_pickling = pytest.mark.skipif(
    "__reduce_ex__" not in vars(paddle.Tensor), reason="this Paddle cannot pickle any Parameter"
)


def state_of(model):
    return snapshot(model)[0]


def lopsided():
    """A dense model to which global allocation gives other shares than to a fresh one."""
    model = MLP()
    model.head.weight.set_value(values(model.head.weight) * 3)
    return model


def test_a_sparse_checkpoint_loads_into_the_dense_class(tmp_path):
    source, target = sl.sparsify(MLP()), MLP()
    paddle.save({"model": source.state_dict()}, str(tmp_path / "run.pdparams"))

    missing, extra = target.set_state_dict(paddle.load(str(tmp_path / "run.pdparams"))["model"])

    assert (missing, extra) == ([], ["body.weight_mask", "head.weight_mask"])
    assert_close(target(batch()), mlp_reference(source, batch()))


@given(st.sampled_from(PATTERNS), st.sampled_from(PATTERNS), st.booleans())
def test_a_checkpoints_own_masks_win_whatever_their_pattern(saved, present, as_arrays):
    source, target = sl.sparsify(lopsided(), saved), sl.sparsify(MLP(), present)
    target(batch())
    state = {k: values(v) if as_arrays else v for k, v in source.state_dict().items()}

    target.set_state_dict(state)

    assert state_of(target) == state_of(source)
    assert_close(target(batch()), mlp_reference(source, batch()))
    assert sl.report(target).ok


def test_a_kept_weight_that_is_zero_stays_kept_and_junk_behind_a_mask_is_dropped():
    source, target = sl.sparsify(MLP()), sl.sparsify(MLP())
    source.body.weight.set_value(np.zeros((8, 16), "float32"))
    expected = state_of(source)
    write_behind_masks(source)

    target.set_state_dict(source.state_dict())

    assert state_of(target) == expected


@pytest.mark.parametrize("pattern", PATTERNS, ids=str)
@pytest.mark.parametrize("prepare", [lambda model: model, copy.deepcopy], ids=["model", "copy"])
def test_a_dense_checkpoint_gets_the_masks_that_sparsify_would_give(pattern, prepare):
    source, target = lopsided(), prepare(sl.sparsify(MLP(), pattern))
    dense = state_of(source)

    target.set_state_dict(source.state_dict())

    assert state_of(source) == dense
    assert state_of(target) == state_of(sl.sparsify(source, pattern))


def test_a_dense_checkpoint_is_pruned_even_where_no_hook_runs():
    source, target = MLP(), sl.sparsify(ReadsChildWeight())

    target.set_state_dict(source.state_dict())

    assert_close(target(batch()), mlp_reference(sl.sparsify(source), batch()))


@pytest.mark.parametrize("pattern", PATTERNS, ids=str)
def test_a_finalized_checkpoint_keeps_all_its_non_zeros(pattern):
    source, target = sl.sparsify(lopsided(), pattern), sl.sparsify(MLP(), pattern)
    expected = state_of(source)

    target.set_state_dict(sl.finalize(source).state_dict())

    assert state_of(target) == expected


def test_sparsify_straight_after_a_load_ranks_the_loaded_values():
    source, target = MLP(), sl.sparsify(MLP())

    target.set_state_dict(source.state_dict())

    assert state_of(sl.sparsify(target, "3:4")) == state_of(sl.sparsify(source, "3:4"))


def test_set_value_keeps_a_mask_that_it_fits_and_replaces_one_that_it_does_not():
    layer = sl.sparsify(nn.Linear(8, 4))
    mask, dense = mask_of(layer), np.random.normal(size=(8, 4)).astype("float32")

    layer.weight.set_value(dense * mask * (dense > 0))
    np.testing.assert_array_equal(mask_of(layer), mask)

    layer.weight.set_value(dense)
    np.testing.assert_array_equal(values(layer.weight), dense * nm_reference(dense))


@pytest.mark.parametrize(
    ("saved", "present"), [(GLOBAL, GLOBAL), (0.9, "2:4"), ("1:4", 0.3)], ids=str
)
def test_set_value_after_a_resume_keeps_the_checkpoints_pattern(saved, present):
    source, target = sl.sparsify(lopsided(), saved), sl.sparsify(MLP(), present)
    target.set_state_dict(source.state_dict())

    target.head.weight.set_value(target.head.weight + 1e-7)

    np.testing.assert_array_equal(mask_of(target.head), mask_of(source.head))


def test_a_mask_set_after_training_cannot_bring_back_loaded_values():
    layer = sl.sparsify(nn.Linear(8, 4))
    layer.weight.set_value(paddle.ones([8, 4]))
    train(layer, momentum(layer))
    trained = values(layer.weight)

    layer.weight_mask.set_value(np.ones((8, 4)))

    np.testing.assert_array_equal(values(layer.weight), trained)


@pytest.mark.parametrize("name", ["weight", "weight_mask"])
def test_a_value_of_the_wrong_shape_changes_nothing(name):
    layer = sl.sparsify(nn.Linear(8, 4))
    before = snapshot(layer)

    with pytest.raises((AssertionError, ValueError), match="shape"):
        getattr(layer, name).set_value(np.ones((4, 8), "float32"))
    assert snapshot(layer) == before


def test_a_diverged_checkpoint_loads_whole_and_fails_the_report():
    source, target = MLP(), sl.sparsify(MLP())
    source.body.weight.set_value(np.full((8, 16), np.nan, "float32"))

    target.set_state_dict(source.state_dict())

    assert [entry.valid for entry in sl.report(target).layers] == [False, True]
    np.testing.assert_array_equal(mask_of(target.head), nm_reference(values(source.head.weight)))


def test_shared_weights_load_both_kinds_of_checkpoint():
    def tied():
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
        model[2].weight = model[0].weight
        return model

    source, target = tied(), sl.sparsify(tied(), GLOBAL)

    target.set_state_dict(source.state_dict())
    assert state_of(target) == state_of(sl.sparsify(copy.deepcopy(source), GLOBAL))

    target.set_state_dict(sl.sparsify(source, "3:4").state_dict())
    assert state_of(target) == state_of(source)


def test_paddle_model_saves_and_loads_both_kinds_of_checkpoint(tmp_path):
    source, target = MLP(), sl.sparsify(MLP(), "1:4")
    paddle.Model(source).save(str(tmp_path / "dense"))
    paddle.Model(sl.sparsify(source, "1:4")).save(str(tmp_path / "sparse"))

    paddle.Model(target).load(str(tmp_path / "dense"), skip_mismatch=True)
    assert state_of(target) == state_of(source)

    target = sl.sparsify(MLP())
    paddle.Model(target).load(str(tmp_path / "sparse"))
    assert state_of(target) == state_of(source)


@pytest.mark.slow
def test_a_run_resumed_in_a_new_process_equals_an_unbroken_one(tmp_path):
    # Optimizer state is keyed by Paddle's automatic names, which start again in a new process.
    with paddle.utils.unique_name.guard():
        model = MLP()
        optimizer = warm_momentum(model)
    train(sl.sparsify(model, optimizer=optimizer), optimizer)
    paddle.save(model.state_dict(), str(tmp_path / "model"))
    paddle.save(optimizer.state_dict(), str(tmp_path / "optimizer"))
    train(model, optimizer)
    script = """
import paddle, sparse_layers as sl
from helpers import MLP, momentum, train
model = sl.sparsify(MLP())
optimizer = sl.decorate(momentum(model))
model.set_state_dict(paddle.load("model"))
optimizer.set_state_dict(paddle.load("optimizer"))
train(model, optimizer)
paddle.save(model.state_dict(), "resumed")
"""

    run_python("-c", script, cwd=tmp_path)

    resumed = paddle.load(str(tmp_path / "resumed"))
    for key, tensor in model.state_dict().items():
        np.testing.assert_array_equal(values(resumed[key]), values(tensor))


@pytest.mark.parametrize("after_backward", [False, True])
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, pytest.param(lambda m: pickle.loads(pickle.dumps(m)), marks=needs_pickling)],
    ids=["deepcopy", "pickle"],
)
def test_a_copy_is_an_independent_sparse_model(duplicate, after_backward):
    model = sl.sparsify(MLP())
    if after_backward:
        loss_of(model).backward()
    before = snapshot(model)

    twin = duplicate(model)
    write_behind_masks(twin)
    assert_close(twin(batch()), mlp_reference(model, batch()))
    train(twin, momentum(twin))
    assert_stored_zeros(twin)
    assert state_of(twin) != state_of(model)
    assert_stored_zeros(sl.sparsify(twin, "1:4"), 0.75)
    sl.finalize(twin)

    assert snapshot(model) == before
    train(model, momentum(model))
    assert_stored_zeros(model)


def test_a_copied_parameter_is_an_ordinary_one():
    layer = sl.sparsify(nn.Linear(8, 4))
    before, weight = snapshot(layer), copy.deepcopy(layer.weight)

    weight.set_value(paddle.ones([8, 4]))

    assert values(weight).all()
    assert snapshot(layer) == before


def test_a_copy_of_model_and_optimizer_updates_only_the_copy():
    model = MLP()
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    before = snapshot(sl.sparsify(model, optimizer=optimizer))

    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    loss_of(twin).backward()
    write_behind_masks(twin)
    twin_optimizer.step()

    assert_stored_zeros(twin)
    assert snapshot(model) == before


def test_an_ema_copy_stays_sparse_with_the_same_masks():
    model = sl.sparsify(MLP())
    optimizer, ema = sl.decorate(momentum(model)), copy.deepcopy(model)
    expected = values(model.body.weight)
    for _ in range(3):
        train(model, optimizer, steps=1)
        expected = 0.9 * expected + 0.1 * values(model.body.weight)
        for average, current in zip(ema.state_dict().values(), model.state_dict().values()):
            average.set_value(0.9 * average.astype("float32") + 0.1 * current.astype("float32"))

    assert_close(ema.body.weight, expected)
    np.testing.assert_array_equal(mask_of(ema.body), mask_of(model.body))


@pytest.mark.parametrize("dtype", ["bool", "float16", "float32", "float64"])
def test_the_stored_form_of_a_mask_stays_readable(dtype):
    layer = sl.sparsify(nn.Linear(4, 1, bias_attr=False))
    stored = {
        "weight": np.array([[0], [0], [0], [3]], "float32"),
        "weight_mask": np.array([[0], [1], [0], [1]], dtype),
    }

    layer.set_state_dict(stored)

    assert mask_of(layer).ravel().tolist() == [False, True, False, True]
    assert values(layer.weight).ravel().tolist() == [0, 0, 0, 3]
