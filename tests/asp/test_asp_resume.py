"""Resuming with ASP's API, and agreeing with Paddle's ASP where that runs."""

import copy
import gc
import warnings

import numpy as np
import paddle
import pytest
from helpers import (
    MLP,
    assert_stored_zeros,
    mask_of,
    momentum,
    needs_paddle_2,
    snapshot,
    train,
    values,
)
from paddle import nn
from paddle.incubate import asp as original

import sparse_layers as sl
from sparse_layers import asp

pytestmark = pytest.mark.usefixtures("fresh_asp")


@pytest.fixture(autouse=True)
def _own_program():
    """Paddle's ASP files its masks under the default program, even in eager mode."""
    with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
        yield


def started(module=asp, new_model=MLP, cls=paddle.optimizer.Momentum):
    """A model and its optimizer, with the names that they would get in a new process."""
    paddle.utils.unique_name.switch()
    model = new_model()
    return model, module.decorate(cls(0.05, parameters=model.parameters()))


def train_thawed(model, optimizer, x=None):
    """Paddle's ASP freezes each masked weight at its first step. Undo that, to compare with it."""
    for _ in range(3):
        train(model, optimizer, steps=1, x=x)
        for parameter in model.parameters():
            parameter.stop_gradient = False


def saved(state, folder):
    paddle.save(state, str(folder / "state"))
    return paddle.load(str(folder / "state"))


def weights_alone(model):
    return {k: v.clone() for k, v in model.state_dict().items() if not k.endswith("_mask")}


def load_weights(resumed, model, prune, algorithm="mask_1d"):
    if prune == "before loading":
        asp.prune_model(resumed, mask_algo=algorithm)
    resumed.set_state_dict(weights_alone(model))
    if prune == "after loading":
        asp.prune_model(resumed, mask_algo=algorithm)


@pytest.mark.parametrize("writer", [asp, pytest.param(original, marks=needs_paddle_2)])
@pytest.mark.parametrize("order", ["weights first", "optimizer first", "pruned first"])
def test_an_optimizer_checkpoint_brings_its_masks(writer, order, tmp_path):
    model, optimizer = started(writer)
    train_thawed(model, optimizer)
    masks = writer.prune_model(model, 1, 4)
    train_thawed(model, optimizer)
    weights, state = saved(weights_alone(model), tmp_path), saved(optimizer.state_dict(), tmp_path)
    train_thawed(model, optimizer)

    resumed, resumed_optimizer = started()
    if order == "pruned first":
        asp.prune_model(resumed)
    loads = [(resumed, weights), (resumed_optimizer, state)]
    for target, source in reversed(loads) if order == "optimizer first" else loads:
        target.set_state_dict(source)

    assert (mask_of(resumed.body) == masks["linear_0.w_0"]).all()
    assert (values(state["linear_1.w_0.asp_mask"]) == masks["linear_1.w_0"]).all()
    assert [layer.pattern for layer in sl.report(resumed).layers] == ["3:4", "3:4"]
    train(resumed, resumed_optimizer)
    np.testing.assert_allclose(values(resumed.body.weight), values(model.body.weight), atol=1e-6)


def test_saved_masks_of_ones_mean_dense_and_arrays_load_too():
    model, optimizer = started()
    mask = np.tile(np.float32([1, 0, 0, 1]), (4, 4)).T

    optimizer.set_state_dict(
        {"linear_0.w_0.asp_mask": np.ones((8, 16)), "linear_1.w_0.asp_mask": mask}
    )
    train(model, optimizer)

    assert not hasattr(model.body, "weight_mask")
    assert ((values(model.head.weight) != 0) == mask).all()


def test_a_saved_mask_of_the_wrong_shape_changes_nothing():
    model, optimizer = started()
    before = snapshot(model)
    state = {"linear_0.w_0.asp_mask": np.eye(8, 16), "linear_1.w_0.asp_mask": np.eye(4)}

    with pytest.raises(ValueError, match=r'"linear_1.w_0.asp_mask".*\[16, 4\], got \[4, 4\]'):
        optimizer.set_state_dict(state)
    assert snapshot(model) == before


def three_alike():
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))


@pytest.mark.parametrize("built_before", [1, 5])
def test_masks_under_shifted_names_are_refused(built_before):
    model, optimizer = started(new_model=three_alike)
    asp.prune_model(model)
    paddle.utils.unique_name.switch()
    for _ in range(built_before):
        nn.Linear(1, 1)
    resumed = three_alike()
    resumed.set_state_dict(weights_alone(model))
    before = snapshot(resumed)

    with pytest.raises(ValueError, match=r'"linear_0.w_0.asp_mask", which fits no parameter'):
        asp.decorate(momentum(resumed)).set_state_dict(optimizer.state_dict())
    assert snapshot(resumed) == before


@pytest.mark.parametrize("prune", ["before loading", "after loading", "never"])
def test_masks_from_another_run_do_not_cut_into_loaded_weights(prune):
    (model, _), (other, other_optimizer), (resumed, optimizer) = (started() for _ in range(3))
    masks = asp.prune_model(model)
    asp.prune_model(other)
    load_weights(resumed, model, prune)

    with pytest.warns(UserWarning, match="from the same run"):
        optimizer.set_state_dict(other_optimizer.state_dict())
    train(resumed, optimizer)

    assert ((values(resumed.body.weight) != 0) == masks["linear_0.w_0"]).all()


def test_an_excluded_weight_takes_no_saved_mask():
    model, optimizer = started()
    asp.set_excluded_layers("body")

    optimizer.set_state_dict({"linear_0.w_0.asp_mask": np.eye(8, 16)})

    assert values(model.body.weight).all()


@pytest.fixture
def _thawed_afterwards():
    yield
    gc.unfreeze()


@pytest.mark.usefixtures("_thawed_afterwards")
def test_a_model_that_the_collector_hides_after_decorate_stays_sparse():
    model = sl.finalize(sl.sparsify(MLP()))
    optimizer = asp.decorate(momentum(model))
    gc.freeze()

    with pytest.warns(UserWarning, match="their zeros will be kept"):
        train(model, optimizer)

    assert (values(model.body.weight) == 0).mean() == 0.5


@pytest.mark.usefixtures("_thawed_afterwards")
def test_a_sparse_model_that_the_collector_hides_before_decorate_is_refused():
    model, dense = sl.finalize(sl.sparsify(MLP())), MLP()
    before = snapshot(model)
    gc.freeze()
    optimizer = asp.decorate(momentum(model))

    with pytest.raises(RuntimeError, match=r"before gc\.freeze"):
        train(model, optimizer)
    with pytest.raises(RuntimeError, match=r"before gc\.freeze"):
        optimizer.set_state_dict({f"{model.body.weight.name}.asp_mask": np.eye(8, 16)})

    assert snapshot(model) == before
    train(dense, asp.decorate(momentum(dense)))


@pytest.mark.parametrize("algorithm", ["mask_1d", "mask_2d_best"])
@pytest.mark.parametrize("prune", ["before loading", "after loading", "never"])
def test_a_resume_from_weights_alone_stays_sparse(prune, algorithm):
    model, _ = started()
    masks = asp.prune_model(model, mask_algo=algorithm)

    resumed, optimizer = started()
    load_weights(resumed, model, prune, algorithm)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(resumed, optimizer)

    assert sum("have no mask" in str(w.message) for w in caught) == (prune == "never")
    assert ((values(resumed.body.weight) != 0) == masks["linear_0.w_0"]).all()
    assert_stored_zeros(resumed)
    assert sl.report(resumed).ok


def test_other_zeros_and_excluded_layers_are_not_taken_for_masks():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(5)))
    sl.finalize(sl.sparsify(model, {"0": "2:4", "1": 0.5}))
    model[2].weight.set_value(np.eye(8, dtype="float32"))
    model[3].weight.set_value(np.zeros((8, 8), "float32"))
    model[4].weight.set_value(values(model[4].weight) * np.float32([[1], [1], [1], [0]] * 2))
    model[3].bias.set_value(np.ones(8, "float32"))
    asp.set_excluded_layers("0")

    train(model, asp.decorate(paddle.optimizer.SGD(0.1, parameters=model.parameters())))

    assert all(values(layer.weight).all() for layer in model)


def test_a_copy_of_model_and_optimizer_has_its_own_masks_in_its_state():
    model, optimizer = started()
    asp.prune_model(model)

    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    asp.prune_model(twin, 3, 4)
    train(twin, twin_optimizer)

    densities = [
        values(o.state_dict()[f"{m.body.weight.name}.asp_mask"]).mean()
        for m, o in ((model, optimizer), (twin, twin_optimizer))
    ]
    assert densities == [0.5, 0.25]


@needs_paddle_2
@pytest.mark.parametrize("cls", ["SGD", "Momentum", "AdamW"])
@pytest.mark.parametrize(("algorithm", "n"), [("mask_1d", 2), ("mask_1d", 3), ("mask_2d_best", 2)])
def test_masks_and_trained_weights_are_those_of_paddles_asp(algorithm, n, cls):
    def new_model():
        # Positive weights, for which Paddle's `mask_2d_best` is right.
        positive = {"weight_attr": nn.initializer.Uniform(0.01, 0.1)}
        convolutions = nn.Conv2D(3, 8, 3, **positive), nn.Conv2D(8, 4, 2, **positive)
        linears = (nn.Linear(a, b, **positive) for a, b in ((16, 12), (12, 8), (8, 4)))
        return nn.Sequential(*convolutions, nn.Flatten(), *linears)

    def run(module):
        paddle.seed(1)
        module.set_excluded_layers(["linear_1"])
        model, optimizer = started(module, new_model, getattr(paddle.optimizer, cls))
        masks = module.prune_model(model, n=n, mask_algo=algorithm)
        train_thawed(model, optimizer, x=paddle.randn([4, 3, 5, 5]))
        return masks, {parameter.name: values(parameter) for parameter in model.parameters()}

    for ours, theirs in zip(run(asp), run(original)):
        assert list(ours) == list(theirs)
        for name in ours:
            np.testing.assert_array_equal(ours[name], theirs[name], strict=True)


@pytest.mark.parametrize("module", [asp, pytest.param(original, marks=needs_paddle_2)])
def test_kept_weights_go_on_learning_after_the_first_step_unlike_paddles(module):
    model, optimizer = started(module)
    module.prune_model(model)
    train(model, optimizer, steps=1)
    before = values(model.body.weight)

    train(model, optimizer, steps=1)

    assert (values(model.body.weight) != before).mean() == (0.5 if module is asp else 0)
