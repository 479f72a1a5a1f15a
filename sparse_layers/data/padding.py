"""Finding the tokens of a batch that are padding, so that they do not count as data."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import prod
from typing import Any, Union

import numpy as np
import paddle
from paddle import nn

from .._utils.arrays import Array
from .._utils.tensors import to_array
from .examples import arguments_of, is_tensor_or_array, tensors_in

TokenMask = Union[str, Callable[[Any], Any], None]
INPUT_NAMES = "_sparse_layers_input_names"  # of a layer whose `forward` does not show them
_USUAL_NAME = "attention_mask"


def real_tokens(model: nn.Layer, batch: Any, token_mask: TokenMask) -> Array | None:
    """Return a bool array that is true for a batch's real tokens, or None if all are real.

    `token_mask` names an argument of `forward`, or is a function of the batch. None stands for the
    argument `attention_mask`, if there is one.
    """
    if callable(token_mask):
        found = token_mask(batch)
    elif token_mask is None or isinstance(token_mask, str):
        arguments = _by_name(model, batch)
        if token_mask is not None and token_mask.strip() not in arguments:
            raise ValueError(f'token_mask="{token_mask}" is not among the inputs {list(arguments)}')
        found = arguments.get(_USUAL_NAME if token_mask is None else token_mask.strip())
    else:
        raise TypeError(f"token_mask must be an input's name or a function, got {token_mask!r}")
    if not isinstance(found, (paddle.Tensor, np.ndarray)):
        if token_mask is None or found is None:
            return None
        raise TypeError(f"token_mask must give a tensor or array, got {type(found).__name__}")
    mask = to_array(found) if isinstance(found, paddle.Tensor) else found
    is_additive = mask.dtype.kind == "f" and (mask <= 0).all()
    real = mask > -1 if is_additive else mask > 0
    if real.ndim > 2 and not callable(token_mask):
        # Attention scores are [batch, ..., queries, keys], and no query sees a padding key.
        real = real.any(axis=tuple(range(1, real.ndim - 1)))
    if not real.any():
        raise ValueError("a batch's mask marks every token as padding; real tokens must be true")
    is_guess = token_mask is None and _has_other_side(batch, found, real)
    return None if real.all() or is_guess else real


def _has_other_side(batch: Any, mask: Any, real: Array) -> bool:
    """Whether a batch has several inputs of the mask's length, of which one is not padded like it.

    That is an encoder-decoder whose sides are equally long. The mask would hide real tokens of the
    other side, which is worse than counting some padding.
    """
    given = (each for each in tensors_in(batch, is_tensor_or_array) if each is not mask)
    aligned = [each for each in given if tuple(each.shape[: real.ndim]) == real.shape]
    if len(aligned) < 2 or real.ndim != 2 or real.all():
        return False
    for each in aligned:
        array = to_array(each) if isinstance(each, paddle.Tensor) else each
        # Padding is one value, or like position ids has one value for each place.
        first = array[real.argmin(axis=0), np.arange(real.shape[1])]
        is_like_first = len(real) > 1 and (array == first)[~real].all()
        is_counting = array.ndim == 2 and (np.diff(array, axis=1) == 1).all()
        if not (is_like_first or is_counting or (array[~real] == array[~real][0]).all()):
            return True
    return False


def spread_over(real: Array | None, grid: Sequence[int]) -> Array | None:
    """Return a flat flag for each place of `grid`, or None if its places are not the tokens.

    The grid is a tensor's shape without its channels. The tokens may be flattened, time-major, or
    followed by further axes such as heads.
    """
    if real is None:
        return None
    for tokens in (real, real.T, real.reshape(-1)):
        if tuple(grid[: tokens.ndim]) == tokens.shape:
            return tokens.reshape(-1).repeat(prod(grid[tokens.ndim :]))
    return None


def without_padding(tensor: Any, real: Array | None) -> Any:
    """Return the real tokens' rows, or the whole tensor or array if it has no such rows."""
    if (flags := spread_over(real, tensor.shape[:-1])) is None:
        return tensor
    rows = tensor.reshape([-1, tensor.shape[-1]])
    if isinstance(rows, np.ndarray):
        return rows[flags]
    return paddle.gather(rows, paddle.to_tensor(np.flatnonzero(flags)))


def _by_name(model: nn.Layer, batch: Any) -> dict[str, Any]:
    """Return a batch's arguments under the names that `forward` gives them."""
    args, kwargs = arguments_of(batch)
    with suppress(TypeError, ValueError):
        names = vars(model).get(INPUT_NAMES) or inspect.signature(model.forward).parameters
        return {**dict(zip(names, args)), **kwargs}
    return kwargs
