"""Eager forward and backward passes."""

import copy
from concurrent.futures import ThreadPoolExecutor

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
    needs_paddle_3,
    snapshot,
    tensor_views,
    train,
    values,
    warm_momentum,
    write_behind_masks,
)
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddle.quantization import QAT, QuantConfig
from paddle.quantization.quanters import FakeQuanterWithAbsMaxObserver

import sparse_layers as sl


def dense_twin(model):
    """An ordinary MLP with the same values."""
    twin = MLP()
    twin.set_state_dict({k: values(v) for k, v in model.state_dict().items() if "mask" not in k})
    return twin


def assert_gradients_are_the_dense_ones_masked(model, twin):
    for name in ("body", "head"):
        sparse, dense = getattr(model, name), getattr(twin, name)
        assert values(dense.weight.grad).all()
        assert_close(sparse.weight.grad, values(dense.weight.grad) * mask_of(sparse))
        assert_close(sparse.bias.grad, values(dense.bias.grad))


WRITES = {
    "assign a tensor": lambda w, new: paddle.assign(paddle.to_tensor(new), w),
    "assign an array": lambda w, new: paddle.assign(new, w),
    "copy_": lambda w, new: w.copy_(paddle.to_tensor(new), True),
    "raw set": lambda w, new: w.get_tensor().set(new, paddle.CPUPlace()),
    "initializer": lambda w, new: nn.initializer.Assign(new)(w),
    "vector_to_parameters": lambda w, new: nn.utils.vector_to_parameters(
        paddle.to_tensor(new.ravel()), [w]
    ),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("junk", [7, np.nan])
def test_writes_behind_the_mask_change_neither_output_nor_training(write, junk):
    model = sl.sparsify(MLP())
    train(model, sl.decorate(momentum(model)))
    expected, mask = mlp_reference(model, batch()), mask_of(model.body)

    with paddle.no_grad():
        write(model.body.weight, np.where(mask, values(model.body.weight), junk).astype("float32"))

    assert values(model.body.weight)[~mask].all()
    assert_close(model(batch()), expected)
    train(model, momentum(model))
    np.testing.assert_array_equal(values(model.body.weight) != 0, mask)


def test_assign_with_autograd_on_keeps_gradients_masked():
    model = sl.sparsify(MLP())

    paddle.assign(paddle.ones([8, 16]), model.body.weight)
    model.body.weight.stop_gradient = False
    train(model, momentum(model))

    assert_stored_zeros(model)


@pytest.mark.parametrize("mode", ["no_grad", "eval"])
def test_inference_is_masked(mode):
    model = sl.sparsify(MLP())
    write_behind_masks(model)
    expected = mlp_reference(model, batch())
    if mode == "eval":
        model.eval()

    with paddle.set_grad_enabled(mode != "no_grad"):
        assert_close(model(batch()), expected)


def test_a_layer_called_twice_before_backward_has_the_right_gradients():
    model = sl.sparsify(MLP())
    twin = dense_twin(model)

    for net in (model, twin):
        (loss_of(net, batch(seed=1)) + loss_of(net, batch(seed=2))).backward()

    assert_gradients_are_the_dense_ones_masked(model, twin)


def test_a_single_row_weight_can_be_called_twice():
    layer = sl.sparsify(nn.Conv1D(8, 1, 1))
    x = paddle.ones([1, 8, 1])

    (layer(x) + layer(x)).sum().backward()

    assert_close(layer.weight.grad, 2.0 * mask_of(layer))


@pytest.mark.parametrize("reentrant", [True, False])
def test_recompute_gives_the_same_gradients(reentrant):
    model = sl.sparsify(MLP())
    twin, x = dense_twin(model), batch()
    x.stop_gradient = False
    write_behind_masks(model)

    for net in (model, twin):
        y = recompute(net, x, preserve_rng_state=False, use_reentrant=reentrant)
        y.square().sum().backward()

    assert_gradients_are_the_dense_ones_masked(model, twin)


def test_a_gradient_penalty_has_masked_gradients():
    model = sl.sparsify(MLP())
    twin, x = dense_twin(model), batch()
    x.stop_gradient = False

    for net in (model, twin):
        loss = loss_of(net, x)
        (loss + paddle.grad(loss, x, create_graph=True)[0].square().sum()).backward()

    assert_gradients_are_the_dense_ones_masked(model, twin)


def test_masking_a_gradient_leaves_that_of_an_added_adapter_whole():
    layer = sl.sparsify(nn.Linear(8, 8))
    adapter = paddle.create_parameter([8, 8], "float32")

    for total in (lambda: layer.weight + adapter, lambda: adapter + layer.weight):
        paddle.matmul(paddle.ones([1, 8]), total().T).sum().backward()

    assert_close(adapter.grad, np.full((8, 8), 2.0))
    assert_close(layer.weight.grad, 2.0 * mask_of(layer))


def test_a_gradient_from_before_sparsify_is_masked():
    model = MLP()
    loss_of(model).backward()
    model.body.weight.main_grad = paddle.ones([8, 16])

    momentum(sl.sparsify(model)).step()

    np.testing.assert_array_equal(values(model.body.weight.main_grad), mask_of(model.body))
    assert_stored_zeros(model)


def test_bypassing_hooks_keeps_the_zeros_with_a_plain_optimizer():
    model = sl.sparsify(ReadsChildWeight())

    train(model, momentum(model))

    assert_stored_zeros(model)
    assert_close(model(batch()), mlp_reference(model, batch()))


def test_an_undecorated_warm_optimizer_cannot_change_the_forward_pass():
    model = MLP()
    optimizer = warm_momentum(model)
    train(sl.sparsify(model), optimizer)
    assert values(model.body.weight).all()

    expected = mlp_reference(model, batch())

    assert_close(model(batch()), expected)


def test_a_weight_frozen_during_sparsify_is_masked_once_thawed():
    model = ReadsChildWeight()
    model.body.weight.stop_gradient = True
    sl.sparsify(model)
    assert model.body.weight.stop_gradient
    frozen = values(model.body.weight)

    model.body.weight.stop_gradient = False
    train(model, momentum(model))

    assert (values(model.body.weight) != frozen).any()
    assert_stored_zeros(model)


def test_the_users_hooks_run_and_outlive_finalize():
    layer, calls = nn.Linear(8, 4), []
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0] * 2)
    sl.sparsify(layer)
    layer.register_forward_pre_hook(lambda own, _: calls.append(values(own.weight)))
    layer.register_forward_post_hook(lambda _, inputs, output: output + 1)
    masked = values(layer.weight)
    write_behind_masks(layer)

    assert_close(layer(batch()), 2 * values(batch()) @ masked + 1)
    assert_close(sl.finalize(layer)(batch()), 2 * values(batch()) @ masked + 1)
    np.testing.assert_array_equal(calls, [masked, masked])


def test_an_exception_inside_forward_leaves_no_trace():
    model = sl.sparsify(MLP())
    model(batch())
    before, weight = snapshot(model), model.body.weight

    with pytest.raises(ValueError, match="InvalidArgument"):
        model(paddle.ones([2, 5]))

    assert model.body.weight is weight
    assert snapshot(model) == before


def test_two_threads_can_run_inference():
    model = sl.sparsify(MLP())
    model.eval()
    write_behind_masks(model)
    device = paddle.base.framework._current_expected_place()
    inputs = [batch(seed=seed) for seed in range(200)]
    expected = [mlp_reference(model, x) for x in inputs]

    with ThreadPoolExecutor(2) as threads:
        outputs = list(threads.map(lambda x: values(model(x)), inputs))

    assert_close(np.array(outputs), expected)
    assert paddle.base.framework._current_expected_place() is device


@pytest.mark.parametrize("write", ["assign a tensor", "assign an array", "copy_", "raw set"])
def test_a_mask_overwritten_in_place_as_by_a_broadcast_takes_effect(write):
    layer = sl.sparsify(nn.Linear(8, 4))
    train(layer, sl.decorate(momentum(layer)))
    other = ~mask_of(layer)

    with paddle.no_grad():
        WRITES[write](layer.weight_mask, other)
        paddle.assign(paddle.ones([8, 4]), layer.weight)
    layer(batch())

    np.testing.assert_array_equal(values(layer.weight), other)


@pytest.mark.parametrize("route", ["traced", "forward method"])
def test_a_mask_overwritten_in_place_takes_effect_in_a_step_without_hooks(route):
    model = sl.sparsify(MLP())
    optimizer = sl.decorate(momentum(model))
    train(model, optimizer, steps=1)
    if route == "traced":
        model(batch())
        step = paddle.jit.to_static(nn.Sequential(model), full_graph=True)
    else:
        step = model.body.forward
    other = ~mask_of(model.body)

    paddle.assign(other, model.body.weight_mask)
    train(step, optimizer, steps=1)

    np.testing.assert_array_equal(values(model.body.weight) != 0, other)


@pytest.mark.parametrize(
    "replace",
    [
        lambda layer: setattr(layer, "weight", layer.create_parameter([8, 4])),
        lambda layer: delattr(layer, "weight"),
        nn.utils.weight_norm,
        lambda layer: setattr(layer, "weight_mask", paddle.ones([8, 4], "bool")),
        lambda layer: setattr(layer, "weight_mask", sl.SparseLinear(8, 4).weight_mask),
        lambda layer: delattr(layer, "weight_mask"),
    ],
    ids=["assignment", "deletion", "weight_norm", "new mask", "other's mask", "no mask"],
)
def test_a_masked_weight_and_its_mask_cannot_be_swapped_by_accident(replace):
    layer = copy.deepcopy(sl.sparsify(nn.Linear(8, 4)))
    before = snapshot(layer)

    with pytest.raises(RuntimeError, match="would lose its mask"):
        replace(layer)
    assert snapshot(layer) == before


def tied_late():
    model = MLP()
    model.body.weight = sl.sparsify(nn.Linear(8, 16)).weight
    return model


def quantized():
    quanter = FakeQuanterWithAbsMaxObserver()
    return QAT(QuantConfig(activation=quanter, weight=quanter)).quantize(sl.sparsify(MLP()))


@pytest.mark.parametrize("make", [tied_late, quantized])
def test_a_weight_moved_to_another_layer_keeps_its_zeros_and_can_be_masked_there(make):
    model = make()
    train(model, momentum(model))
    moved = values(model.body.weight)
    assert (moved == 0).mean() == 0.5
    assert not sl.report(model).ok
    assert "has the weight but not its mask" in sl.report(model).layers[0].reason

    twin = copy.deepcopy(sl.sparsify(model))

    np.testing.assert_array_equal(values(twin.body.weight), moved)
    write_behind_masks(twin)
    train(twin, momentum(twin))
    assert_stored_zeros(twin)
    assert sl.report(twin).ok


def test_the_zeroing_that_accelerators_use_trains_the_same():
    """With tensor views turned off, a CPU takes the same path as a GPU."""
    weights = []
    for views in (True, False):
        paddle.seed(0)
        with tensor_views(views):
            model = MLP()
            optimizer = warm_momentum(model)
            write_behind_masks(sl.sparsify(model, optimizer=optimizer))
            train(model, optimizer)
        assert_stored_zeros(model)
        weights.append(values(model.body.weight))

    assert_close(*weights)


@needs_paddle_3
def test_a_training_step_reads_no_tensor_from_python(monkeypatch):
    model = MLP()
    optimizer, x = momentum(model), batch()
    train(sl.sparsify(model, optimizer=optimizer), optimizer)

    with monkeypatch.context() as patch:
        for name in ("numpy", "item", "cpu", "tolist", "__bool__", "__float__", "__int__"):
            patch.setattr(paddle.Tensor, name, None)
        train(model, optimizer, x=x)

    assert_stored_zeros(model)
