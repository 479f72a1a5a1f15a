"""`accelerate`: a copy of a model whose layers run on the sparse CPU kernels."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle import nn

from ..._utils.arguments import as_keyword, checked_flag, checked_number
from ..._utils.arrays import Array
from ..._utils.warnings import warn
from ...model.copies import inference_copy
from ...model.examples import as_tensors, largest, outputs_on, tensors_in
from ...model.weights import list_layers
from ...reporting import Acceleration, report
from .choosing import Choice, choose_by_layer
from .racing import choose_for_model

Model = TypeVar("Model", bound=nn.Layer)

_PRECISIONS = ("float32", "int8")
_TOLERANCE = 0.01
_LARGE_OUTPUT_ERROR = 0.15
_READ_AS_ATTRIBUTE = "read them as layer.weight instead, which keeps that layer dense"


def accelerate(
    model: Model,
    example: Any,
    *,
    precision: str = "float32",
    max_error: float = 0.05,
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
            than this share of their norm.
        tune: Whether to time the whole model in Paddle's predictor, in a process of its own, to
            settle the choices and the settings.

    Returns:
        The copy. A process that opens a program saved from it must call `load_kernels` first.

    Raises:
        TypeError: If `model` is not a layer.
        ValueError: If the model is not on the CPU, fails on the example, or has no layer that a
            kernel could run.
        RuntimeError: If the kernels cannot be built; see `load_kernels`.

    Example:
        >>> fast = accelerate(sparsify(model, Block(0.7, (1, 4))), image, precision="int8")
    """
    if as_keyword(precision) not in _PRECISIONS:
        raise ValueError(f'precision must be "float32" or "int8", got {precision!r}')
    limit, tune = checked_number(max_error, "max_error"), checked_flag(tune, "tune")
    if not limit >= 0:
        raise ValueError(f"max_error must not be negative, got {max_error!r}")
    int8 = as_keyword(precision) == "int8"
    patterns = {(entry.name, entry.weight): entry.pattern for entry in report(model).layers}
    _check_on_cpu(model)
    with inference_copy(model, for_shipping=True) as fast:
        choices = choose_by_layer(fast, example, limit if int8 else None)
        expected, record = outputs_on(fast, example), Acceleration()
        if tune and any(choice.packed is not None for choice in choices):
            choices, record = choose_for_model(fast, example, choices)
        named_layers = list_layers(fast)
        for choice in choices:
            entry = choice.entry
            entry = replace(entry, pattern=patterns.get((entry.name, entry.weight)))
            replace(choice, entry=entry).apply(named_layers)
        is_quantised = any(choice.entry.precision == "int8" for choice in choices)
        actual = _outputs_when_packed(fast, example)
        if is_quantised:
            record = replace(record, output_error=_output_error(actual, expected))
        else:
            _check_unchanged(actual, expected)
        record.leave_on(fast)
        _warn_of_results(choices, record, int8 and _is_blank(as_tensors(example, fast)))
    return fast


def _check_on_cpu(model: nn.Layer) -> None:
    """Raise ValueError unless the model's parameters and the current device are on the CPU."""
    places = [str(p.place) for p in model.parameters() if not p.place.is_cpu_place()]
    if places or paddle.get_device() != "cpu":
        found = f"the model is on {places[0]}" if places else f"the device is {paddle.get_device()}"
        raise ValueError(
            f'sparse kernels run on the CPU, but {found}; call paddle.set_device("cpu") and '
            'model.to("cpu") first'
        )


def _outputs_when_packed(fast: nn.Layer, example: Any) -> list[Array]:
    """Run the converted model. Probing misses some ways to read a weight, so that may fail."""
    try:
        return outputs_on(fast, example)
    except ValueError as error:
        raise _broken_by_packing(f"It raised {error.__cause__!r}") from error


def _broken_by_packing(sign: str) -> ValueError:
    return ValueError(
        "the model does not work once its weights are packed, as happens if forward reaches them "
        f"through parameters(); {_READ_AS_ATTRIBUTE}. {sign}"
    )


def _comparable(actual: list[Array], expected: list[Array]) -> list[tuple[Array, Array]]:
    """Pair the float outputs. Rounding can flip an argmax, or a threshold and with it a shape."""
    pairs = zip(actual, expected)
    return [(a, b) for a, b in pairs if b.dtype.kind == "f" and a.shape == b.shape and b.size]


def _check_unchanged(actual: list[Array], expected: list[Array]) -> None:
    """Raise ValueError if float32 kernels have changed most of an output."""
    for new, old in _comparable(actual, expected):
        if np.isclose(new, old, _TOLERANCE, _TOLERANCE * largest(old) / 10, True).mean() < 0.5:
            raise _broken_by_packing("Its outputs on the example changed")


def _output_error(actual: list[Array], expected: list[Array]) -> float | None:
    """Return the largest change of any output, as a share of its norm; None if none compares."""
    errors = []
    for pair in _comparable(actual, expected):
        new, old = (side[np.isfinite(pair[1])].astype(np.float64) for side in pair)
        error = np.linalg.norm(new - old) / (np.linalg.norm(old) or 1)
        errors.append(float(np.nan_to_num(error, nan=np.inf, posinf=np.inf)))
    return max(errors, default=None)


def _is_blank(example: Any) -> bool:
    """Whether the example has only float tensors, each filled with one value."""
    tensors = [tensor for tensor in tensors_in(example) if 0 not in tensor.shape]
    return all(t.dtype == paddle.float32 and bool(t.min() == t.max()) for t in tensors)


def _warn_of_results(choices: list[Choice], record: Acceleration, is_blank: bool) -> None:
    """Warn if the copy is dense, may be inaccurate, or gains nothing from most of its zeros."""
    if all(choice.packed is None for choice in choices):
        warn(
            "no sparse kernel was faster than Paddle's on this example, or accurate enough, so the "
            "copy is dense; see report(copy), and try larger layers or more zeros"
        )
    if (record.output_error or 0) > _LARGE_OUTPUT_ERROR:
        warn(
            f"int8 changed the model's outputs on the example by {record.output_error:.0%} of "
            "their norm. Check the copy's accuracy, and lower max_error to keep more layers in "
            f"float32. If forward reaches weights through parameters(), {_READ_AS_ATTRIBUTE}"
        )
    elif is_blank:
        warn("the example holds one value throughout, which hides int8's error; give a real input")
    zeros = [(c.entry.sparsity * c.entry.dense_bytes, c.wastes_zeros) for c in choices]
    if 2 * sum(count for count, is_wasted in zeros if is_wasted) > sum(c for c, _ in zeros):
        warn(
            "the int8 kernel skips only runs of four zeros, so this model is no faster than a "
            "dense one in int8; prune it with Block(sparsity, (1, 4))"
        )
