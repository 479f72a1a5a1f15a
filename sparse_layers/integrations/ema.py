"""An exponential moving average (EMA) of a sparse model's weights."""

from __future__ import annotations

import paddle
from paddle import Tensor, nn

from .. import _paddle
from .._utils.arguments import checked_number
from .._utils.copying import deep_copy
from .._utils.tensors import FLOAT_DTYPES
from ..masks import binding_of, pruned_values
from ..model.copies import unwrapped
from ..model.layer_types import REORDERINGS
from .runs import bindings_in


class ModelEMA:
    """A copy of a sparse model that averages its weights, and takes its masks as they are.

    An average of masks keeps every weight that a schedule has pruned since the average began.

    Args:
        model: The model in training, after `sparsify`.
        decay: The share of the average that each update keeps.

    Attributes:
        module: The averaged model, in eval mode. Evaluate, save, load and export it like any other.
            Half precision would round small changes away, so it is in float32 then.

    Raises:
        ValueError: Unless `0 <= decay < 1`.

    Example:
        >>> ema = ModelEMA(model, decay=0.999)
        >>> optimizer.step()
        >>> ema.update(model)
    """

    def __init__(self, model: nn.Layer, decay: float = 0.9999) -> None:
        self.decay = checked_number(decay, "decay")
        if not 0 <= self.decay < 1:
            raise ValueError(f"decay must be at least 0 and below 1, got {decay}")
        self.module = _paddle.untraced_copy(unwrapped(model), deep_copy)
        if any(own.dtype in (paddle.float16, paddle.bfloat16) for own in model.parameters()):
            self.module.float()
        self.module.eval()

    def update(self, model: nn.Layer) -> None:
        """Move the average towards `model`. Call this after each optimizer update.

        Raises:
            ValueError: If `model` has other tensors, masked weights or orders of channels than when
                it was copied.
        """
        pairs = self._pairs(unwrapped(model))
        with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
            for own, latest in pairs:
                if (copy := binding_of(own)) and (original := binding_of(latest)):
                    pruned_values.put_back(copy)
                    latest = pruned_values.dense_weight(original)
                values = latest.detach().astype(own.dtype)
                if own.dtype in FLOAT_DTYPES:
                    values = self.decay * own + (1 - self.decay) * values
                paddle.assign(values, _paddle.alias(own))
            for own, latest in pairs:
                if (copy := binding_of(own)) and (original := binding_of(latest)):
                    copy.follow(original)

    def _pairs(self, model: nn.Layer) -> list[tuple[Tensor, Tensor]]:
        """Return each tensor of the average with that of `model`, masks aside."""
        if _reorderings(model) != _reorderings(self.module):
            raise ValueError(
                "the model's channels have been reordered since its average was made; make a new "
                "ModelEMA after permute_channels"
            )
        own, latest = _tensors_of(self.module), _tensors_of(model)
        differing = own.keys() ^ latest.keys()
        if differing := differing or bindings_in(self.module).keys() ^ bindings_in(model).keys():
            raise ValueError(
                f'the model and its average differ at "{min(differing)}"; make the ModelEMA after '
                "sparsify, and update it with the model that it was made from"
            )
        return [(own[name], latest[name]) for name in own]


def _reorderings(model: nn.Layer) -> int:
    return sum(vars(layer).get(REORDERINGS, 0) for layer in model.sublayers(include_self=True))


def _tensors_of(model: nn.Layer) -> dict[str, Tensor]:
    """Return the state of a model without its masks, and with each shared tensor once."""
    seen, tensors = {id(binding.mask) for binding in bindings_in(model).values()}, {}
    for name, tensor in model.state_dict(use_hook=False).items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            tensors[name] = tensor
    return tensors
