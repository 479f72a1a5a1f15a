import copy
import inspect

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
    train,
    values,
    warm_momentum,
    write_behind_masks,
)
from paddle import nn
from paddle.incubate.optimizer import LarsMomentumOptimizer, LookAhead, ModelAverage

import sparse_layers as sl

OPTIMIZERS = sorted(set(paddle.optimizer.__all__) - {"Optimizer"})


def update(model, optimizer, entry="step"):
    def closure():
        optimizer.clear_grad()
        loss = loss_of(model)
        loss.backward()
        return loss

    if isinstance(optimizer, paddle.optimizer.LBFGS):
        optimizer.step(closure)
    elif entry == "step":
        closure()
        optimizer.step()
    elif entry == "minimize":
        optimizer.minimize(closure())
    else:
        closure()
        optimizer._apply_optimize(None, None, [(p, p.grad) for p in model.parameters()])


def assert_each_update_is_masked(model, optimizer, entry="step"):
    for _ in range(4):
        before = values(model.body.weight)
        update(model, optimizer, entry)
        assert_stored_zeros(model)
        assert (values(model.body.weight) != before).any()


@pytest.mark.parametrize("warm", [False, True], ids=["fresh", "warm"])
@pytest.mark.parametrize(
    ("name", "entry"),
    [(n, e) for n in OPTIMIZERS for e in ("step", "minimize") if (n, e) != ("LBFGS", "minimize")],
)
def test_every_optimizer_keeps_the_zeros(name, entry, warm):
    model = MLP()
    options = {"max_iter": 3} if name == "LBFGS" else {}
    cls = getattr(paddle.optimizer, name)
    optimizer = cls(learning_rate=0.01, parameters=model.parameters(), **options)
    for _ in range(3 * warm):
        update(model, optimizer, entry)

    sl.sparsify(model, optimizer=optimizer)

    assert_each_update_is_masked(model, optimizer, entry)


def test_lbfgs_with_a_line_search_returns_its_loss_and_keeps_the_zeros():
    model = MLP()
    optimizer = paddle.optimizer.LBFGS(
        max_iter=2, line_search_fn="strong_wolfe", parameters=model.parameters()
    )
    update(model, optimizer)
    sl.sparsify(model, optimizer=optimizer)

    assert_each_update_is_masked(model, optimizer)
    assert float(optimizer.step(lambda: paddle.to_tensor(3.0))) == 3


def test_the_entry_point_that_sharding_uses_is_masked():
    model = MLP()
    optimizer = warm_momentum(model)

    sl.sparsify(model, optimizer=optimizer)

    assert_each_update_is_masked(model, optimizer, "_apply_optimize")


def test_training_matches_projected_momentum_in_numpy():
    layer, x = nn.Linear(8, 4, bias_attr=False), values(batch())
    optimizer = momentum(layer, weight_decay=0.1)
    sl.sparsify(layer, optimizer=optimizer)
    weight, mask, velocity = values(layer.weight), mask_of(layer), 0
    for _ in range(5):
        gradient = x.T @ (2 * (x @ weight - 1)) / 24
        velocity = 0.9 * velocity + gradient * mask + 0.1 * weight
        weight = weight - 0.05 * velocity

    train(layer, optimizer, steps=5)

    assert_close(layer.weight, weight)


@pytest.mark.parametrize("order", ["before", "after", "twice"])
def test_decorate_works_in_any_order_and_returns_the_optimizer(order):
    model = MLP()
    optimizer = warm_momentum(model)
    signature = inspect.signature(optimizer.minimize)

    if order != "after":
        assert sl.decorate(optimizer) is optimizer
    sl.sparsify(model)
    step = optimizer.step
    if order != "before":
        assert sl.decorate(optimizer) is optimizer

    assert type(optimizer) is paddle.optimizer.Momentum
    assert inspect.signature(optimizer.minimize) == signature
    assert order == "after" or optimizer.step is step
    assert_each_update_is_masked(model, optimizer)


@pytest.mark.parametrize(
    "options",
    [
        {"weight_decay": 0.1},
        {"weight_decay": paddle.regularizer.L1Decay(0.1)},
        {"grad_clip": nn.ClipGradByGlobalNorm(0.1)},
        {"grad_clip": nn.ClipGradByNorm(0.1)},
        {"grad_clip": nn.ClipGradByValue(max=0.5, min=0.1)},
        {"use_multi_tensor": True},
    ],
    ids=["L2", "L1", "global norm", "norm", "value above zero", "multi-tensor"],
)
def test_decay_and_clipping_keep_the_zeros(options):
    model = MLP()
    optimizer = momentum(model, **options)
    train(model, optimizer)

    sl.sparsify(model, optimizer=optimizer)

    assert_each_update_is_masked(model, optimizer)


def test_parameter_groups_are_masked_even_if_added_later():
    model = MLP()
    groups = [{"params": model.body.parameters(), "weight_decay": 0.1}]
    optimizer = sl.decorate(paddle.optimizer.AdamW(0.01, parameters=groups))
    optimizer._add_param_group({"params": model.head.parameters(), "learning_rate": 0.5})
    train(model, optimizer)

    sl.sparsify(model)

    assert_each_update_is_masked(model, optimizer)


def test_an_optimizer_masks_the_layers_that_it_covers_and_no_others():
    model = sl.sparsify(MLP())
    optimizer = sl.decorate(momentum(model.head))
    loss_of(model).backward()
    write_behind_masks(model)

    optimizer.step()

    assert_stored_zeros(model.head)
    assert values(model.body.weight).all()


def test_minimize_masks_parameters_that_only_the_call_names():
    model = sl.sparsify(MLP())
    optimizer = sl.decorate(momentum(model.head))
    loss = loss_of(model)
    loss.backward()
    write_behind_masks(model)

    optimizer.minimize(loss, parameters=model.parameters())

    assert_stored_zeros(model)


def test_accumulated_gradients_equal_those_of_one_large_batch():
    model = sl.sparsify(MLP())
    twin, x = copy.deepcopy(model), batch(12)
    optimizer = sl.decorate(momentum(model))

    for part in x.split(3):
        (loss_of(model, part) / 3).backward()
    optimizer.step()
    train(twin, momentum(twin), steps=1, x=x)

    assert_stored_zeros(model)
    assert_close(model.body.weight, values(twin.body.weight))


@pytest.mark.parametrize("hook_first", [True, False])
def test_a_hook_that_centralises_gradients_cannot_revive_weights(hook_first):
    model = MLP()
    steps = [
        lambda: model.body.weight.register_hook(lambda g: g - g.mean(axis=0, keepdim=True)),
        lambda: sl.sparsify(model),
    ]
    for step in steps if hook_first else reversed(steps):
        step()

    assert_each_update_is_masked(model, sl.decorate(momentum(model)))


def test_lookahead_cannot_pull_back_to_dense_slow_weights():
    model = MLP()
    optimizer = LookAhead(momentum(model), k=2)
    train(model, optimizer)

    sl.sparsify(model, optimizer=optimizer)

    assert_each_update_is_masked(model, optimizer)


def test_lars_keeps_the_zeros():
    model = MLP()
    optimizer = LarsMomentumOptimizer(1.0, 0.9, parameter_list=model.parameters())
    train(model, optimizer)

    sl.sparsify(model, optimizer=optimizer)

    assert_each_update_is_masked(model, optimizer)


def test_a_model_average_over_dense_steps_is_masked_in_forward():
    model = MLP()
    optimizer = sl.decorate(momentum(model))
    average = sl.decorate(ModelAverage(1.0, model.parameters(), 10, 10))
    for step in range(4):
        if step == 2:
            sl.sparsify(model)
        update(model, optimizer)
        average.step()

    with average.apply():
        assert values(model.body.weight).all()
        expected = mlp_reference(model, batch())
        assert_close(model(batch()), expected)

    assert_stored_zeros(model)


def test_an_update_that_raises_still_masks_and_so_does_the_next():
    class Failing(paddle.optimizer.Momentum):
        fail = False

        def step(self):
            super().step()
            if self.fail:
                raise RuntimeError("after the update")

    model = MLP()
    optimizer = Failing(0.05, parameters=model.parameters())
    train(model, optimizer)
    sl.sparsify(model, optimizer=optimizer)

    optimizer.fail = True
    with pytest.raises(RuntimeError, match="after the update"):
        update(model, optimizer)
    assert_stored_zeros(model)

    optimizer.fail = False
    assert_each_update_is_masked(model, optimizer)


def test_model_fit_trains_and_keeps_the_zeros():
    network = MLP()
    optimizer = warm_momentum(network)
    model = paddle.Model(sl.sparsify(network, optimizer=optimizer))
    model.prepare(optimizer, nn.MSELoss())
    data = paddle.io.TensorDataset([batch(32), paddle.zeros([32, 4])])
    before = model.evaluate(data, batch_size=32, verbose=0)["loss"]

    model.fit(data, batch_size=4, epochs=2, accumulate_grad_batches=2, verbose=0)

    assert_stored_zeros(network)
    assert np.less(model.evaluate(data, batch_size=32, verbose=0)["loss"], before)
