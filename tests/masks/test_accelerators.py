"""What only a GPU or fleet does, as far as a CPU can stand in for it."""

import copy
from collections import Counter
from functools import partial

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
    needs_paddle_3,
    tensor_views,
    train,
    values,
)
from paddle import distributed, nn
from paddle.base import core
from paddle.distributed.fleet.utils import mix_precision_utils as mixed

import sparse_layers as sl
from sparse_layers.patterns import ranking

SCHEDULES = [None, sl.SRSTE(until=9, decay=0.3), sl.RigL(until=9, every=2)]


class Fused(paddle.autograd.PyLayer):
    """Adds the weight's gradient to `main_grad` itself, as fleet's fused accumulation does."""

    @staticmethod
    def forward(context, x, weight):
        context.x, context.weight = x, weight
        return x @ weight

    @staticmethod
    def backward(context, gradient):
        context.weight.main_grad.add_(context.x.T @ gradient)
        return gradient @ context.weight.T, None


def accumulate_and_step(model, optimizer, loss=loss_of):
    for _ in range(4):
        for seed in range(3):
            loss(model, batch(seed=seed)).backward()
        optimizer.step()
        optimizer.clear_grad()


@pytest.mark.parametrize("wrap_first", [True, False])
@pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)
def test_training_through_main_grad_equals_plain_training(schedule, wrap_first):
    plain = MLP()
    model, optimizer = copy.deepcopy(plain), momentum(plain)
    accumulate_and_step(sl.sparsify(plain, optimizer=optimizer, schedule=schedule), optimizer)
    if wrap_first:
        mixed.MixPrecisionLayer(model)
    sl.sparsify(model, schedule=schedule)
    optimizer = sl.decorate(mixed.MixPrecisionOptimizer(momentum(model)))

    accumulate_and_step(mixed.MixPrecisionLayer(model), optimizer)

    np.testing.assert_array_equal(mask_of(model.body), mask_of(plain.body))
    assert_close(model.body.weight, values(plain.body.weight))


def test_a_gradient_that_a_fused_kernel_accumulates_is_masked():
    layer, x = sl.sparsify(nn.Linear(8, 4)), batch()
    layer.weight.main_grad, x.stop_gradient = paddle.zeros([8, 4]), False

    for _ in range(2):
        Fused.apply(x, layer.weight).sum().backward()

    assert_close(layer.weight.main_grad, 2 * values(x).sum(axis=0)[:, None] * mask_of(layer))


def distributed_batch():
    if paddle.__version__.startswith("3.0."):
        pytest.skip("Paddle 3.0 needs a launcher for a distributed input, even with a dense model")
    mesh = distributed.ProcessMesh([0], dim_names=["dp"])
    return distributed.shard_tensor(batch(), mesh, [distributed.Shard(0)])


@needs_paddle_3
@pytest.mark.parametrize("schedule", [None, sl.Gradual(begin=0, end=3, every=1)], ids=repr)
def test_masks_hold_when_a_distributed_input_makes_the_weights_distributed(schedule, tmp_path):
    model = MLP()
    plain = copy.deepcopy(model)
    for net, x in ((model, distributed_batch()), (plain, batch())):
        optimizer = paddle.optimizer.AdamW(0.01, parameters=net.parameters())
        train(sl.sparsify(net, optimizer=optimizer, schedule=schedule), optimizer, steps=4, x=x)
    sl.save(model, tmp_path / "net")
    sl.export(model, tmp_path / "program", [batch()])

    assert model.body.weight.is_dist()
    assert_stored_zeros(model)
    assert sl.report(model).ok
    for result in (sl.load(MLP(), tmp_path / "net"), paddle.jit.load(str(tmp_path / "program"))):
        assert_close(result(batch()), mlp_reference(plain, batch()))


@needs_paddle_3
@pytest.mark.parametrize("schedule", SCHEDULES[1:], ids=repr)
def test_a_schedule_that_reads_gradients_refuses_distributed_tensors(schedule):
    model = MLP()
    optimizer = momentum(model)
    sl.sparsify(model, optimizer=optimizer, schedule=schedule)

    with pytest.raises(RuntimeError, match="as distributed tensors"):
        train(model, optimizer, x=distributed_batch())


@pytest.mark.skipif(not hasattr(core, "get_cublas_switch"), reason="this build has no TF32 switch")
@pytest.mark.parametrize(
    "call",
    [
        lambda model: sl.sparsify(model, data=[batch()]),
        lambda model: sl.permute_channels(model, batch()),
    ],
)
def test_tf32_is_off_while_outputs_are_computed(call):
    model, seen = MLP(), set()
    switches = lambda: (core.get_cublas_switch(), core.get_cudnn_switch())  # noqa: E731
    model.head.register_forward_pre_hook(
        lambda *_: seen.add(switches()) if paddle.in_dynamic_mode() else None
    )

    before = switches()

    call(model)

    assert any(before)
    assert (seen, switches()) == ({(False, False)}, before)


@needs_paddle_3
@pytest.mark.parametrize("pattern", ["2:4", 0.9, sl.Block(0.8, (1, 4))], ids=str)
def test_an_srste_update_is_one_batch_with_no_sync(pattern, monkeypatch):
    def counted(name, function):
        return lambda *args, **kwargs: calls.update([name]) or function(*args, **kwargs)

    calls = Counter()
    with tensor_views(False):
        layer = nn.Linear(1024, 1024)
        optimizer = momentum(layer)
        sl.sparsify(layer, pattern, optimizer=optimizer, schedule=SCHEDULES[1])
        layer(paddle.ones([1, 1024])).sum().backward()
        for name in ("numpy", "item", "tolist", "__bool__", "__float__", "__int__"):
            monkeypatch.setattr(paddle.Tensor, name, counted("sync", getattr(paddle.Tensor, name)))
        monkeypatch.setattr(paddle, "index_select", counted("column", paddle.index_select))
        optimizer.step()

    assert calls["sync"] == 0
    assert calls["column"] <= 4


@pytest.mark.parametrize("route", ["kthvalue", "radix", "sort", "radix on an accelerator"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_route_to_the_highest_scores_agrees_with_numpy(route, dtype, monkeypatch):
    scores = np.random.randint(-9, 9, 5000).astype(dtype) / 3
    monkeypatch.setattr(ranking, "batch_size", lambda tensor: 999)
    if route == "radix":
        monkeypatch.setattr(ranking, "_LONGEST_COPIED_ROW", 0)
    if route == "radix on an accelerator":  # which, unlike its stand-in, has views
        monkeypatch.setattr("sparse_layers._paddle.takes_cpu_paths", lambda tensor: False)

    for keep in (1, 1234, 2500, 4999):
        with tensor_views(route != "sort"):
            tensor = paddle.to_tensor(scores)
            mask = values(ranking.keep_highest(tensor.reshape([1, -1]), keep))[0]
            counts = ranking.split_highest(
                [partial(tensor.__getitem__, part) for part in (slice(2000), slice(2000, None))],
                keep,
            )

        assert set(np.flatnonzero(mask)) == set(np.argsort(-scores, kind="stable")[:keep])
        parts = np.split(scores, [2000])
        kept = np.concatenate([-np.sort(-part)[:n] for part, n in zip(parts, counts)])
        assert sorted(kept) == sorted(scores[mask])
