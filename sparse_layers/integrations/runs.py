"""What every integration asks about a training run: its settings, and how far it has pruned."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Any

from paddle import nn

from .._utils.arguments import as_keyword
from .._utils.tensors import count, nonzero
from ..config import BLOCK, final_keywords
from ..masks import Binding, ScheduleHooks, binding_of, schedules_of


def checked_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return `config`, or raise for any fault that shows before the run's length is known."""
    method = final_keywords(config).get("method", "magnitude")
    if not callable(method) and as_keyword(method) != "magnitude":
        raise ValueError(
            f'a trainer prunes by "magnitude" or a function, got method={method!r}; to calibrate, '
            'call sparsify with data= first, and train with the pattern "existing"'
        )
    return config


def block_in(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the checked `Sparsity:` block of a toolkit's configuration."""
    if BLOCK not in config:
        raise ValueError(
            f'the configuration has no "{BLOCK}:" block at its top level; add one, or use the '
            "toolkit's own class for a dense model"
        )
    return checked_config(config[BLOCK])


def bindings_in(model: nn.Layer) -> dict[str, Binding]:
    """Return the binding of each masked weight, by the weight's name."""
    return {name: found for name, own in model.named_parameters() if (found := binding_of(own))}


def running_schedules(model: nn.Layer) -> list[ScheduleHooks[Binding]]:
    """Return the model's schedules that may still change its masks."""
    return [runner for runner in schedules_of(bindings_in(model).values()) if runner.is_running]


def masked_share(model: nn.Layer) -> float:
    """Return the share of the masked weights' values that are pruned. This syncs the device."""
    masks = [binding.mask for binding in bindings_in(model).values()]
    total = sum(prod(mask.shape) for mask in masks)
    return 1 - sum(count(nonzero(mask)) for mask in masks) / total if total else 0.0


def progress_of(model: nn.Layer) -> str:
    """Return a line for a trainer's log, with the sparsity and any running schedule."""
    stages = "".join(f", under {runner}" for runner in running_schedules(model))
    return f"sparsity of the masked weights: {masked_share(model):.2%}{stages}"


def warn_if_unfinished(model: nn.Layer) -> None:
    """Warn if training has stopped before a schedule reached its target."""
    for runner in running_schedules(model):
        runner.warn_if_unfinished()
