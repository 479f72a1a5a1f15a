"""LoRA adapters that train through the masks of their base weights."""

from __future__ import annotations

from functools import partial
from typing import Any, TypeVar

from paddle import Tensor, nn

from .._utils.tables import listed
from .._utils.tensors import nonzero
from ..masks import binding_of, hooks
from ..model.existing import why_not_sparse
from ..model.layer_types import is_lora_linear
from ..model.weights import NamedLayer, list_layers
from ..patterns import EXISTING
from ..pruning import sparsify
from .runs import running_schedules

Model = TypeVar("Model", bound=nn.Layer)


def mask_adapters(model: Model) -> Model:
    """Make each LoRA adapter of a sparse weight change only the values that the weight keeps.

    The adapter's product is multiplied by the mask, in forward and in `merge()`. So merging keeps
    both the outputs and the pattern. Call this before training, and again after loading the
    adapter from a file. A base weight with zeros but no mask gets one. Dense ones are left alone.

    Args:
        model: A `LoRAModel` of PaddleNLP or PaddleFormers, over a sparse model.

    Returns:
        `model`.

    Raises:
        ValueError: If no adapter has a sparse weight, a schedule is running, or an adapter is of a
            kind that cannot be masked. The model is then unchanged.

    Example:
        >>> model = mask_adapters(LoRAModel(sparse_model, lora_config))
    """
    adapters = sparse_adapters(model)
    if not adapters:
        raise ValueError(
            "the model has no LoRA adapter on a sparse weight; call sparsify, then wrap the model "
            "in LoRAModel, then call mask_adapters"
        )
    check_maskable(adapters)
    if running_schedules(model):
        raise ValueError("adapters need fixed masks; finish the schedule first")
    layers = [named.layer for named in adapters]
    if unmasked := [layer for layer in layers if not binding_of(layer.weight)]:
        sparsify(model, EXISTING, include=unmasked)
    for layer in layers:
        binding = binding_of(layer.weight)
        assert binding is not None
        hooks.attach(layer, "weight", binding)  # `LoRAModel` has moved the weight to a new layer
        # A partial, unlike a closure, follows the layer into a copy.
        vars(layer)["get_delta_weight"] = partial(_masked_delta, layer)
        vars(layer)["forward"] = partial(_forward, layer)
    return model


def adapters_in(model: nn.Layer) -> list[NamedLayer]:
    """Return the layers that hold a LoRA adapter."""
    return [named for named in list_layers(model) if hasattr(named.layer, "lora_A")]


def sparse_adapters(model: nn.Layer) -> list[NamedLayer]:
    """Return the layers that hold a LoRA adapter and a sparse weight."""
    return [named for named in adapters_in(model) if _has_sparse_weight(named.layer)]


def check_maskable(adapters: list[NamedLayer]) -> None:
    """Raise ValueError unless every adapter is a `LoRALinear` that leaves its base weight alone."""
    others = [n for n in adapters if not is_lora_linear(n.layer) or vars(n.layer).get("pissa")]
    if others:
        raise ValueError(
            "only a plain LoRALinear without PiSSA can train through a mask; take these layers out "
            "of target_modules, or leave them dense:" + listed(map(str, others))
        )


def _has_sparse_weight(layer: nn.Layer) -> bool:
    weight = getattr(layer, "weight", None)
    return weight is not None and bool(binding_of(weight) or not why_not_sparse(nonzero(weight)))


def _masked_delta(layer: nn.Layer, *args: Any, **kwargs: Any) -> Tensor:
    delta = type(layer).get_delta_weight(layer, *args, **kwargs)
    mask = getattr(layer, hooks.mask_name("weight"), None)
    # `finalize` and `export` remove the mask, and keep its zeros.
    kept = (layer.weight if mask is None else mask).astype("bool")
    return delta * kept.astype(delta.dtype)


def _forward(layer: nn.Layer, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if layer.merged or layer.disable_lora:
        return nn.functional.linear(input, layer.weight, layer.bias)
    if layer.training and isinstance(layer.lora_dropout, nn.Dropout):
        base = nn.functional.linear(input, layer.weight, layer.bias)
        return base + nn.functional.linear(layer.lora_dropout(input), _masked_delta(layer))
    return nn.functional.linear(input, layer.weight + _masked_delta(layer), layer.bias)
