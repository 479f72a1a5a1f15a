"""Running a layer or an exported model on examples and batches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sized
from typing import Any

import paddle
from paddle import Tensor, nn

from .._utils.arrays import Array
from .._utils.tensors import to_array
from ..data.batches import Batch
from ..data.examples import arguments_of, as_tensors, describe, tensors_in
from ..data.padding import without_padding


def run(model: nn.Layer, batches: Iterable[Batch]) -> Iterator[list[Array]]:
    """Yield the outputs on each batch as arrays, from a layer or an exported model's `Predictor`.

    Paddle's random number state is restored after each batch, so that two runs can be compared.
    """
    for batch in batches:
        state = paddle.get_rng_state()
        try:
            outputs = call(model, batch.inputs)
        finally:
            paddle.set_rng_state(state)
        yield list(map(to_array, tensors_in(outputs)))


def outputs_of(model: nn.Layer, batch: Batch, with_gradients: bool = False) -> list[Tensor]:
    """Return a layer's outputs on a batch as tensors on its device, without the padding's rows."""
    found = list(tensors_in(call(model, batch.inputs, with_gradients)))
    check_has_outputs(found)
    return [without_padding(tensor, batch.real) for tensor in found]


def check_has_outputs(outputs: Sized) -> None:
    if not len(outputs):
        raise ValueError("the model must return tensors, or tuples, lists or dicts of them")


def call(model: nn.Layer, example: Any, with_gradients: bool = False) -> Any:
    """Run `model` on a tensor or array, or on a tuple, list or dict of arguments.

    Raises:
        ValueError: If the model fails on `example`.
    """
    try:
        args, kwargs = arguments_of(as_tensors(example, model))
        with paddle.set_grad_enabled(with_gradients):
            return model(*args, **kwargs)
    except Exception as error:
        raise ValueError(
            f"the model failed on {describe(example)}. Give what it is called with, without "
            "labels: a tensor or array, a tuple or list of arguments, or a dict of keywords.\n"
            f"{type(error).__name__}: {str(error).strip()}"
        ) from error
