"""`permute_channels`: reordering a model's stored tensors without changing its function."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from .. import _paddle
from .._utils.arguments import checked_int
from .._utils.arrays import Array
from .._utils.interrupts import uninterrupted
from .._utils.tensors import widened
from ..calibration.inputs import InputMoments, measure_inputs
from ..channels.groups import Axis, ChannelGroups
from ..data.batches import Batch
from ..data.examples import arguments_of, as_tensors
from ..evaluation.metrics import Reference, changed_values
from ..evaluation.running import check_has_outputs
from ..graph.graph import Graph
from ..graph.reading import trace_graph
from ..model.copies import inference_copy, matching_weights, unwrapped
from ..model.layer_types import REORDERINGS
from ..model.plan import Patterns, make_plan
from ..model.weights import Weight, list_layers, list_weights
from ..patterns import NM, Block
from .optimizer_state import optimizers_to_reorder, reorder_with_state
from .search import find_permutation, kept_sum, permutable
from .summary import LayerGain, Summary

# Relative to the largest output. A sum in another order rounds differently.
_TOLERANCES = {paddle.float16: 1e-2, paddle.bfloat16: 5e-2}
_TOLERANCE = 1e-3  # rounding alone moves the probabilities of PP-OCRv4 by 2e-4


@dataclass
class _Channels:
    """A set of stored tensors' axes that must all be reordered in the same way."""

    axes: list[tuple[int, int]] = field(default_factory=list)  # a tensor's number, and its axis
    readers: list[Weight] = field(default_factory=list)  # the weights that reduce over these axes
    reason: str | None = None  # why the axes are not reordered
    order: Array | None = None


def permute_channels(
    model: nn.Layer, example: Any, pattern: Patterns = "2:4", *, seed: int = 0
) -> Summary:
    """Reorder the channels of a dense model, in place, so that pruning will keep more.

    Its function stays the same and no operator is added. Channels that cannot be shown safe to
    reorder are left alone. Gradients, and the state of the model's optimizers, follow the weights.

    Args:
        model: A model without masks, which `paddle.jit.to_static` can trace.
        example: What the model is called with: a tensor or array, a tuple or list of arguments, or
            a dict of keywords.
        pattern: The N:M or block pattern, or mapping to those, that `sparsify` will be given. For
            blocks, each weight counts by the spread of its input on the example, so use real data.
        seed: The same seed gives the same result.

    Returns:
        A printable summary of each layer's gain, or of why it was left alone.

    Raises:
        ValueError: For another kind of pattern, a model with masks, or one that fails on
            the example or cannot be traced, or an optimizer whose state cannot be reordered.
        RuntimeError: If the outputs on the example would change. The model is then as it was.

    Example:
        >>> print(permute_channels(model, paddle.randn([1, 3, 224, 224])))
        >>> model = sparsify(model)
    """
    named_layers, seed = list_layers(model), checked_int(seed, "seed")
    for weight in (weight for weight in list_weights(named_layers) if weight.binding):
        raise ValueError(f"{weight} has a mask; permute_channels goes before sparsify")
    groups = make_plan(named_layers, pattern, None, (), ()).groups
    patterns = {weight: permutable(own) for own, weights in groups for weight in weights}
    tensors = _paddle.tensors_of(model)
    reference = _reference_for(model, example, tensors[0].dtype)
    optimizers = optimizers_to_reorder(tensors)
    channel_sets = _channels_of(model, _trace_groups(model, example), list(patterns))
    spreads = _input_spreads(
        model, example, [w for w in patterns if isinstance(patterns[w], Block)]
    )
    before = {w: _kept_and_total(_magnitudes(w, spreads), nm) for w, nm in patterns.items()}
    for channels in (channels for channels in channel_sets if not channels.reason):
        nm = patterns[channels.readers[0]]
        if len({_grouping(patterns[weight]) for weight in channels.readers}) > 1:
            channels.reason = "layers with different patterns read them"
            continue
        order = find_permutation(
            np.concatenate([_magnitudes(weight, spreads) for weight in channels.readers]),
            nm,
            seed=seed,
        )
        if np.array_equal(order, np.arange(len(order))):
            channels.reason = "no order keeps more"
        else:
            channels.order = order
    _check_same_after_reordering(model, channel_sets, reference)
    with uninterrupted():
        _reorder(tensors, channel_sets, optimizers)
        vars(unwrapped(model))[REORDERINGS] = vars(unwrapped(model)).get(REORDERINGS, 0) + 1
    reasons, after = {}, {weight: kept for weight, (kept, _) in before.items()}
    for channels in channel_sets:
        for weight in channels.readers:
            reasons[weight] = channels.reason
            if channels.order is not None:
                if weight in spreads:
                    spreads[weight] = spreads[weight][channels.order]
                after[weight] = kept_sum(_magnitudes(weight, spreads), patterns[weight])
    return _summary(before, after, reasons, [id(tensor) for tensor in tensors])


def _grouping(pattern: NM | Block) -> object:
    """Return what two patterns must share for one order to suit both."""
    return pattern.shape[1] if isinstance(pattern, Block) else pattern


def _input_spreads(model: nn.Layer, example: Any, weights: list[Weight]) -> dict[Weight, Array]:
    """Return the standard deviations of each weight's inputs, where the example shows them.

    They are scaled so that each weight has the same say in an order that it shares.
    """
    if not weights:
        return {}
    moments, spreads = [InputMoments() for _ in weights], {}
    with inference_copy(model) as copied, _paddle.without_tf32():
        owners = (w.main_use.owner.layer for w in matching_weights(copied, model, weights))
        measure_inputs(copied, example, dict(zip(owners, moments)))
    for weight, found in zip(weights, map(InputMoments.mean_and_variance, moments)):
        magnitudes = _magnitudes(weight, {})
        if found is not None and found.shape[1] == magnitudes.shape[1]:
            spread = np.sqrt(found[1])
            spreads[weight] = spread / (np.linalg.norm(magnitudes * spread) or 1)
    return spreads


def _reference_for(model: nn.Layer, example: Any, dtype: Any) -> Reference:
    """Return the model's outputs on the example, with the tolerance for its `dtype`."""
    metric = changed_values(0, _TOLERANCES.get(dtype, _TOLERANCE))
    # Under TF32, a sum in another order would differ by more than the check allows.
    with inference_copy(model) as copied, _paddle.without_tf32():
        reference = Reference(copied, [Batch(example)], metric)
    check_has_outputs(reference.outputs[0])
    if any(np.isnan(output).any() for output in reference.outputs[0]):
        raise ValueError("the model gives NaN on the example, so its outputs cannot be checked")
    return reference


def _check_same_after_reordering(
    model: nn.Layer, channel_sets: list[_Channels], reference: Reference
) -> None:
    """Raise RuntimeError if a copy in which these channels have their new order differs."""
    with inference_copy(model) as copied, _paddle.without_tf32():
        _reorder(_paddle.tensors_of(copied), channel_sets, [])
        if reference.compare(copied).loss:
            raise RuntimeError(
                "reordering would change the model's outputs on the example, so nothing was "
                "changed; its forward may use weights in a way that tracing does not show"
            )


def _trace_in_mode(model: nn.Layer, example: Any, names: list[str], training: bool) -> Graph:
    """Trace a copy of the model, whose parameters and buffers get these names."""
    with inference_copy(model) as copied:
        if training:
            copied.train()
        for name, tensor in zip(names, _paddle.tensors_of(copied)):
            tensor.name = name
        return trace_graph(copied, *arguments_of(as_tensors(example, copied)))


def _trace_groups(model: nn.Layer, example: Any) -> ChannelGroups:
    """Trace copies of the model in eval and train mode, and return their groups of channels.

    A model that is in eval mode need not trace in train mode.
    """
    # Names need not be unique in a model, so the copy's tensors are named by number.
    names = list(map(_traced_name, range(len(_paddle.tensors_of(model)))))
    traces = []
    for training in (False, True):
        try:
            traces.append(_trace_in_mode(model, example, names, training))
        except Exception as error:
            problem = f"{type(error).__name__}: {str(error).strip()}"
            if not training:
                raise ValueError(
                    f"permute_channels needs a model that Paddle can trace.\n{problem}"
                ) from error
            if model.training:
                raise ValueError(
                    "the model cannot be traced in train mode on this example, so a new order "
                    "could change how it trains. Give an example that train mode takes, or call "
                    f"model.eval() to check the order for inference alone.\n{problem}"
                ) from error
    return ChannelGroups(traces, set(names))


def _traced_name(number: int) -> str:
    """Return the name that the model's tensor with this number has in traces."""
    return f"stored_{number}"


def _channels_of(model: nn.Layer, groups: ChannelGroups, weights: list[Weight]) -> list[_Channels]:
    """Return the sets of tied axes that `weights` reduce over, with any reason not to reorder."""
    tensors = _paddle.tensors_of(model)
    numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
    channel_sets: dict[Axis, _Channels] = defaultdict(_Channels)
    for number, tensor in enumerate(tensors):
        for axis in range(len(tensor.shape)):
            channel_sets[groups.root((_traced_name(number), axis))].axes.append((number, axis))
    # A tensor that the example did not use may use any channels of its width, even flattened.
    unused = [
        (k, t)
        for k, t in model.state_dict().items()
        if _traced_name(numbers.get(id(t), -1)) not in groups.used
    ]
    for weight in weights:
        layout, name = weight.main_use.layout, _traced_name(numbers[id(weight.tensor)])
        assert layout is not None
        root = groups.root((name, layout.reduction_axis))
        channels, width = channel_sets[root], layout.shape[layout.reduction_axis]
        suspects = [key for key, t in unused if any(size % width == 0 for size in t.shape)]
        channels.readers.append(weight)
        channels.reason = channels.reason or groups.why_pinned(root)
        if name not in groups.used:
            channels.reason = "it did not run on the example"
        elif not channels.reason and suspects:
            channels.reason = f"{suspects[0]} did not run on the example, and may use them"
        elif not channels.reason and width != layout.stack[2]:
            channels.reason = "it reads them in groups"
    return [channels for channels in channel_sets.values() if channels.readers]


def _magnitudes(weight: Weight, spreads: dict[Weight, Array]) -> Array:
    """Return the weight's absolute values, times any spreads, as one `[rows, inputs]` matrix."""
    layout = weight.main_use.layout
    assert layout is not None
    with _paddle.computing_on(weight.tensor):
        matrices = layout.to_matrices(widened(weight.tensor.detach()))
        magnitudes = np.abs(matrices.numpy()).reshape(-1, layout.stack[2])
    return magnitudes * spreads.get(weight, 1)


def _kept_and_total(magnitudes: Array, nm: NM | Block) -> tuple[float, float]:
    """Return the sum of the magnitudes that `nm` would keep, and the sum of all magnitudes."""
    return kept_sum(magnitudes, nm), float(magnitudes.sum(dtype=np.float64))


def _reorder(tensors: list[Tensor], channel_sets: list[_Channels], optimizers: list[Any]) -> None:
    """Apply each channel set's new order to the tensors, and their optimizers' state, in place."""
    for channels in channel_sets:
        if channels.order is not None:
            for number, axis in channels.axes:
                reorder_with_state(tensors[number], channels.order, axis, optimizers)


def _summary(
    before: dict[Weight, tuple[float, float]],
    kept_after: dict[Weight, float],
    reasons: dict[Weight, str | None],
    order: list[int],
) -> Summary:
    """Return the summary of kept magnitude before and after, for each weight and in total.

    `before` holds each weight's kept and total magnitude. `order` lists the model's tensor ids.
    """
    layers, sums = [], np.zeros(3)
    for weight in sorted(before, key=lambda weight: order.index(id(weight.tensor))):
        kept, total = before[weight]
        after = kept_after[weight]
        old, new = (part / total if total else 1.0 for part in (kept, after))
        layers.append(LayerGain(weight.main_use.owner.name, old, new, reasons[weight]))
        sums += (kept, after, total)
    return Summary(tuple(layers), *map(float, sums[:2] / sums[2] if sums[2] else (1, 1)))
