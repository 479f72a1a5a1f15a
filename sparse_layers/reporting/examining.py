"""`report`: checking a model's stored weights. Nothing here changes or repairs them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from heapq import merge
from math import prod
from typing import Any

from paddle import Tensor, nn

from .. import _paddle
from .._utils import bitmaps
from .._utils.tensors import count, dtype_name, is_finite, nonzero
from ..masks import Binding
from ..masks.hooks import bindings_of
from ..model.weights import NamedLayer, Weight, list_layers, list_weights
from ..patterns import NM, Pattern
from ..patterns.layout import Layout
from . import plots, tensor_cores
from .counting import LayerShapes
from .results import LayerReport, Report

_KEPT_WHOLE = "the pattern prunes none of this layer"
_CHOICES = "_sparse_layers_kernels"


@dataclass(frozen=True)
class KernelChoice:
    """What `accelerate` decided for a weight. A packed one also has a check that names damage."""

    entry: LayerReport
    check: Callable[[nn.Layer], str | None] | None
    layout: Layout | None

    def leave_on(self, layer: nn.Layer) -> None:
        vars(layer).setdefault(_CHOICES, {})[self.entry.weight] = self


def report(model: nn.Layer, example: Any = None) -> Report:
    """Measure every weight of `model`, and check the stored values against masks and patterns.

    Args:
        model: Any `paddle.nn.Layer`, sparse or not.
        example: What the model is called with: a tensor or array, a tuple or list of arguments, or
            a dict of keywords. With it, a copy of the model is run to count multiply-adds.

    Returns:
        A `Report`.

    Raises:
        TypeError: If `model` is not a layer.
        ValueError: If the model fails on the example.

    Example:
        >>> assert report(model).ok
    """
    named_layers = list_layers(model)
    order = {named: index for index, named in enumerate(named_layers)}
    calls = None if example is None else LayerShapes(model, example)
    found = []
    for weight in list_weights(named_layers):
        users = {use.owner.layer: use.layout for use in weight.uses}
        entry = _with_work(_with_choice(weight, _examine(weight)), calls, users)
        found.append((weight.main_use.owner, entry))
    # A packed weight is no parameter, and goes before the first weight that comes after it.
    entries = merge(found, _packed(named_layers, calls), key=lambda pair: order[pair[0]])
    return Report(tuple(entry for _, entry in entries))


def _with_work(
    entry: LayerReport, calls: LayerShapes | None, users: dict[nn.Layer, Layout | None]
) -> LayerReport:
    if calls is None:
        return entry
    counts = [calls.tokens(layer, layout) for layer, layout in users.items() if layout]
    if all(tokens is None for tokens in counts):
        return entry
    size, tokens = prod(entry.shape), sum(tokens or 0 for tokens in counts)
    zeros = round(entry.sparsity * size)
    return replace(entry, multiply_adds=size * tokens, multiply_adds_saved=zeros * tokens)


def _with_choice(weight: Weight, entry: LayerReport) -> LayerReport:
    choice = vars(weight.main_use.owner.layer).get(_CHOICES, {}).get(entry.weight)
    if choice is None or weight.binding:
        return entry
    then = choice.entry
    return replace(
        entry, pattern=then.pattern, reason=then.reason, kernel=then.kernel, speedup=then.speedup
    )


def _packed(
    named_layers: list[NamedLayer], calls: LayerShapes | None
) -> Iterator[tuple[NamedLayer, LayerReport]]:
    seen = set()
    for named in named_layers:
        for choice in vars(named.layer).get(_CHOICES, {}).values():
            if choice.check and id(choice) not in seen:
                seen.add(id(choice))
                fault = choice.check(named.layer)
                entry = replace(choice.entry, name=named.name, valid=not fault, reason=fault)
                yield named, _with_work(entry, calls, {named.layer: choice.layout})


def _examine(weight: Weight) -> LayerReport:
    use, tensor, binding = weight.main_use, weight.tensor, weight.binding
    size, sparsity = prod(tensor.shape), 0.0
    pattern = valid = None
    reason: str | None = weight.obstacle() or weight.recalled_reason() or "no mask"
    figures: dict[str, Any] = {}
    if size and _paddle.has_values(tensor):
        with _paddle.computing_on(tensor):
            support = nonzero(tensor)
            if binding and binding.keeps_pruned_values:
                support = support & nonzero(binding.mask)
            non_zeros = count(support)
            sparsity = (size - non_zeros) / size
            figures = _sizes(weight, non_zeros)
            if use.layout and non_zeros < size:
                figures |= _structure(
                    use.layout, use.layout.to_matrices(support), dtype_name(tensor)
                )
            if binding:
                pattern = binding.current_pattern()
                fault = _fault(binding, pattern) or _unhooked(weight)
                valid, pattern = fault is None, pattern or binding.pattern
                reason = fault or (_KEPT_WHOLE if bool(nonzero(binding.mask).all()) else None)
    if binding and binding.origin.calibration:
        figures.update(
            reconstruction_error=binding.origin.calibration.error,
            calibration_note=binding.origin.calibration.note,
        )
    if binding and binding.schedule_entry:
        runner, target = binding.schedule_entry.runner, binding.schedule_entry.sparsity
        if binding.schedule_entry.target.ranks_jointly and valid and not runner.is_running:
            target = sparsity  # training has settled each layer's share
        figures.update(target_sparsity=target, schedule=str(runner))
        reason = None if runner.is_running and valid else reason
    others = [f"{u.owner.name}.{u.attribute}".lstrip(".") for u in weight.uses if u is not use]
    return LayerReport(
        name=use.owner.name,
        weight=use.attribute,
        shape=tuple(tensor.shape),
        pattern=str(pattern) if pattern else None,
        sparsity=sparsity,
        kept_magnitude=binding.origin.kept_magnitude if binding else None,
        valid=valid,
        reason=reason,
        shared_with=tuple(others),
        **figures,
    )


def _sizes(weight: Weight, non_zeros: int) -> dict[str, Any]:
    size, item = prod(weight.tensor.shape), weight.tensor.element_size()
    if weight.binding:
        packed = bitmaps.packed_bytes(size, count(nonzero(weight.binding.mask)), item)
    else:
        packed = min(size * item, bitmaps.packed_bytes(size, non_zeros, item))
    return {"dense_bytes": size * item, "packed_bytes": packed}


def _structure(layout: Layout, support: Tensor, dtype: str) -> dict[str, Any]:
    found: dict[str, Any] = {"_corner": plots.corner_of(support)}
    if not NM(2, 4).obstacle(layout) and NM(2, 4).fits(support):
        obstacle = tensor_cores.why_not(layout, dtype)
        found.update(fits_tensor_cores=obstacle is None, tensor_core_obstacle=obstacle)
        found.update(tensor_core_dtypes=tensor_cores.dtypes_for(layout))
    return found


def _fault(binding: Binding, pattern: Pattern | None) -> str | None:
    if not is_finite(binding.weight):
        return "holds NaN or infinity"
    mask = nonzero(binding.mask)
    leaked = 0 if binding.keeps_pruned_values else count(nonzero(binding.weight) & ~mask)
    if leaked:
        return f"non-zeros stored behind the mask: {leaked:,}"
    if pattern is None:
        return "the loaded mask keeps everything or nothing"
    # The non-zeros lie within the mask, so they fit the pattern if it does.
    if not pattern.fits(binding.layout.to_matrices(mask)):
        return f"the mask does not fit {pattern}"
    return None


def _unhooked(weight: Weight) -> str | None:
    for use in weight.uses:
        if use.attribute not in bindings_of(use.owner.layer):
            return f"{use.owner} has the weight but not its mask; sparsify it again"
    return None
