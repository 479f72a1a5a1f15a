"""`permute_channels`: reordering a model's stored tensors without changing its function."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from .. import _paddle
from .._paddle.traces import trace
from .._utils.arrays import Array
from .._utils.interrupts import uninterrupted
from .._utils.tensors import widened
from .._utils.warnings import warn
from ..model.copies import forbid_calls, inference_copy
from ..model.examples import arguments_of, as_tensors, largest, outputs_on
from ..model.plan import Patterns, make_plan
from ..model.weights import Weight, list_layers, list_weights
from ..optimizer import copy_to_master_weights
from ..patterns import NM
from ..patterns.base import checked_int
from .flow import Axis, ChannelGraph
from .search import find_permutation, kept_sum, plain_nm
from .summary import LayerGain, Summary

# Of the largest output. A sum in another order rounds differently.
_TOLERANCES = {paddle.float16: 1e-2, paddle.bfloat16: 5e-2}
_TOLERANCE = 1e-4


@dataclass
class _Channels:
    """Axes that share one order: those of stored tensors, and the weights that reduce over them."""

    axes: list[tuple[int, int]] = field(default_factory=list)  # a tensor's number, and its axis
    readers: list[Weight] = field(default_factory=list)
    reason: str | None = None
    order: Array | None = None


def permute_channels(
    model: nn.Layer, example: Any, pattern: Patterns = "2:4", *, seed: int = 0
) -> Summary:
    """Reorder the channels of a dense model, in place, so that N:M pruning will keep more.

    Its function stays the same and no operator is added. Channels that cannot be shown safe to
    reorder are left alone. Create any optimizer afterwards, since its state is not reordered.

    Args:
        model: A model without masks, which `paddle.jit.to_static` can trace.
        example: What the model is called with: a tensor or array, a tuple or list of arguments, or
            a dict of keywords.
        pattern: The N:M pattern, or mapping to such patterns, that `sparsify` will be given.
        seed: The same seed gives the same result.

    Returns:
        A printable summary of each layer's gain, or of why it was left alone.

    Raises:
        ValueError: For a pattern that is not plain N:M, a model with masks, or one that fails on
            the example or cannot be traced.
        RuntimeError: If the outputs on the example would change. The model is then as it was.

    Example:
        >>> print(permute_channels(model, paddle.randn([1, 3, 224, 224])))
        >>> model = sparsify(model)
    """
    named_layers, seed = list_layers(model), checked_int(seed, "seed")
    for weight in (weight for weight in list_weights(named_layers) if weight.binding):
        raise ValueError(f"{weight} has a mask; permute_channels goes before sparsify")
    groups = make_plan(named_layers, pattern, None, (), ()).groups
    patterns = {weight: plain_nm(own) for own, weights in groups for weight in weights}
    copied = inference_copy(model)
    with forbid_calls(model):
        expected = outputs_on(copied, example)
    if not expected:
        raise ValueError("the model must return tensors, or tuples, lists or dicts of them")
    if any(np.isnan(output).any() for output in expected):
        raise ValueError("the model gives NaN on the example, so its outputs cannot be checked")
    tensors = _paddle.tensors_of(model)
    found = _channels_of(model, _flow_of(model, example), list(patterns))
    before = {weight: _kept(weight, nm) for weight, nm in patterns.items()}
    for channels in (channels for channels in found if not channels.reason):
        nm = patterns[channels.readers[0]]
        if any(patterns[weight] != nm for weight in channels.readers):
            channels.reason = "layers with different patterns read them"
            continue
        order = find_permutation(np.concatenate(list(map(_sizes, channels.readers))), nm, seed=seed)
        if np.array_equal(order, np.arange(len(order))):
            channels.reason = "no order keeps more"
        else:
            channels.order = order
    _reorder(_paddle.tensors_of(copied), found)
    _check_same(expected, outputs_on(copied, example), tensors[0].dtype)
    with uninterrupted():
        copy_to_master_weights(_reorder(tensors, found))
    reasons = {weight: channels.reason for channels in found for weight in channels.readers}
    return _summary(patterns, before, reasons, [id(tensor) for tensor in tensors])


def _flow_of(model: nn.Layer, example: Any) -> ChannelGraph:
    names = list(map(_name, range(len(_paddle.tensors_of(model)))))
    traces = []
    for training in (False, True):
        copied = inference_copy(model)
        if training:
            copied.train()
        # Names need not be unique in a model, so the copy's tensors go by their numbers.
        for name, tensor in zip(names, _paddle.tensors_of(copied)):
            tensor.name = name
        try:
            traces.append(trace(copied, *arguments_of(as_tensors(example, copied))))
        except Exception as error:
            problem = f"{type(error).__name__}: {str(error).strip()}"
            if not training:
                raise ValueError(
                    f"permute_channels needs a model that Paddle can trace.\n{problem}"
                ) from error
            warn(
                "the model could not be traced in train mode on this example, so the new order is "
                f"checked for eval mode alone. {problem[-300:]}"
            )
    return ChannelGraph(traces, set(names))


def _name(number: int) -> str:
    return f"stored_{number}"


def _channels_of(model: nn.Layer, flow: ChannelGraph, weights: list[Weight]) -> list[_Channels]:
    tensors = _paddle.tensors_of(model)
    numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
    found: dict[Axis, _Channels] = defaultdict(_Channels)
    for number, tensor in enumerate(tensors):
        for axis in range(len(tensor.shape)):
            found[flow.root((_name(number), axis))].axes.append((number, axis))
    # A tensor that is used only on other inputs may meet any channels of its width, even flattened.
    idle = [
        (k, t)
        for k, t in model.state_dict().items()
        if _name(numbers.get(id(t), -1)) not in flow.used
    ]
    for weight in weights:
        layout, name = weight.main_use.layout, _name(numbers[id(weight.tensor)])
        assert layout is not None
        root = flow.root((name, layout.reduction_axis))
        channels, width = found[root], layout.shape[layout.reduction_axis]
        suspects = [key for key, t in idle if any(size % width == 0 for size in t.shape)]
        channels.readers.append(weight)
        channels.reason = channels.reason or flow.why_pinned(root)
        if name not in flow.used:
            channels.reason = "it did not run on the example"
        elif not channels.reason and suspects:
            channels.reason = f"{suspects[0]} did not run on the example, and may use them"
        elif not channels.reason and width != layout.stack[2]:
            channels.reason = "it reads them in groups"
    return [channels for channels in found.values() if channels.readers]


def _sizes(weight: Weight) -> Array:
    layout = weight.main_use.layout
    assert layout is not None
    with _paddle.computing_on(weight.tensor):
        matrices = layout.to_matrices(widened(weight.tensor.detach()))
        return np.abs(matrices.numpy()).reshape(-1, layout.stack[2])


def _kept(weight: Weight, nm: NM) -> tuple[float, float]:
    sizes = _sizes(weight)
    return kept_sum(sizes, nm), float(sizes.sum(dtype=np.float64))


def _reorder(tensors: list[Tensor], found: list[_Channels]) -> list[Tensor]:
    changed = {}
    for channels in found:
        if channels.order is None:
            continue
        for number, axis in channels.axes:
            # On the host, which has a gather for every dtype.
            with _paddle.writing_to(tensors[number]) as array:
                array[...] = array.take(channels.order, axis)
            changed[number] = tensors[number]
    return list(changed.values())


def _check_same(expected: list[Array], actual: list[Array], dtype: Any) -> None:
    for old, new in zip(expected, actual):
        allowed = _TOLERANCES.get(dtype, _TOLERANCE) * largest(old)
        if old.shape != new.shape or not np.allclose(new, old, rtol=0, atol=allowed):
            raise RuntimeError(
                "reordering would change the model's outputs on the example, so nothing was "
                "changed; its forward may use weights in a way that tracing does not show"
            )


def _summary(
    patterns: dict[Weight, NM],
    before: dict[Weight, tuple[float, float]],
    reasons: dict[Weight, str | None],
    order: list[int],
) -> Summary:
    layers, sums = [], np.zeros(3)
    for weight in sorted(patterns, key=lambda weight: order.index(id(weight.tensor))):
        kept, total = before[weight]
        after = kept if reasons[weight] else _kept(weight, patterns[weight])[0]
        old, new = (part / total if total else 1.0 for part in (kept, after))
        layers.append(LayerGain(weight.main_use.owner.name, old, new, reasons[weight]))
        sums += (kept, after, total)
    return Summary(tuple(layers), *map(float, sums[:2] / sums[2] if sums[2] else (1, 1)))
