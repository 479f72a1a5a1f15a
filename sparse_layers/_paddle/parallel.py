"""Access to the internals of DataParallel, fleet and the sharded optimizers."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor, distributed, nn

from .instances import WeakRegistry, callers, search_heap
from .optimizers import nested_optimizers
from .private import PrivateModule, is_instance_of

_FLEET, _FEATURE = "paddle.distributed.fleet", "distributed training"
_fleet_base = PrivateModule(f"{_FLEET}.meta_parallel.meta_parallel_base", _FEATURE)
_stage_1 = PrivateModule(
    f"{_FLEET}.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer", _FEATURE
)
_stage_2 = PrivateModule(f"{_FLEET}.meta_parallel.sharding.group_sharded_stage2", _FEATURE)
_stage_2_optimizer = PrivateModule(
    f"{_FLEET}.meta_parallel.sharding.group_sharded_optimizer_stage2", _FEATURE
)

# Fleet's layer classes, by name, so that pruning other layers still works if Paddle moves these.
LINEARS = (
    "ColumnParallelLinear",
    "RowParallelLinear",
    "ColumnSequenceParallelLinear",
    "RowSequenceParallelLinear",
)
EMBEDDING = "VocabParallelEmbedding"

# Each sharded optimizer, and the attribute that lists the model's own Parameters. The optimizer
# inside it gets this rank's share, as slices or fused buffers in some modes.
_PARAMETER_ATTRIBUTES = {
    "DygraphShardingOptimizer": "_origin_parameter_list",
    "DygraphShardingOptimizerV2": "_parameter_list",
    "GroupShardedOptimizerStage2": "_local_params",
}
_PLACEMENT_FLAGS = ("is_distributed", "split_axis", "no_sync", "expert")
_WRAPPER_NAMES = ("DataParallel", "MetaParallelBase", "GroupShardedStage2")
_wrappers: WeakRegistry[nn.Layer] = WeakRegistry()


def has_peers() -> bool:
    """Whether this process is one of several ranks in an initialised distributed run."""
    return distributed.is_initialized() and distributed.get_world_size() > 1


def is_wrapper(layer: nn.Layer) -> bool:
    """Whether `layer` is a DataParallel or fleet wrapper around a model.

    A wrapper keeps the model in `_layers`, and holds process groups that cannot be copied.
    """
    return isinstance(layer, paddle.DataParallel) or is_instance_of(layer, "MetaParallelBase")


def calling_wrappers() -> list[Any]:
    """Return the parallel wrappers that have led to this call, as one that is being built does."""
    return callers(*_WRAPPER_NAMES) if has_peers() else []


def note_calling_wrappers() -> None:
    """Remember any parallel wrapper that has led to this call."""
    for wrapper in calling_wrappers():
        _wrappers.add(wrapper)


def note_existing_wrappers(model: nn.Layer) -> None:
    """Remember the parallel wrappers that exist already. A layer has no link to its wrapper."""
    if has_peers():
        classes = paddle.DataParallel, _fleet_base.MetaParallelBase, _stage_2.GroupShardedStage2
        for layer in (*model.sublayers(include_self=True), *search_heap(*classes)):
            if isinstance(layer, classes):
                _wrappers.add(layer)


# Weights


def copy_placement(weight: Tensor, mask: Tensor) -> None:
    """Copy a weight's distribution flags to its mask, so that both broadcast to the same ranks."""
    flags = vars(weight)
    vars(mask).update({name: flags[name] for name in _PLACEMENT_FLAGS if name in flags})


def is_released_between_uses(weight: Tensor) -> bool:
    """Whether stage 3 sharding manages `weight`, and so frees its memory between uses."""
    return "fw_storage" in getattr(weight, "__dict__", ())


def is_copied_across_stages(layer: nn.Layer, parent: nn.Layer) -> bool:
    """Whether `layer` is the container of a pipeline's shared layers (`SharedLayerDesc`)."""
    return is_instance_of(parent, "PipelineLayer") and layer is parent.shared_layers


def replica_groups() -> dict[int, list[Any]]:
    """Map the id of each wrapped Parameter to the process groups that hold equal copies of it."""
    found: dict[int, list[Any]] = {}
    for wrapper in _wrappers.alive():
        for weight in wrapper.parameters():
            if not getattr(weight, "no_sync", False):
                groups = _replica_groups_of(wrapper, weight)
                found[id(weight)] = [g for g in groups if g is not None and g.nranks > 1]
    return found


def _replica_groups_of(wrapper: Any, weight: Tensor) -> list[Any]:
    """Return the process groups across which `wrapper` replicates `weight`. Some may be None."""
    if isinstance(wrapper, paddle.DataParallel):
        return [wrapper.group]
    if is_instance_of(wrapper, "GroupShardedStage2"):
        return [wrapper._group, wrapper._dp_group]
    topology = getattr(wrapper, "_hcg", None)
    if topology is None:
        return []
    return [
        None if weight.is_distributed else topology.get_model_parallel_group(),
        getattr(topology, "_sep_comm_group", None),
        topology.get_sharding_parallel_group(),
        topology.get_data_parallel_group(),
    ]


# Optimizers


def sharded_around(optimizer: Any, in_step: bool) -> list[Any]:
    """Return the sharded optimizers that have the same innermost optimizer as `optimizer`.

    An optimizer has no reference to its wrappers. In a training step they are among its callers,
    and at other times the heap is searched for them.
    """
    nested = nested_optimizers(optimizer)
    found = [one for one in nested if is_instance_of(one, *_PARAMETER_ATTRIBUTES)]
    if not found and in_step:
        found = callers(*_PARAMETER_ATTRIBUTES)
    elif not found:
        found = search_heap(
            _stage_1.DygraphShardingOptimizer,
            _stage_1.DygraphShardingOptimizerV2,
            _stage_2_optimizer.GroupShardedOptimizerStage2,
        )
    return [sharded for sharded in found if nested_optimizers(sharded)[-1] is nested[-1]]


def unsharded_parameters(sharded: Any) -> list[Tensor]:
    """Return the model's whole Parameters from a sharded optimizer, not only this rank's share."""
    return next(
        vars(sharded)[name]
        for cls, name in _PARAMETER_ATTRIBUTES.items()
        if is_instance_of(sharded, cls)
    )


def overlaps_forward(sharded: Any) -> bool:
    """Whether a sharded optimizer still receives updated weights during the next forward pass."""
    own = vars(sharded)
    return bool(own.get("_broadcast_overlap") or own.get("_all_gather_overlap_forward"))


def offloads(sharded: Any) -> bool:
    """Whether a sharded optimizer offloads its state and weight copies to the CPU."""
    return bool(vars(sharded).get("offload"))
