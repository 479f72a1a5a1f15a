"""Finding a model's adapters, such as LoRA's, and the sparse weights that they change."""

from __future__ import annotations

import re

from paddle import nn

from .. import _paddle
from .._utils.tables import listed
from .._utils.tensors import FLOAT_DTYPES, nonzero
from ..asp.resuming import models_holding
from ..masks import binding_of
from ..model.existing import why_not_sparse
from ..model.layer_types import is_lora_linear, register_layer
from ..model.weights import NamedLayer, list_layers

# As in `lora_A`, `down_proj_lora_B`, `vera_d` and `lokr_w1`.
_ADAPTER_PARAMETER = re.compile(r"(^|_)(lora|vera|lokr)_")


def is_adapter_parameter(name: str) -> bool:
    """Whether a parameter's own name, without those of its layers, is that of an adapter's."""
    return bool(_ADAPTER_PARAMETER.search(name))


def is_lora_experts(layer: nn.Layer) -> bool:
    """Whether `layer` is PaddleFormers' stack of experts with a LoRA adapter for each."""
    return type(layer).__name__ == "LoRAMoeExperts"


def register_stacks(adapters: list[NamedLayer]) -> None:
    """Make `sparsify` know the stacked experts among these layers, whose class is a toolkit's."""
    for cls in {type(named.layer) for named in adapters if is_lora_experts(named.layer)}:
        register_layer(cls, {"gate_up_proj": 1, "down_proj": 1})


def adapters_in(model: nn.Layer) -> list[NamedLayer]:
    """Return the layers that hold an adapter of any kind."""
    return [named for named in list_layers(model) if _has_adapter(named.layer)]


def sparse_weights(layer: nn.Layer) -> list[str]:
    """Return the names of the sparse weights that a layer's adapter changes."""
    weights = ((name, _paddle.own_parameters(layer)[name]) for name in _base_weights(layer))
    return [name for name, own in weights if binding_of(own) or not why_not_sparse(nonzero(own))]


def lora_models(model: nn.Layer) -> list[nn.Layer]:
    """Return the `LoRAModel` objects in `model`, or else those that `model` is a part of."""

    def within(roots: list[nn.Layer]) -> list[nn.Layer]:
        layers = (layer for root in roots for layer in root.sublayers(include_self=True))
        return [layer for layer in layers if hasattr(type(layer), "mark_only_lora_as_trainable")]

    found = within([model]) or within(models_holding(model.parameters()))
    return [layer for layer in found if "lora_config" in vars(layer)]


def check_maskable(model: nn.Layer) -> None:
    """Raise ValueError if an adapter could fill in a sparse weight's zeros despite a mask."""
    adapters = adapters_in(model)
    sparse = [named for named in adapters if sparse_weights(named.layer)]
    faults = [f"{n}: {reason}" for n in sparse if (reason := _why_unmaskable(n.layer))]
    # A quantised weight is packed, so its zeros cannot be seen.
    faults += [f"{n}: has no float weight to mask" for n in adapters if not _base_weights(n.layer)]
    if faults:
        raise ValueError(
            "these adapters cannot train through a mask; use plain LoRA on float weights, take "
            "the layers out of target_modules, or leave them dense:" + listed(faults)
        )
    if sparse and any(getattr(own.lora_config, "loraga", False) for own in lora_models(model)):
        raise ValueError("LoRA-GA rewrites the base weights, zeros included; set loraga=False")


def _has_adapter(layer: nn.Layer) -> bool:
    names = _paddle.own_parameters(layer)
    can_merge = "merged" in vars(layer) and hasattr(type(layer), "merge")
    return any(map(is_adapter_parameter, names)) or (can_merge and bool(names))


def _base_weights(layer: nn.Layer) -> list[str]:
    """Return the names of a layer's float weights, without its adapter's and a quantiser's."""
    return [
        name
        for name, own in _paddle.own_parameters(layer).items()
        if own is not None and own.ndim > 1 and own.dtype in FLOAT_DTYPES
        if not is_adapter_parameter(name) and "scale" not in name
    ]


def _why_unmaskable(layer: nn.Layer) -> str | None:
    if not (is_lora_linear(layer) or is_lora_experts(layer)):
        return "not a LoRALinear or LoRAMoeExperts"
    if vars(layer).get("pissa"):
        return "PiSSA rewrites the base weight"
    for name in sparse_weights(layer):
        if reason := why_not_sparse(nonzero(getattr(layer, name))):
            return f"its mask cannot be found again from a saved weight with {reason}"
    return None
