"""An optimizer's parameters, state and wrappers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .instances import callers, search_heap

# `minimize` never calls `step`, and fleet's sharding calls neither.
UPDATE_METHODS = ("step", "minimize", "_apply_optimize")


def is_optimizer(candidate: object) -> bool:
    """Whether `candidate` has the `step` method and parameter list of a Paddle optimizer."""
    return callable(getattr(candidate, "step", None)) and hasattr(candidate, "_parameter_list")


def live_optimizers() -> list[Any]:
    """Return every complete optimizer of Paddle's on the heap."""
    return [
        own for own in search_heap(paddle.optimizer.Optimizer) if "_parameter_list" in vars(own)
    ]


def parameter_list(optimizer: Any) -> object:
    """Return the optimizer's raw `_parameter_list`: parameters, parameter groups or None."""
    return optimizer._parameter_list


def optimizer_parameters(optimizer: Any) -> list[Tensor]:
    """Return the parameters of all of an optimizer's groups. The list may contain duplicates."""
    # Groups added after construction appear only in `_param_groups`.
    entries = [*(optimizer._parameter_list or ()), *(getattr(optimizer, "_param_groups", ()) or ())]
    return [p for e in entries for p in (e["params"] if isinstance(e, Mapping) else [e])]


def named_for_update(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the parameters passed as arguments to `minimize` or `_apply_optimize`.

    These parameters need not belong to the optimizer. For any other method, the list is empty.
    """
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
    """Return `optimizer` and the optimizers that it wraps, from outermost to innermost."""
    own = vars(optimizer)
    for name in ("inner_optimizer", "_inner_opt", "_optim"):
        # Stage 3 sharding points an optimizer at itself.
        if own.get(name) not in (None, optimizer):
            return [optimizer, *nested_optimizers(own[name])]
    return [optimizer]


def master_weights(optimizer: Any) -> list[Mapping[str, Tensor]]:
    """Return the dicts of float32 master weights, by parameter name, of all nested optimizers."""
    tables = (vars(nested).get("_master_weights") for nested in nested_optimizers(optimizer))
    return [table for table in tables if table]


def pending_state(optimizer: Any) -> Mapping[str, Any]:
    """Return the state that `set_state_dict` loaded, which Paddle keeps for the first update."""
    return vars(optimizer).get("_accumulators_holder") or {}


def set_pending_state(optimizer: Any, state: dict[str, Any]) -> None:
    vars(optimizer)["_accumulators_holder"] = state


def untagged(entry: Any) -> Any:
    """Return a state dict entry with each `(name, array)` pair replaced by the array.

    `paddle.save` writes such pairs when a dict also holds text, and `paddle.Model.load` keeps them.
    """
    if isinstance(entry, dict):
        return {key: untagged(value) for key, value in entry.items()}
    is_pair = isinstance(entry, tuple) and list(map(type, entry)) == [str, np.ndarray]
    return entry[1] if is_pair else entry


def state_for(optimizer: Any, weight: Tensor, with_rates: bool = False) -> list[Tensor]:
    """Return an optimizer's moments and master copies for `weight` that have the weight's shape.

    Rprop's learning rate for each element, which must not be zeroed, is among them `with_rates`.
    """
    masters = [table[weight.name] for table in master_weights(optimizer) if weight.name in table]
    found = [
        by_name[tensor.name]
        for nested in nested_optimizers(optimizer)
        for kind, by_name in vars(nested).get("_accumulators", {}).items()
        for tensor in (weight, *masters)
        if tensor.name in by_name and (with_rates or "learning_rate" not in kind)
    ]
    return [tensor for tensor in (*found, *masters) if tensor.shape == weight.shape]


def reorder_pending_state(optimizer: Any, weight: Tensor, reorder: Callable[[Any], Any]) -> None:
    """Replace by `reorder(array)` each loaded moment of `weight` that awaits the first update."""
    pending = dict(pending_state(optimizer))  # the original may be the user's own
    for key, value in pending.items():
        is_own = str(key).startswith(f"{weight.name}_")
        if is_own and list(getattr(value, "shape", ())) == weight.shape:
            pending[key] = paddle.to_tensor(reorder(np.array(value)))
    set_pending_state(optimizer, pending)


def has_opaque_state(optimizer: Any) -> bool:
    """Whether an optimizer has state that is not in the shapes of its parameters."""
    if isinstance(optimizer, paddle.optimizer.LBFGS):
        return bool(optimizer.state)
    return bool(vars(optimizer).get("_accumulators", {}).get("y"))  # ASGD's earlier gradients


def _overflow_flags(optimizer: Any) -> list[Any]:
    """Return the `found_inf` flags that a GradScaler has set on the nested optimizers."""
    found = (
        vars(n).get("_auxiliary_vars", {}).get("found_inf") for n in nested_optimizers(optimizer)
    )
    return [flag for flag in found if flag is not None]


def was_skipped(optimizer: Any) -> bool:
    """Whether a GradScaler skipped the optimizer's last update because of an overflow.

    Paddle has already read that flag from the device.
    """
    return any(map(bool, _overflow_flags(optimizer)))


def running_loss_scale() -> Tensor | None:
    """Return the loss scale of the GradScaler that has called the optimizer, if one has."""
    scalers = callers("AmpScaler", "HybridParallelGradScaler")
    return next((scaler._scale for scaler in scalers if scaler.is_enable()), None)


def fit_settings(model: Any) -> tuple[Any, int, Any]:
    """Return a `paddle.Model`'s optimizer, its batches per update in `fit`, and its input specs."""
    return model._optimizer, model._accumulate, model._inputs
