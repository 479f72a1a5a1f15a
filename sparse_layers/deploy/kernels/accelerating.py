"""`accelerate`: choosing, for each layer of a copy, between a sparse kernel and the dense one."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle import nn

from ..._utils.arrays import Array
from ..._utils.warnings import warn
from ...model.copies import inference_copy
from ...model.examples import largest, outputs_on
from ...model.weights import Weight, list_layers, list_weights
from ...reporting import KernelChoice, LayerReport, report
from . import layers, timing
from .building import load_kernels
from .fusion import fuse_traced
from .probing import Usage, probe

Model = TypeVar("Model", bound=nn.Layer)

# With fewer zeros, a sparse kernel beats only a badly tuned dense one, such as Paddle's eager
# operators on an AMD processor. Paddle's predictor would still be faster with the dense layer.
_MIN_SPARSITY = 0.4
_MIN_SPEEDUP = 1.05  # a smaller speedup may be timing noise
_TOLERANCE = 0.01


def accelerate(model: Model, example: Any) -> Model:
    """Return a copy for inference whose sparse Linear and Conv2D layers run on sparse CPU kernels.

    Each layer is timed on the example, and stays dense unless its kernel is faster. `report` on the
    copy shows the choices. The copy is in eval mode, and takes inputs of any size.

    Args:
        model: A float32 model on the CPU whose weights hold zeros, with or without masks. It is
            not changed.
        example: What the model is called with, in the sizes that it will serve: a tensor or array,
            a tuple or list of arguments, or a dict of keywords.

    Returns:
        The copy. A process that opens a program saved from it must call `load_kernels` first.

    Raises:
        TypeError: If `model` is not a layer.
        ValueError: If the model is not on the CPU, fails on the example, or has no layer that a
            kernel could run.
        RuntimeError: If the kernels cannot be built; see `load_kernels`.

    Example:
        >>> fast = accelerate(sparsify(model, 0.9), paddle.randn([1, 3, 224, 224]))
    """
    patterns = {(entry.name, entry.weight): entry.pattern for entry in report(model).layers}
    _check_on_cpu(model)
    with inference_copy(model, for_shipping=True) as fast:
        _convert_layers(fast, example, patterns)
    return fast


def _convert_layers(
    fast: nn.Layer, example: Any, patterns: dict[tuple[str, str], str | None]
) -> None:
    """Give each layer of the copy a sparse kernel if that is faster, and record the choices.

    `patterns` has the original's pattern for each layer name and weight name, for the report.
    """
    unpacked = (entry for entry in report(fast).layers if entry.kernel != "sparse")
    entries = {
        weight: replace(entry, pattern=patterns.get((entry.name, entry.weight)), speedup=None)
        for weight, entry in zip(list_weights(list_layers(fast)), unpacked)
    }
    reasons = {weight: _why_ineligible(weight, entry) for weight, entry in entries.items()}
    eligible = {layer for weight in entries if not reasons[weight] for layer in _layers_of(weight)}
    usages = probe(fast, example, eligible)
    for weight in entries:
        reasons[weight] = reasons[weight] or _why_dense_after_probe(
            [usages[s] for s in _layers_of(weight)]
        )
    if all(reasons.values()):
        counts = Counter(reasons.values()).most_common()
        listed = "; ".join(f"{reason} ({count})" for reason, count in counts)
        raise ValueError(
            "accelerate found no layer to run on a sparse kernel: "
            + (listed or "the model has no weights, or all are packed already")
        )

    load_kernels()
    expected = outputs_on(fast, example)
    choices = []
    for weight in list(entries):
        entry, reason = entries.pop(weight), reasons.pop(weight)
        choices.append(
            _choose_kernel(weight, replace(entry, kernel="dense", reason=reason), usages)
        )
    if "sparse" in choices:
        _check_outputs(fast, example, expected)
        fast.register_forward_post_hook(fuse_traced)
    else:
        warn(
            "no sparse kernel was faster than Paddle's on this example, so the copy is dense; "
            "see report(copy), and try larger layers or more zeros"
        )


def _check_on_cpu(model: nn.Layer) -> None:
    """Raise ValueError unless the model's parameters and the current device are on the CPU."""
    places = [str(p.place) for p in model.parameters() if not p.place.is_cpu_place()]
    if places or paddle.get_device() != "cpu":
        found = f"the model is on {places[0]}" if places else f"the device is {paddle.get_device()}"
        raise ValueError(
            f'sparse kernels run on the CPU, but {found}; call paddle.set_device("cpu") and '
            'model.to("cpu") first'
        )


def _check_outputs(fast: nn.Layer, example: Any, expected: list[Array]) -> None:
    """Raise ValueError if the converted model fails on the example, or its outputs changed.

    Probing misses some ways to read a weight, such as `self.parameters()`.
    """
    problem = (
        "the model does not work once its weights are packed, as happens if forward reaches them "
        "through parameters(); read them as layer.weight instead, which keeps that layer dense"
    )
    try:
        actual = outputs_on(fast, example)
    except ValueError as error:
        raise ValueError(f"{problem}. It raised {error.__cause__!r}") from error
    for old, new in zip(expected, actual):
        # Compare only floats, and loosely, because rounding can flip an argmax or a threshold.
        if old.dtype.kind == "f" and old.shape == new.shape and old.size:
            close = np.isclose(new, old, _TOLERANCE, _TOLERANCE * largest(old) / 10, True)
            if close.mean() < 0.5:
                raise ValueError(f"{problem}. Its outputs on the example changed")


def _layers_of(weight: Weight) -> list[nn.Layer]:
    """Return the distinct layers that use `weight`."""
    return list(dict.fromkeys(use.owner.layer for use in weight.uses))


def _why_ineligible(weight: Weight, entry: LayerReport) -> str | None:
    """Return why a weight's layers or low sparsity rule out a sparse kernel, or None."""
    for use in weight.uses:
        if reason := layers.why_unconvertible(use.owner.layer, use.attribute):
            return reason if use is weight.main_use else f"shared with {use.owner}"
    if entry.sparsity < _MIN_SPARSITY:
        return f"under {_MIN_SPARSITY:.0%} zeros"
    return None


def _why_dense_after_probe(usages: list[Usage]) -> str | None:
    """Return why a weight must stay dense, given how the example used its layers, or None."""
    if any(usage.read_outside for usage in usages):
        return "the model reads its weight outside the layer"
    return None if any(usage.shapes for usage in usages) else "did not run on the example"


def _choose_kernel(weight: Weight, entry: LayerReport, usages: dict[nn.Layer, Usage]) -> str | None:
    """Time a weight's sparse kernel, convert its layers if that is faster, and record the choice.

    A weight whose `entry` already has a reason stays dense, untimed. Returns "sparse" or "dense".
    """
    check = None
    if entry.reason is None:
        owners = _layers_of(weight)
        packed = layers.pack_weight(owners[0])
        layer = max(owners, key=lambda owner: sum(usages[owner].shapes.values()))
        kernel = layers.kernel_for(layer)
        ratio = timing.speedup(
            layer.forward, lambda x: kernel.run(x, packed, layer.bias), usages[layer].shapes
        )
        if ratio >= _MIN_SPEEDUP:
            for owner in owners:
                layers.convert(owner, packed)
            entry, check = replace(entry, kernel="sparse", speedup=ratio), layers.damage
        else:
            entry = replace(entry, speedup=ratio, reason="the sparse kernel is no faster")
    KernelChoice(entry, check, weight.main_use.layout).leave_on(weight.main_use.owner.layer)
    return entry.kernel
