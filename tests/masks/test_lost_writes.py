"""Merges and averages that masking would undo, or that would undo masking, are not silent."""

import copy
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from helpers import (
    MLP,
    assert_close,
    assert_stored_zeros,
    batch,
    loss_of,
    mask_of,
    mlp_reference,
    momentum,
    no_warning,
    train,
    values,
)
from paddle import nn

import sparse_layers as sl
from sparse_layers.integrations.inference import without_masks

MERGES = {
    "set_value": lambda weight, delta: weight.set_value(weight + delta),
    "add_": lambda weight, delta: weight.add_(delta),
    "copy_": lambda weight, delta: weight.copy_(weight + delta, False),
    "data": lambda weight, delta: setattr(weight, "data", weight + delta),
    "assign": lambda weight, delta: paddle.assign(weight + delta, weight),
}


def scheduled(schedule):
    model = MLP()
    optimizer = momentum(model)
    return sl.sparsify(model, 0.75, optimizer=optimizer, schedule=schedule), optimizer


@pytest.mark.parametrize(
    ("merge", "then"),
    [
        ("set_value", "nothing"),
        *((merge, "forward") for merge in ("add_", "copy_", "data")),
        *((merge, "finalize") for merge in ("add_", "assign")),
    ],
)
@pytest.mark.parametrize("has_run", [False, True])
def test_a_merge_that_is_pruned_again_warns(merge, then, has_run):
    model = sl.sparsify(MLP())
    actions = {"nothing": id, "forward": loss_of, "finalize": sl.finalize}
    if has_run:
        model(batch())

    def merge_and_go_on():
        with paddle.no_grad():
            MERGES[merge](model.body.weight, 0.02 * paddle.randn([8, 16]))
        actions[then](model)

    with pytest.warns(sl.SparsityWarning, match="call finalize"):
        merge_and_go_on()


@pytest.mark.parametrize("merge", MERGES)
def test_a_merge_through_the_mask_is_exact_and_quiet(merge):
    model = sl.sparsify(MLP())
    model(batch())
    delta = paddle.randn([8, 16]) * model.body.weight_mask.astype("float32")
    expected = values(model.body.weight) + values(delta)

    with no_warning(), paddle.no_grad():
        MERGES[merge](model.body.weight, delta)
        model(batch())

    assert_close(model.body.weight, expected)


def test_loading_warns_only_if_a_model_in_use_loses_values():
    model = sl.sparsify(MLP())
    with no_warning():
        model.set_state_dict(MLP().state_dict())
        model.body.weight.set_value(MLP().body.weight)
        train(model, sl.decorate(momentum(model)))
        model.set_state_dict(sl.finalize(sl.sparsify(MLP())).state_dict())
        model.set_state_dict(sl.sparsify(MLP(), 0.4).state_dict())

    with pytest.warns(sl.SparsityWarning, match="do not fit its pattern"):
        model.set_state_dict(MLP().state_dict())


@pytest.mark.parametrize("cast_back", [True, False])
@pytest.mark.parametrize(
    "schedule", [sl.Gradual(begin=1, end=6, every=1), sl.RigL(until=6, every=2)], ids=repr
)
def test_an_averaged_state_dict_warns_and_the_remedy_works(schedule, cast_back):
    model, optimizer = scheduled(schedule)
    average = {key: v.astype("float32").clone() for key, v in model.state_dict().items()}
    for _ in range(8):
        train(model, optimizer, steps=1)
        state = model.state_dict()
        average = {k: 0.8 * average[k] + 0.2 * v.astype("float32") for k, v in state.items()}
    masks = {key: v.clone() for key, v in state.items() if key.endswith("_mask")}

    with pytest.warns(sl.SparsityWarning, match="an EMA has averaged them"):
        model.set_state_dict(
            {k: v.astype(state[k].dtype) if cast_back else v for k, v in average.items()}
        )
    with no_warning():
        model.set_state_dict({**average, **masks})

    assert_stored_zeros(model, 0.75)


@pytest.mark.parametrize("use", [loss_of, sl.report, nn.Layer.state_dict])
def test_an_averaged_copy_warns_and_a_snapshot_does_not(use):
    model, optimizer = scheduled(sl.Gradual(begin=0, end=4, every=1))
    average, snapshot_copy = copy.deepcopy(model), copy.deepcopy(model)
    for _ in range(5):
        train(model, optimizer, steps=1)
        with paddle.no_grad():
            for own, other in zip(average.parameters(), model.parameters()):
                paddle.assign(0.9 * own + 0.1 * other, own)

    with pytest.warns(sl.SparsityWarning, match="have not followed the original's"):
        use(average)
    with no_warning():
        use(snapshot_copy)
    assert not sl.report(average).ok


@pytest.mark.parametrize("write", ["set_state_dict", "assign"])
@pytest.mark.parametrize(
    "schedule", [sl.Gradual(begin=2, end=6, every=1), sl.RigL(until=6, every=2)], ids=repr
)
def test_an_averaged_copy_that_takes_the_masks_is_quiet(schedule, write):
    model, optimizer = scheduled(schedule)
    average = copy.deepcopy(model)

    with no_warning():
        for _ in range(8):
            train(model, optimizer, steps=1)
            own, live = average.state_dict(), model.state_dict()
            new = {
                key: value.clone() if key.endswith("_mask") else 0.9 * own[key] + 0.1 * value
                for key, value in live.items()
            }
            if write == "set_state_dict":
                average.set_state_dict(new)
            else:
                for key, value in new.items():
                    kept = new.get(f"{key}_mask", paddle.ones_like(value)).astype(value.dtype)
                    paddle.assign((value * kept).detach(), own[key])
        loss_of(average)

    assert (mask_of(average.body) == mask_of(model.body)).all()
    assert "EMA" not in (sl.report(average).layers[0].reason or "")


def test_initialising_a_new_model_is_quiet():
    model = sl.sparsify(MLP())

    with no_warning(), paddle.no_grad():
        model.body.weight.normal_()
        model(batch())

    assert_stored_zeros(model, 0.5)


def test_a_mask_with_fractions_is_invalid_and_scales_nothing(tmp_path):
    model = sl.sparsify(MLP())
    model.to(dtype="float32")
    expected = mlp_reference(model, batch())
    fractions = mask_of(model.body) * np.random.uniform(0.2, 1, (8, 16)).astype("float32")
    paddle.assign(paddle.to_tensor(fractions), model.body.weight_mask)

    assert "an EMA has averaged its mask" in sl.report(model).layers[0].reason
    assert_close(paddle.jit.to_static(model, full_graph=True)(batch()), expected)


@pytest.mark.filterwarnings("ignore:no optimizer drives")
@pytest.mark.parametrize("has_idle_optimizer", [False, True])
@pytest.mark.parametrize(
    "schedule", [sl.Gradual(begin=0, end=2, every=1), sl.SRSTE(until=4)], ids=repr
)
def test_the_report_fails_a_schedule_that_nothing_drives(schedule, has_idle_optimizer):
    model = MLP()
    idle = momentum(model) if has_idle_optimizer else None
    sl.sparsify(model, 0.75, optimizer=idle, schedule=schedule)
    assert sl.report(model).ok == has_idle_optimizer

    for _ in range(3):
        model(batch()).sum().backward()
        model.clear_gradients()

    assert not sl.report(model).ok
    assert "decorated optimizer" in sl.report(model).layers[0].reason


def test_a_trainers_export_warns_of_a_merge_that_it_prunes_again():
    trainer = SimpleNamespace(model=sl.sparsify(MLP()))
    weight = trainer.model.parameters()[0]
    trainer.model(batch())
    with paddle.no_grad():
        MERGES["assign"](weight, paddle.ones_like(weight))

    warns = pytest.warns(sl.SparsityWarning, match="do not fit its pattern")
    with warns, without_masks(trainer, "model"):
        assert np.mean(trainer.model.parameters()[0].numpy() == 0) == 0.5
