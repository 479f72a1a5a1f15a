"""Telling from a model's weights alone, without a trace, whether shrinking it is worth a try."""

from __future__ import annotations

from paddle import Tensor, nn

from .. import _paddle
from .._utils.tensors import FLOAT_DTYPES, count, nonzero
from ..masks import binding_of
from ..model.weights import list_layers, list_weights
from ..patterns.channels import KeptInputs
from ..patterns.detection import FEWEST_PRUNED


def has_channel_masks(model: nn.Layer) -> bool:
    """Whether `Channels` has masked any weight of the model."""
    bindings = filter(None, map(binding_of, model.parameters()))
    return any(isinstance(binding.pattern, KeptInputs) for binding in bindings)


def shows_dead_channels(model: nn.Layer) -> bool:
    """Whether an otherwise dense weight, or a norm's scale, has lost many whole channels."""
    if has_channel_masks(model):
        return True
    named_layers = list_layers(model)
    for weight in list_weights(named_layers):
        if not weight.obstacle():
            with _paddle.computing_on(weight.tensor):
                if _has_only_dead_lines(nonzero(weight.tensor)):
                    return True
    scales = (_paddle.own_parameters(named.layer).get("weight") for named in named_layers)
    return any(
        _is_pruned(count(nonzero(scale)), scale.shape[0])
        for scale in scales
        if scale is not None
        and scale.ndim == 1
        and scale.dtype in FLOAT_DTYPES
        and _paddle.has_values(scale)
    )


def _has_only_dead_lines(support: Tensor) -> bool:
    if support.ndim < 2 or bool(support.all()):
        return False
    by_pair = support.reshape([*support.shape[:2], -1])
    rows, columns = (count(by_pair.any(axis=[other, 2])) for other in (1, 0))
    is_dense = count(support) >= 0.99 * rows * columns * by_pair.shape[2]
    return is_dense and (
        _is_pruned(rows, support.shape[0]) or _is_pruned(columns, support.shape[1])
    )


def _is_pruned(live: int, total: int) -> bool:
    return 0 < live <= (1 - FEWEST_PRUNED) * total
