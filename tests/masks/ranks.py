"""What each process of `test_distributed` runs: `ranks.py MODE FOLDER`.

It pickles plain results by scenario, and leaves every assertion to the tests.
"""

import os
import pickle
import sys
import time
import traceback
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import paddle
from helpers import PADDLE_3, ROOT, values
from paddle import distributed, nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3

import sparse_layers as sl
from sparse_layers import asp

sys.path.insert(0, str(ROOT / "examples"))
from distributed import Bottleneck

MODE, FOLDER = sys.argv[1], Path(sys.argv[2])
RANK = distributed.get_rank()


def wrapped_model(model):
    return paddle.DataParallel(model) if MODE == "plain" else fleet.distributed_model(model)


def wrapped_optimizer(optimizer):
    return optimizer if MODE == "plain" else fleet.distributed_optimizer(optimizer)


def train(model, optimizer, steps=3):
    for _ in range(steps):
        images = paddle.randn([2, 4, 4, 16])
        images.stop_gradient = False
        nn.functional.mse_loss(model(images), images + 1).backward()
        optimizer.step()
        optimizer.clear_grad()


def outcome(model):
    layers = [layer for layer in model.sublayers() if hasattr(layer, "weight_mask")]
    return {
        "weights": [values(layer.weight) for layer in layers],
        "masks": [values(layer.weight_mask) for layer in layers],
        "ok": sl.report(model).ok,
    }


def own_random_function(weight, *_):
    mask = asp.create_mask(np.random.rand(*weight.T.shape)).T
    return (weight + RANK) * mask, mask


def prune_by_function(model):
    asp.add_supported_layer("conv2d", own_random_function)
    asp.prune_model(model)
    asp.add_supported_layer("conv2d")


PRUNERS = {
    "2:4": sl.sparsify,
    "asp": asp.prune_model,
    "global": lambda model: sl.sparsify(model, sl.Unstructured(0.7, allocation="global")),
    "own scores": lambda model: sl.sparsify(model, method=lambda w: paddle.rand(w.shape)),
    "own function": prune_by_function,
}


def trained(pruner, when, where):
    model = inner = Bottleneck()
    decorate = asp.decorate if pruner == "asp" else sl.decorate
    optimizer = paddle.optimizer.Momentum(0.1, parameters=model.parameters())
    if when == "before":
        PRUNERS[pruner](model)
    model = wrapped_model(model)
    if where == "inside":
        optimizer = wrapped_optimizer(decorate(optimizer))
    else:
        optimizer = decorate(wrapped_optimizer(optimizer))
    if when != "before":
        # Momentum from before pruning revives every weight that no update masks.
        train(model, optimizer)
        PRUNERS[pruner](inner if when == "after, unwrapped" else model)
    start = outcome(model)["weights"]
    train(model, optimizer)
    return outcome(model) | {"start": start}


def resumed():
    """A run that starts from an optimizer checkpoint of ASP's, and never prunes."""

    def started():
        with paddle.utils.unique_name.guard():
            model = Bottleneck()
            optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
        return wrapped_model(model), asp.decorate(wrapped_optimizer(optimizer))

    (model, optimizer), (again, again_optimizer) = started(), started()
    asp.prune_model(model)
    again_optimizer.set_state_dict(optimizer.state_dict())
    train(again, again_optimizer)
    return outcome(again) | {"saved": outcome(model)["masks"]}


def scheduled(schedule):
    model = wrapped_model(Bottleneck())
    optimizer = sl.decorate(paddle.optimizer.Momentum(0.1, parameters=model.parameters()))
    sl.sparsify(model, schedule=schedule)
    start = outcome(model)["masks"]
    try:
        train(model, sl.decorate(wrapped_optimizer(optimizer)), steps=4)
    except RuntimeError as error:
        return {"error": str(error)}
    return outcome(model) | {"start": start, "position": sl.report(model).layers[0].schedule}


def saved_before_wrapping():
    model = sl.sparsify(Bottleneck(), schedule=sl.SRSTE(until=4))
    model.state_dict()  # which sets each rank's own pruned values aside
    model = wrapped_model(model)
    optimizer = sl.decorate(paddle.optimizer.Momentum(0.1, parameters=model.parameters()))
    start = outcome(model)["masks"]
    train(model, wrapped_optimizer(optimizer), steps=4)
    return outcome(model) | {"start": start, "position": sl.report(model).layers[0].schedule}


def calibrated():
    model = wrapped_model(Bottleneck())
    found = outcome(sl.sparsify(model, data=[paddle.randn([2, 4, 4, 16])]))
    return found | {"all": [values(parameter) for parameter in model.parameters()]}


def channels(with_data):
    layers = nn.Conv2D(4, 32, 1), nn.BatchNorm2D(32), nn.ReLU(), nn.Conv2D(32, 4, 1)
    model, x = wrapped_model(nn.Sequential(*layers)), paddle.randn([4, 4, 4, 16])
    optimizer = sl.decorate(paddle.optimizer.Momentum(0.1, parameters=model.parameters()))
    how = {"data": [x]} if with_data else {"schedule": sl.Gradual(begin=0, end=3, every=1)}
    sl.sparsify(model, sl.Channels(0.5), example=x, **how)
    train(model, sl.decorate(wrapped_optimizer(optimizer)), steps=4)
    return outcome(model) | {
        "shapes": [own.shape for own in sl.shrink(model, example=x).parameters()]
    }


def local_expert():
    model = nn.Sequential(sl.SparseLinear(8, 8), sl.SparseLinear(8, 8))
    model[1].weight.no_sync = True
    own = outcome(model)
    return outcome(wrapped_model(model)) | {"own": own}


def tensor_parallel(when):
    model = nn.Sequential(
        meta_parallel.ColumnParallelLinear(8, 16, has_bias=True, gather_output=False),
        meta_parallel.RowParallelLinear(16, 8, input_is_parallel=True),
        nn.Linear(8, 8),
    )
    dense = [values(layer.weight) for layer in model]
    if when == "before":
        sl.sparsify(model)
    wrapped = wrapped_model(model)
    if when == "after":
        sl.sparsify(wrapped, method=lambda w: w.abs() if w.is_distributed else paddle.rand(w.shape))
    # The forward pass cannot run on a CPU, so the gradients come from the weights alone.
    optimizer = paddle.optimizer.Momentum(0.1, parameters=model.parameters())
    optimizer = sl.decorate(wrapped_optimizer(optimizer))
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return outcome(wrapped) | {"dense": dense}


def overlap_error(where):
    model = sl.sparsify(Bottleneck())
    inner = paddle.optimizer.Momentum(0.1, parameters=model.parameters())
    model, optimizer = wrapped_model(model), wrapped_optimizer(inner)
    sl.decorate(inner if where == "inside" else optimizer)
    train(model, optimizer)
    optimizer._inner_opt._broadcast_overlap = True
    before = outcome(model)["weights"]
    try:
        train(model, optimizer)
    except RuntimeError as error:
        return outcome(model) | {"error": str(error), "start": before}


def stage_3_errors():
    def error_of(call):
        try:
            call()
        except RuntimeError as error:
            return str(error)

    dense, sparse = nn.Linear(8, 8), sl.SparseLinear(8, 8)
    for model in (dense, sparse):
        optimizer = paddle.optimizer.SGD(parameters=model.parameters())
        GroupShardedStage3(model, optimizer, segment_size=0)
        sl.decorate(optimizer)
    return [error_of(lambda: sl.sparsify(dense)), error_of(lambda: sparse(paddle.ones([1, 8])))]


def pipeline_reasons():
    class OneStage(meta_parallel.PipelineLayer):
        def _synchronize_shared_weights(self):
            """Paddle's fails with one stage, and two stages need NCCL."""

    shared = meta_parallel.SharedLayerDesc("tied", nn.Linear, None, "weight", 8, 8)
    model = OneStage([shared, meta_parallel.LayerDesc(nn.Linear, 8, 8)], 1)
    return sorted(str(layer.reason) for layer in sl.report(sl.sparsify(model)).layers)


if MODE == "plain":
    distributed.init_parallel_env()
else:
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, f"{MODE}_degree": 2}
    fleet.init(is_collective=True, strategy=strategy)
paddle.seed(RANK)
np.random.seed(RANK)

scenarios = {}
if MODE == "mp":
    scenarios |= {when: partial(tensor_parallel, when) for when in ("before", "after")}
else:
    cases = product(PRUNERS, ["before", "after", "after, unwrapped"], ["inside", "outside"])
    scenarios |= {case: partial(trained, *case) for case in cases}
    scenarios |= {"resumed": resumed, "calibrated": calibrated, "saved": saved_before_wrapping}
    scenarios |= {("channels", flag): partial(channels, flag) for flag in (False, True)}
    schedules = [sl.Gradual(begin=0, end=3, every=1), sl.SRSTE(until=4), sl.RigL(until=5, every=2)]
    scenarios |= {type(schedule).__name__: partial(scheduled, schedule) for schedule in schedules}
# Paddle 2.6's DataParallel fails on any `no_sync` weight.
if MODE == "sharding" or (PADDLE_3 and MODE != "mp"):
    scenarios["expert"] = local_expert
if MODE == "sharding":
    scenarios |= {where: partial(overlap_error, where) for where in ("inside", "outside")}
# Only a GPU build can construct these, as 2.6.2 is here.
if MODE == "dp" and not PADDLE_3:
    scenarios |= {"pipeline": pipeline_reasons, "stage 3": stage_3_errors}

results = {}
for name, scenario in scenarios.items():
    try:
        results[name] = scenario()
    except Exception:
        results[name] = RuntimeError(traceback.format_exc())  # fails this scenario's test alone
(FOLDER / f"{RANK}.pickle").write_bytes(pickle.dumps(results))

# Paddle 2.6 can crash while Python shuts down, so leave without that, once the other rank is done.
if not PADDLE_3:
    while not (FOLDER / f"{1 - RANK}.pickle").exists():
        time.sleep(0.05)
    os._exit(0)
