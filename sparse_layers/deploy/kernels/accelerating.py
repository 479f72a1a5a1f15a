"""`accelerate`: a copy of a model whose layers run on the sparse CPU kernels."""

from __future__ import annotations

from dataclasses import replace
from math import inf, nextafter
from statistics import median_high
from typing import Any, TypeVar

import paddle
from paddle import nn

from ... import _paddle
from ..._utils.arguments import as_keyword, checked_flag, checked_number
from ...model.copies import inference_copy, matching_weights
from ...model.examples import as_tensors, outputs_on
from ...model.layer_types import FROM_JIT_LOAD
from ...model.selectors import Selection, Selectors
from ...model.weights import Weight, list_layers, list_weights
from ...reporting import Acceleration, report
from . import checking
from .choosing import Choice, choose_by_layer
from .racing import choose_for_model

Model = TypeVar("Model", bound=nn.Layer)

_PRECISIONS = ("float32", "int8")
_LARGEST_OUTPUT_ERROR = 0.15


def accelerate(
    model: Model,
    example: Any,
    *,
    precision: str = "float32",
    max_error: float = 0.05,
    keep_float32: Selectors = (),
    tune: bool = True,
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
            than this share of their norm. More layers do while the model's outputs change by over
            0.15, and by more than this.
        keep_float32: Layers that stay float32 whatever their error, as selectors.
        tune: Whether to time the whole model in Paddle's predictor, in a process of its own, to
            settle the choices and the settings.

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
    kept = Selection(named_layers, list_weights(named_layers)).select(keep_float32, "keep_float32")
    allowed, layer_limit = max(limit, _LARGEST_OUTPUT_ERROR), limit if int8 else None
    while True:
        fast, choices, error = _converted(model, example, layer_limit, kept, tune)
        if error is None or error <= allowed:
            break
        errors = [c.entry.int8_error or 0 for c in choices if c.entry.precision == "int8"]
        layer_limit = nextafter(median_high(errors), -1)  # the worse half stays float32
    if int8:
        checking.warn_of_example(as_tensors(example, fast))
    checking.warn_of_speed(choices)
    return fast


def _converted(
    model: Model, example: Any, max_error: float | None, kept: set[Weight], tune: bool
) -> tuple[Model, list[Choice], float | None]:
    """Return a copy on the kernels, its choices, and int8's change to its outputs, if any."""
    patterns = {(entry.name, entry.weight): entry.pattern for entry in report(model).layers}
    with inference_copy(model, for_shipping=True) as fast:
        choices = choose_by_layer(fast, example, max_error, matching_weights(fast, model, kept))
        expected, record = outputs_on(fast, example), Acceleration()
        if tune and any(choice.packed is not None for choice in choices):
            choices, record = choose_for_model(fast, example, choices)
        named_layers = list_layers(fast)
        for choice in choices:
            entry = choice.entry
            entry = replace(entry, pattern=patterns.get((entry.name, entry.weight)))
            replace(choice, entry=entry).apply(named_layers)
        actual = checking.outputs_when_packed(fast, example)
        if any(choice.entry.precision == "int8" for choice in choices):
            record = replace(record, output_error=checking.output_error(actual, expected))
            checking.warn_if_unmeasured(record.output_error, actual, expected)
        else:
            checking.check_unchanged(actual, expected)
        record.leave_on(fast)
    return fast, choices, record.output_error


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
