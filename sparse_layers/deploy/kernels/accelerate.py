"""`accelerate`: a copy of a model whose layers run on the sparse CPU kernels."""

from __future__ import annotations

from math import inf
from typing import Any, TypeVar, cast

import numpy as np
import paddle
from paddle import nn

from ... import _paddle
from ..._utils.arguments import as_keyword, checked_flag, checked_number
from ..._utils.warnings import warn
from ...channels.shrinking import shrunk_for_shipping
from ...data.examples import as_tensors, tensors_in
from ...model.copies import matching_weights, namesakes
from ...model.layer_types import FROM_JIT_LOAD
from ...model.masking import check_before_shipping
from ...model.selectors import Selection, Selectors
from ...model.weights import list_layers, list_weights
from .convert import DEFAULT_MAX_ERROR, convert_within_error
from .plan import KernelPlan
from .profile import profile

Model = TypeVar("Model", bound=nn.Layer)

_PRECISIONS = ("float32", "int8")


def accelerate(
    model: Model,
    example: Any,
    *,
    precision: str = "float32",
    max_error: float = DEFAULT_MAX_ERROR,
    keep_float32: Selectors = (),
    tune: bool = True,
    shrink: bool = True,
) -> Model:
    """Return a copy for inference whose Linear and Conv2D layers run on sparse CPU kernels.

    `report` on the copy shows each layer's kernel, and the predictor settings to serve it with. The
    copy is in eval mode, and takes inputs of any size.

    Args:
        model: A float32 model on the CPU, with or without masks. It is not changed.
        example: What the model is called with, in the sizes that it will serve: a tensor or array,
            a tuple or list of arguments, or a dict of keywords. For int8, give a real input.
        precision: With `"float32"`, a layer with zeros in any pattern gets a kernel if that is
            faster. With `"int8"`, every layer is quantised, dense ones too, and the kernel skips
            the zeros of `Block(sparsity, (1, 4))`.
        max_error: A layer stays float32 if int8 would change its outputs on the example by more
            than this share of their spread. More layers do while the model's outputs change by over
            0.2, and by more than this.
        keep_float32: Layers that stay float32 whatever their error, as selectors.
        tune: Whether to time the whole model in Paddle's predictor, in a process of its own, to
            settle the choices and the settings.
        shrink: Whether to remove dead channels first, if the weights show any. The copy is then a
            layer like one from `shrink`, and not of the model's class.

    Returns:
        The copy. A process that opens a program saved from it must call `load_kernels` first.

    Raises:
        TypeError: If `model` is not a layer.
        ValueError: If the model is not on the CPU, is short of its schedule's target, fails on the
            example, or has no layer that a kernel could run.
        RuntimeError: If the kernels cannot be built; see `load_kernels`.

    Example:
        >>> fast = accelerate(sparsify(model, Block(0.7, (1, 4))), image, precision="int8")
    """
    int8 = is_int8(precision)
    limit, tune = checked_number(max_error, "max_error"), checked_flag(tune, "tune")
    if not (0 <= limit <= 1 or limit == inf):
        raise ValueError(f"max_error must be from 0 to 1, as 0.05 is for 5%; got {max_error!r}")
    if _paddle.is_from_jit_load(model):
        raise ValueError(FROM_JIT_LOAD)
    check_on_cpu(model)
    named_layers = list_layers(model)
    weights = list_weights(named_layers)
    kept = Selection(named_layers, weights).select(keep_float32, "keep_float32")
    check_before_shipping(weights)
    source: nn.Layer = model
    if checked_flag(shrink, "shrink") and (small := shrunk_for_shipping(model, example=example)):
        source, kept = small, set(namesakes(small, kept).values())
    costs = profile(source, example, int8)
    copied = matching_weights(costs.model, source, kept)
    fast, plan, change = convert_within_error(costs, limit, copied, tune)
    if change and (change.loss is None or change.is_reshaped):
        warn(
            "int8's error could not be measured on an output that is empty or changed its shape; "
            "check the copy's accuracy"
        )
    if int8:
        _warn_of_example(as_tensors(example, fast))
    _warn_of_speed(plan)
    return cast(Model, fast)


def check_on_cpu(model: nn.Layer) -> None:
    """Raise ValueError unless the model's parameters and the current device are on the CPU."""
    places = [str(p.place) for p in model.parameters() if not p.place.is_cpu_place()]
    if places or paddle.get_device() != "cpu":
        found = f"the model is on {places[0]}" if places else f"the device is {paddle.get_device()}"
        raise ValueError(
            f'sparse kernels run on the CPU, but {found}; call paddle.set_device("cpu") and '
            'model.to("cpu") first'
        )


def is_int8(precision: object) -> bool:
    """Whether `precision` is int8 rather than float32. Raise ValueError if it is neither."""
    if as_keyword(precision) not in _PRECISIONS:
        raise ValueError(f'precision must be "float32" or "int8", got {precision!r}')
    return as_keyword(precision) == "int8"


def _warn_of_example(example: Any) -> None:
    """Warn if the example is so unlike real data that int8's error on it means nothing."""
    arrays = [tensor.numpy() for tensor in tensors_in(example) if 0 not in tensor.shape]
    if any(np.isnan(array).any() for array in arrays):
        flaw = "holds NaN"
    elif all(array.min() == array.max() for array in arrays):
        flaw = "holds one value throughout"
    else:
        return
    warn(f"the example {flaw}, which hides int8's error; give a real input")


def _warn_of_speed(plan: KernelPlan) -> None:
    """Warn if the copy is dense, or gains nothing from most of its zeros."""
    if plan.is_dense:
        warn(
            "no sparse kernel was faster than Paddle's on this example, or accurate enough, so the "
            "copy is dense; see report(copy), and try larger layers or more zeros"
        )
    zeros = [(c.entry.sparsity * c.entry.dense_bytes, c.wastes_zeros) for c in plan.choices]
    if 2 * sum(count for count, is_wasted in zeros if is_wasted) > sum(c for c, _ in zeros):
        warn(
            "the int8 kernel skips only runs of four zeros, so this model is no faster than a "
            "dense one in int8; prune it with Block(sparsity, (1, 4))"
        )
