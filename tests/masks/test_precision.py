"""Dtypes and mixed precision, as far as a CPU runs them."""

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
    nm_reference,
    train,
    values,
    warm_momentum,
    working_scaler,
    write_behind_masks,
)
from paddle import nn

import sparse_layers as sl

needs_views = pytest.mark.skipif(
    not paddle.get_flags("FLAGS_use_stride_kernel")["FLAGS_use_stride_kernel"],
    reason="a GPU zeroes with `where`, which a CPU lacks in half precision",
)
HALVES = [pytest.param(dtype, marks=needs_views) for dtype in ("float16", "bfloat16")]


class Widening(nn.Linear):
    """Half-precision weights on a CPU, which has no half-precision matmul."""

    def forward(self, x):
        return paddle.matmul(x, self.weight.astype("float32"))


class MasterSGD(paddle.optimizer.SGD):
    """Updates Paddle's float32 master weights in Python; the kernels that do so need a GPU."""

    def _append_optimize_op(self, block, param_and_grad):
        weight, gradient = param_and_grad
        master = self._create_master_weight(weight)
        # The constant stands for any state that pushes on pruned places.
        master.subtract_(0.1 * gradient.astype("float32") + 0.01)
        paddle.assign(master.astype(weight.dtype), weight)


class PassThrough(paddle.incubate.LookAhead):
    """A wrapping optimizer, less the arithmetic that a CPU cannot do in half precision."""

    def step(self):
        self.inner_optimizer.step()


def half_layer(dtype):
    layer = Widening(8, 4, bias_attr=False)
    layer.to(dtype=dtype)
    return layer


@pytest.mark.parametrize("dtype", [*HALVES, "float64"])
@pytest.mark.parametrize("cast_first", [True, False])
def test_forward_and_gradients_are_masked_in_every_dtype(dtype, cast_first):
    layer = half_layer(dtype if cast_first else "float32")
    expected = nm_reference(values(layer.weight))
    sl.sparsify(layer)(batch())
    layer.to(dtype=dtype)
    masked = values(layer.weight)
    write_behind_masks(layer)

    output = layer(batch())
    output.sum().backward()

    assert layer.weight.dtype == getattr(paddle, dtype)
    assert_close(output, values(batch()) @ masked)
    np.testing.assert_array_equal(masked != 0, expected)
    np.testing.assert_array_equal(values(layer.weight.grad) != 0, expected)
    assert sl.report(layer).ok


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "pattern",
    [
        0.5,
        sl.Unstructured(0.5, allocation="global"),
        sl.NM(2, 4, transposable=True),
        sl.Block(0.5, (2, 2)),
    ],
    ids=str,
)
def test_every_pattern_takes_half_precision(dtype, pattern):
    assert_stored_zeros(sl.sparsify(half_layer(dtype), pattern))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("order", ["together", "decorate first", "decorate last", "wrapped"])
def test_master_weights_hold_zeros_after_sparsify_and_each_update(dtype, order):
    layer = half_layer(dtype)
    optimizer = MasterSGD(parameters=layer.parameters(), multi_precision=True)
    optimizer._create_master_weight(layer.weight)
    (master,) = optimizer.state_dict()["master_weights"].values()

    if order == "wrapped":
        optimizer = PassThrough(optimizer)
    if order == "decorate first":
        sl.decorate(optimizer)

    sl.sparsify(layer, optimizer=optimizer if order in ("together", "wrapped") else None)
    if order == "decorate last":
        sl.decorate(optimizer)

    for _ in range(3):
        np.testing.assert_array_equal(values(master) != 0, mask_of(layer))
        assert_stored_zeros(layer)
        train(layer, optimizer, steps=1)


@needs_views
def test_paddles_own_bfloat16_update_keeps_the_zeros_and_the_rest():
    layer = half_layer("bfloat16")
    optimizer = paddle.optimizer.SGD(0.1, parameters=layer.parameters())
    before = values(sl.sparsify(layer, optimizer=optimizer).weight)

    train(layer, optimizer)

    np.testing.assert_array_equal(values(layer.weight) != 0, mask_of(layer))
    assert (values(layer.weight) != before).any()


def test_a_model_cast_in_mid_training_goes_on_and_exchanges_checkpoints():
    model = sl.sparsify(MLP())
    train(model, sl.decorate(momentum(model)))

    model.to(device="cpu", dtype="float64")
    write_behind_masks(model)
    train(model, sl.decorate(momentum(model)), x=batch().astype("float64"))
    other = MLP()
    other.to(dtype="float64")
    sl.sparsify(other).set_state_dict(model.state_dict())

    assert_stored_zeros(model)
    np.testing.assert_array_equal(mask_of(other.body), mask_of(model.body))
    assert other.body.weight_mask.dtype == paddle.bool


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("entry", ["step", "minimize"])
def test_the_amp_recipe_keeps_the_zeros(level, dtype, entry):
    model = MLP()
    optimizer = warm_momentum(model)
    sl.sparsify(model, optimizer=optimizer)
    model, optimizer = paddle.amp.decorate(model, optimizer, level, dtype, master_weight=True)
    # Paddle turns a dynamic scaler off under bfloat16.
    scaler = working_scaler(use_dynamic_loss_scaling=dtype == "float16")
    for _ in range(3):
        before = values(model.body.weight)
        with paddle.amp.auto_cast(level=level, dtype=dtype):
            loss = loss_of(model)
            scaled = scaler.scale(loss)
        assert_close(scaled, 1024 * values(loss))
        scaled.backward()
        if entry == "step":
            scaler.step(optimizer)
            scaler.update()
        else:
            scaler.minimize(optimizer, scaled)
        optimizer.clear_grad()

        assert_stored_zeros(model)
        # The update happened, and with gradients that were unscaled again.
        assert 0 < np.abs(values(model.body.weight) - before).max() < 0.5


def test_a_skipped_update_changes_nothing():
    model = MLP()
    optimizer = warm_momentum(model)
    expected = mlp_reference(sl.sparsify(model, optimizer=optimizer), batch())
    (loss_of(model) * np.inf).backward()

    # GradScaler turns itself off on a CPU, so give its signal by hand.
    optimizer._set_auxiliary_var("found_inf", paddle.to_tensor([True]))
    optimizer.step()

    assert_stored_zeros(model)
    assert_close(model(batch()), expected)


def through_a_file(layer, other, folder):
    sl.save(other, folder / "other")
    sl.load(layer, folder / "other")


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("load", "decorate"),
    [
        (through_a_file, sl.decorate),
        (through_a_file, lambda optimizer: optimizer),
        (lambda layer, other, folder: layer.set_state_dict(other.state_dict()), sl.decorate),
    ],
)
def test_master_weights_follow_a_load(load, decorate, dtype, tmp_path):
    layer, other = (sl.sparsify(half_layer(dtype)) for _ in range(2))
    optimizer = decorate(MasterSGD(parameters=layer.parameters(), multi_precision=True))
    master = optimizer._create_master_weight(layer.weight)

    load(layer, other, tmp_path)
    (layer(batch()).sum() * 0).backward()
    optimizer.step()

    kept = mask_of(other)
    assert_close(values(master)[kept], values(other.weight)[kept] - 0.01)


@needs_views
def test_master_weights_keep_their_low_bits_through_a_load_of_the_same_values():
    layer = sl.sparsify(half_layer("bfloat16"))
    optimizer = sl.decorate(MasterSGD(parameters=layer.parameters(), multi_precision=True))
    master, kept = optimizer._create_master_weight(layer.weight), mask_of(layer)
    start = values(master)

    for _ in range(3):
        layer.set_state_dict(layer.state_dict())
        (layer(batch()).sum() * 0).backward()
        optimizer.step()

    assert_close(values(master)[kept], start[kept] - 0.03)
