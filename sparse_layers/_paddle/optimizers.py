"""An optimizer's parameters, state and wrappers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .instances import live_instances

# `minimize` never calls `step`, and fleet's sharding calls neither.
UPDATE_METHODS = ("step", "minimize", "_apply_optimize")


def is_optimizer(candidate: object) -> bool:
    return callable(getattr(candidate, "step", None)) and hasattr(candidate, "_parameter_list")


def parameter_list(optimizer: Any) -> object:
    return optimizer._parameter_list


def optimizer_parameters(optimizer: Any) -> list[Tensor]:
    # Groups added after construction reach `_param_groups` alone.
    entries = [*(optimizer._parameter_list or ()), *(getattr(optimizer, "_param_groups", ()) or ())]
    return [p for e in entries for p in (e["params"] if isinstance(e, Mapping) else [e])]


def named_for_update(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Parameters that a call of an update method names; they need not be the optimizer's own."""
    keyword = {"minimize": "parameters", "_apply_optimize": "params_grads"}.get(method)
    if keyword is None:
        return []
    named = args[2] if len(args) > 2 else kwargs.get(keyword)
    if isinstance(named, Mapping):
        named = named.get("params")
    if not isinstance(named, (list, tuple)):
        return []
    return [item[0] if isinstance(item, (list, tuple)) else item for item in named]


def nested_optimizers(optimizer: Any) -> list[Any]:
    """`optimizer`, the one that it wraps, and so on inwards."""
    own = vars(optimizer)
    for name in ("inner_optimizer", "_inner_opt", "_optim"):
        # Stage 3 sharding points an optimizer at itself.
        if own.get(name) not in (None, optimizer):
            return [optimizer, *nested_optimizers(own[name])]
    return [optimizer]


def master_weights(optimizer: Any) -> list[Mapping[str, Tensor]]:
    """The float32 copies, by parameter name, in `optimizer` and the optimizers that it wraps."""
    tables = (vars(nested).get("_master_weights") for nested in nested_optimizers(optimizer))
    return [table for table in tables if table]


def pending_state(optimizer: Any) -> Mapping[str, Any]:
    """What `set_state_dict` was given, which Paddle keeps for the first update."""
    return vars(optimizer).get("_accumulators_holder") or {}


def untagged(entry: Any) -> Any:
    """An entry of a state dict, with arrays in place of `(name, array)` pairs.

    `paddle.save` writes those when a dict holds text too, and `paddle.Model.load` hands them on.
    """
    if isinstance(entry, dict):
        return {key: untagged(value) for key, value in entry.items()}
    is_pair = isinstance(entry, tuple) and list(map(type, entry)) == [str, np.ndarray]
    return entry[1] if is_pair else entry


def state_for(optimizer: Any, weight: Tensor) -> list[Tensor]:
    """The optimizer's moments and master copies of a weight, which have its shape."""
    masters = [table[weight.name] for table in master_weights(optimizer) if weight.name in table]
    found = [
        by_name[tensor.name]
        for nested in nested_optimizers(optimizer)
        for kind, by_name in vars(nested).get("_accumulators", {}).items()
        for tensor in (weight, *masters)
        # Rprop keeps a rate for each value, which would stay zero.
        if tensor.name in by_name and "learning_rate" not in kind
    ]
    return [tensor for tensor in (*found, *masters) if tensor.shape == weight.shape]


def _overflows(optimizer: Any) -> list[Any]:
    found = (
        vars(n).get("_auxiliary_vars", {}).get("found_inf") for n in nested_optimizers(optimizer)
    )
    return [flag for flag in found if flag is not None]


def is_scaled(optimizer: Any) -> bool:
    return bool(_overflows(optimizer))


def was_skipped(optimizer: Any) -> bool:
    """Whether a GradScaler had the last update skipped. Paddle has read that from the device."""
    return any(map(bool, _overflows(optimizer)))


def active_scaler() -> Any:
    """An optimizer has no link to its scaler."""
    return next((s for s in live_instances(paddle.amp.AmpScaler) if s.is_enable()), None)


def scale_of(scaler: Any) -> Tensor:
    return scaler._scale
