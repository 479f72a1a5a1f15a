"""Zeros that a model already has, whoever made them, last."""

import numpy as np
import paddle
import pytest
from helpers import MLP, mask_of, momentum, no_warning, prune_by_hand, train, values, warm_momentum
from paddle import nn

import sparse_layers as sl

SCHEDULES = [sl.Gradual(begin=2, end=8, every=2), sl.SRSTE(until=8), sl.RigL(until=8, every=2)]


def kept(model):
    return [mask_of(layer) for layer in (model.body, model.head)]


@pytest.mark.parametrize("sparsity", [0.05, 0.5, 0.9])
def test_existing_masks_exactly_the_zeros_and_they_last(sparsity, tmp_path):
    model = MLP()
    optimizer = warm_momentum(model)
    before = values(prune_by_hand(model, sparsity).body.weight)
    assert np.signbit(before[before == 0]).any()

    with no_warning():
        sl.sparsify(model, "existing", optimizer=optimizer)

    np.testing.assert_array_equal(values(model.body.weight), before)
    train(model, optimizer)
    np.testing.assert_array_equal(values(model.body.weight) != 0, before != 0)
    sl.save(model, tmp_path / "net")
    loaded = sl.load(MLP(), tmp_path / "net")
    np.testing.assert_array_equal(mask_of(loaded.body), before != 0)
    assert sl.report(model).ok
    assert sl.report(loaded).ok


@pytest.mark.parametrize(
    "pattern", [sl.NM(2, 4), sl.NM(1, 8), sl.Block(0.75, (2, 4)), sl.Unstructured(0.75)], ids=str
)
def test_existing_names_the_pattern(pattern):
    layer = sl.finalize(sl.sparsify(nn.Linear(64, 32), pattern))

    assert sl.report(sl.sparsify(layer, " Existing")).layers[0].pattern == str(pattern)


def test_existing_leaves_dense_and_zero_initialised_weights_alone():
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3)), nn.Conv2D(8, 8, 3, groups=8))
    prune_by_hand(model[0], 0.5), prune_by_hand(model[1], 0.005)
    model[2].weight.set_value(np.zeros((32, 32), "float32"))
    sl.finalize(sl.sparsify(model[3], 0.5, force=nn.Conv2D))

    layers = sl.report(sl.sparsify(model, "existing")).layers

    assert [layer.valid for layer in layers] == [True, None, None, True]
    assert layers[1].reason == "under 1% zeros"
    assert layers[2].reason.startswith("all zeros")
    with pytest.raises(ValueError, match="prune nothing"):
        sl.sparsify(MLP(), "existing")


@pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("start", [0.3, 0.55, 0.9])
@pytest.mark.parametrize(
    "target",
    ["2:4", 0.75, sl.Unstructured(0.75, allocation="global"), sl.Block(0.5, (1, 4))],
    ids=str,
)
def test_a_schedule_is_never_denser_than_its_start_and_ends_at_its_pattern(
    schedule, masked, start, target
):
    model = sl.sparsify(MLP(), start) if masked else prune_by_hand(MLP(), start)
    began = sum(np.count_nonzero(values(layer.weight)) for layer in (model.body, model.head))
    optimizer = momentum(model)
    sl.sparsify(model, target, optimizer=optimizer, schedule=schedule)

    for _ in range(9):
        train(model, optimizer, steps=1)
        assert sum(mask.sum() for mask in kept(model)) <= began

    groups = np.concatenate([mask.T.reshape(-1, 4) for mask in kept(model)])
    if target == "2:4":
        assert groups.sum(axis=1).max() <= 2
    elif isinstance(target, sl.Block):
        assert groups.any(axis=1).mean() <= 0.5
    else:
        assert groups.mean() <= 0.25
    assert sl.report(model).ok


def test_gradual_revives_nothing_whatever_its_scores():
    model = prune_by_hand(MLP(), 0.5)
    before, optimizer = values(model.body.weight) != 0, momentum(model)
    smallest_first = lambda weight: 1 / (weight.abs() + 1)  # noqa: E731
    sl.sparsify(model, 0.75, optimizer=optimizer, method=smallest_first, schedule=SCHEDULES[0])

    train(model, optimizer, steps=8)

    assert not (mask_of(model.body) & ~before).any()
    assert mask_of(model.body).mean() == 0.25


@pytest.mark.parametrize("schedule", SCHEDULES[1:], ids=repr)
def test_a_resumed_run_stays_as_sparse_as_it_began(schedule):
    def started(model):
        optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
        return sl.sparsify(model, optimizer=optimizer, schedule=schedule), optimizer

    (model, optimizer), (again, other) = started(prune_by_hand(MLP(), 0.75)), started(MLP())
    train(model, optimizer)
    again.set_state_dict(model.state_dict())
    other.set_state_dict(optimizer.state_dict())

    train(again, other, steps=6)

    assert mask_of(again.body).mean() <= 0.25


def test_negative_zeros_are_packed_and_masked_on_load(tmp_path):
    model = prune_by_hand(MLP(), 0.75)

    sl.save(model, tmp_path / "net")

    np.testing.assert_array_equal(
        mask_of(sl.load(MLP(), tmp_path / "net").body), values(model.body.weight) != 0
    )


@pytest.mark.parametrize("pattern", ["2:4", sl.Unstructured(0.7, allocation="global")], ids=str)
@pytest.mark.parametrize("view", [lambda tensor: tensor, lambda tensor: tensor.detach()])
def test_rewinding_the_weights_keeps_the_live_masks(pattern, view):
    model, first = sl.sparsify(MLP(), pattern), MLP().state_dict()
    train(model, sl.decorate(momentum(model)))
    ticket = mask_of(model.body)

    with no_warning():
        model.set_state_dict({key: view(v) for key, v in model.state_dict().items()} | first)

    np.testing.assert_array_equal(mask_of(model.body), ticket)
    np.testing.assert_array_equal(values(model.body.weight), values(first["body.weight"]) * ticket)
    assert sl.report(model).ok
