"""LoRA adapters that train through the masks of their base weights."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from typing import Any, TypeVar

import paddle
from paddle import Tensor, nn

from .. import _paddle
from .._utils.files import PathLike, as_path
from .._utils.tensors import nonzero
from ..masks import binding_of, hooks
from ..patterns import EXISTING
from ..pruning import sparsify
from .adapter_files import checksum, read_record, record_masks_on_save
from .adapters import (
    adapters_in,
    check_maskable,
    is_adapter_parameter,
    is_lora_experts,
    lora_models,
    register_stacks,
    sparse_weights,
)
from .runs import running_schedules

Model = TypeVar("Model", bound=nn.Layer)

_TOOLKITS = ("paddlenlp", "paddleformers")
_MASKED = "_sparse_layers_masked"  # on a layer: the names of the weights whose adapters are masked


def mask_adapters(model: Model) -> Model:
    """Make each LoRA adapter of a sparse weight change only the weight's non-zero values.

    The adapter's product is multiplied by the mask, in forward and in `merge()`. So merging keeps
    both the outputs and the pattern. Call this before training. A base weight with zeros but no
    mask gets one, and dense ones are left alone. Only `load_adapters` opens the saved adapters.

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
    _check_fixed_masks(model)
    check_maskable(model)
    adapters = adapters_in(model)
    adapted = {named.layer: names for named in adapters if (names := sparse_weights(named.layer))}
    if not adapted:
        raise ValueError(
            "the model has no LoRA adapter on a sparse weight; call sparsify, then wrap the model "
            "in LoRAModel, then call mask_adapters"
        )
    register_stacks(adapters)
    # Also where there are masks: a saved base model has only its zeros to give the same ones.
    sparsify(model, EXISTING, include=list(adapted))
    for layer, names in adapted.items():
        _mask_layer(layer, names)
    for owner in lora_models(model):
        record_masks_on_save(owner, _checksums(owner.model))
        if hasattr(type(owner), "get_merge_state_dict"):
            vars(owner)["get_merge_state_dict"] = partial(_merged_state, owner.model)
    return model


def load_adapters(model: nn.Layer, folder: PathLike, **options: Any) -> nn.Layer:
    """Open LoRA adapters that were saved after `mask_adapters`, and mask them again.

    Args:
        model: The sparse model of PaddleNLP or PaddleFormers that the adapters were trained on.
        folder: What the `LoRAModel` saved, or a Trainer's checkpoint with a `lora_config.json`.
        **options: Keywords for `LoRAModel.from_pretrained`.

    Returns:
        A `LoRAModel` around `model`, which computes and merges as the saved one did.

    Raises:
        TypeError: If `model` is not of either toolkit.
        ValueError: If the folder records no masks, or `model` has other zeros than in training.

    Example:
        >>> model = load_adapters(AutoModelForCausalLM.from_pretrained("sparse"), "adapters")
    """
    packages = (cls.__module__.partition(".")[0] for cls in type(model).__mro__)
    toolkit = next((name for name in packages if name in _TOOLKITS), None)
    if toolkit is None or adapters_in(model):
        raise TypeError(
            "model must be a model of PaddleNLP or PaddleFormers without adapters, got "
            f"{type(model).__name__}"
        )
    path, peft = as_path(folder), import_module(f"{toolkit}.peft")
    settings, checksums = read_record(path)
    _check_fixed_masks(model)
    for name, weight in model.named_parameters():
        if name in checksums and checksum(nonzero(weight)) != checksums[name]:
            raise ValueError(
                f'"{name}" has other zeros than when the adapters in "{path}" were trained; pass '
                "the sparse model that they were trained on"
            )
    config = peft.LoRAConfig.from_pretrained(str(path))
    for name, value in settings.items():
        setattr(config, name, value)
    adapted = peft.LoRAModel.from_pretrained(model, str(path), lora_config=config, **options)
    return mask_adapters(adapted)


def _check_fixed_masks(model: nn.Layer) -> None:
    if running_schedules(model):
        raise ValueError("adapters need fixed masks; finish the schedule first")


def _mask_layer(layer: nn.Layer, names: list[str]) -> None:
    """Make a layer's forward and merge go through the masks of these weights."""
    for name in names:
        binding = binding_of(getattr(layer, name))
        assert binding is not None
        hooks.attach(layer, name, binding)  # `LoRAModel` has moved the weight to a new layer
    forward = _experts_forward if is_lora_experts(layer) else _linear_forward
    vars(layer)[_MASKED] = names
    # A partial, unlike a closure, follows the layer into a copy.
    vars(layer).update(
        forward=partial(forward, layer), get_delta_weight=partial(_masked_delta, layer)
    )


def _checksums(model: nn.Layer) -> dict[str, int]:
    """Return a checksum of the mask of each weight whose adapter is masked, by weight name."""
    return {
        f"{prefix}.{name}": checksum(_mask_of(layer, name))
        for prefix, layer in model.named_sublayers()
        for name in vars(layer).get(_MASKED, ())
    }


def _mask_of(layer: nn.Layer, name: str, index: Any = None) -> Tensor:
    """Return the mask of a layer's weight, or with `index` that of one expert in the weight."""
    mask = getattr(layer, hooks.mask_name(name), None)
    # `finalize` and `export` remove the mask, and keep its zeros.
    kept = getattr(layer, name) if mask is None else mask
    return (kept if index is None else kept[index]).astype("bool")


def _masked_delta(layer: nn.Layer, *args: Any, **kwargs: Any) -> Tensor:
    delta = type(layer).get_delta_weight(layer, *args, **kwargs)
    # The two weights of a stack of experts never have the same shape.
    for name in vars(layer)[_MASKED]:
        if getattr(layer, name).shape == delta.shape:
            return delta * _mask_of(layer, name).astype(delta.dtype)
    return delta


def _linear_forward(layer: nn.Layer, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if layer.merged or layer.disable_lora:
        return nn.functional.linear(input, layer.weight, layer.bias)
    if layer.training and isinstance(layer.lora_dropout, nn.Dropout):
        base = nn.functional.linear(input, layer.weight, layer.bias)
        return base + nn.functional.linear(layer.lora_dropout(input), _masked_delta(layer))
    return nn.functional.linear(input, layer.weight + _masked_delta(layer), layer.bias)


def _experts_forward(layer: nn.Layer, *args: Any, **kwargs: Any) -> Tensor:
    experts = layer if layer.merged or layer.disable_lora else _AsMerged(layer)
    return type(layer).forward(experts, *args, **kwargs)


class _AsMerged:
    """Stands in for a stack of experts in its own forward, as if the adapters were merged."""

    merged = True

    def __init__(self, layer: nn.Layer) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        has_adapter = f"{name}_lora_A" in _paddle.own_parameters(self._layer)
        return _MergedStack(self._layer, name) if has_adapter else getattr(self._layer, name)


class _MergedStack:
    """A stacked weight plus its adapter, computed only for the experts that are indexed."""

    def __init__(self, layer: nn.Layer, name: str) -> None:
        self._layer, self._name = layer, name

    def __getitem__(self, expert: Any) -> Tensor:
        layer, name = self._layer, self._name
        weight, a, b = (getattr(layer, name + end)[expert] for end in ("", "_lora_A", "_lora_B"))
        delta = type(layer).get_delta_weight(layer, a, b)
        if name in vars(layer)[_MASKED]:
            delta = delta * _mask_of(layer, name, expert).astype(delta.dtype)
        return weight + delta.astype(weight.dtype)


def _merged_state(model: nn.Layer, /, offload: bool = True) -> dict[str, Tensor]:
    """Return the state dict of the merged model. PaddleFormers' own method skips the masks."""
    deltas, masks = {}, set()
    for layer in model.sublayers():
        masks |= {id(binding.mask) for binding in hooks.bindings_of(layer).values()}
        own = _paddle.own_parameters(layer)
        for a in (name for name in own if name.endswith("lora_A") and not layer.merged):
            weight = own[a.removesuffix("lora_A").rstrip("_") or "weight"]
            deltas[id(weight)] = partial(layer.get_delta_weight, own[a], own[f"{a[:-1]}B"])
    state = {}
    with paddle.no_grad():
        for key, tensor in model.state_dict().items():
            if id(tensor) not in masks and not is_adapter_parameter(key.rpartition(".")[2]):
                merged = tensor + deltas[id(tensor)]() if id(tensor) in deltas else tensor
                state[key] = merged.pin_memory() if offload else merged
    return state
