"""Listing a model's layers and weights, under all of their names."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod

import paddle
from paddle import Tensor, nn

from .. import _paddle
from .._paddle import parallel
from .._utils.tensors import FLOAT_DTYPES
from ..masks import Binding, binding_of
from ..patterns.layout import Layout
from .layer_types import (
    FROM_PROGRAM,
    TIED,
    is_embedding,
    layouts_of,
    why_dense_by_default,
    why_unmaskable,
    why_unsupported,
)

WRAPPED = "_layers"  # where DataParallel and fleet's wrappers keep the model
_REASONS_ATTRIBUTE = "_sparse_layers_dense"
LARGEST_CONSTANT_TABLE = 256  # values


@dataclass(frozen=True, eq=False)
class NamedLayer:
    """A layer with its name and parent in the model. A layer used twice has two of these."""

    layer: nn.Layer
    name: str
    parent: NamedLayer | None

    def ancestry(self) -> list[NamedLayer]:
        """Return this named layer and its containers, innermost first."""
        return [self, *(self.parent.ancestry() if self.parent else ())]

    def __str__(self) -> str:
        kind = type(self.layer).__name__
        return f'layer "{self.name}" ({kind})' if self.name else kind


@dataclass(frozen=True, eq=False)
class LayerUse:
    """One use of a weight by a layer: the layer, the attribute name and the layout."""

    owner: NamedLayer
    attribute: str
    layout: Layout | None  # None if the layer's type does not say how it uses the weight

    @property
    def key(self) -> str:
        """The weight's key in the state dict."""
        return f"{self.owner.name}.{self.attribute}".removeprefix(".")


@dataclass(frozen=True, eq=False)
class Weight:
    """A parameter with two or more axes, or one registered as prunable, and the layers using it."""

    tensor: Tensor
    uses: list[LayerUse] = field(default_factory=list)

    @property
    def main_use(self) -> LayerUse:
        """The use that names the weight: the first with a layout, else the first."""
        return next((use for use in self.uses if use.layout), self.uses[0])

    @property
    def binding(self) -> Binding | None:
        return binding_of(self.tensor)

    def values(self) -> Tensor:
        """Return the values to prune, with any values that a pending load has zeroed restored."""
        return self.binding.unpruned_values() if self.binding else self.tensor

    def obstacle(self) -> str | None:
        """Return the reason why no pattern can apply to this weight, or None."""
        for use in self.uses:
            if reason := why_unmaskable(use.owner.layer):
                return reason
            ancestors = [named.layer for named in use.owner.ancestry()]
            if any(map(parallel.is_copied_across_stages, ancestors, ancestors[1:])):
                return "shared between pipeline stages, which could not agree on its mask"
        use = self.main_use
        if use.layout is None:
            return why_unsupported(use.owner.layer, use.attribute)
        if self.tensor.dtype not in FLOAT_DTYPES:
            return "not a floating-point weight"
        if 0 in self.tensor.shape:
            return "empty weight"
        if not _paddle.has_values(self.tensor):
            return "holds no local values: not initialised yet, or a sharded distributed tensor"
        return None

    def why_dense_by_default(self) -> str | None:
        """Return the reason why this weight stays dense unless it is forced, or None."""
        for use in self.uses:
            if is_embedding(use.owner.layer) and not use.layout:
                return TIED
            if use.layout and (reason := why_dense_by_default(use.owner.layer, use.layout)):
                return reason
        layout = self.main_use.layout
        is_small = layout and layout.stack[1] == 1 and prod(layout.shape) <= LARGEST_CONSTANT_TABLE
        if is_small and self.tensor.stop_gradient:
            return "small, frozen and with one output, so a table of constants"
        return None

    def is_frozen(self) -> bool:
        """Whether the user keeps the weight from training. An exported program has no teacher."""
        containers = (named.layer for named in self.main_use.owner.ancestry())
        return self.tensor.stop_gradient and not any(FROM_PROGRAM in vars(c) for c in containers)

    def remember_reason(self, reason: str) -> None:
        """Store on the layer the reason why `sparsify` skipped this weight, for the report."""
        use = self.main_use
        vars(use.owner.layer).setdefault(_REASONS_ATTRIBUTE, {})[use.attribute] = reason

    def recalled_reason(self) -> str | None:
        """Return the stored reason why `sparsify` skipped this weight, or None."""
        use = self.main_use
        return vars(use.owner.layer).get(_REASONS_ATTRIBUTE, {}).get(use.attribute)

    def __str__(self) -> str:
        return f"{self.main_use.attribute} of {self.main_use.owner}"


def forget_reasons(layer: nn.Layer) -> None:
    """Delete the stored reasons why `sparsify` skipped this layer's weights."""
    vars(layer).pop(_REASONS_ATTRIBUTE, None)


def list_layers(model: nn.Layer) -> list[NamedLayer]:
    """Return a `NamedLayer` for `model` and for each use of a sublayer, parents first.

    Raises:
        TypeError: If `model` is not a layer.
        RuntimeError: In static mode, or during tracing.
    """
    if not isinstance(model, nn.Layer):
        hint = "; pass its .network" if isinstance(model, paddle.Model) else ""
        raise TypeError(f"model must be a paddle.nn.Layer, got {type(model).__name__}{hint}")
    if not paddle.in_dynamic_mode():
        raise RuntimeError(
            "sparse_layers works on eager models: call it before to_static or jit.save traces "
            "the model; after paddle.enable_static(), use sparse_layers.asp"
        )
    named_layers, stack = [], [NamedLayer(model, "", None)]
    while stack:
        named = stack.pop()
        named_layers.append(named)
        ancestors = {id(outer.layer) for outer in named.ancestry()}
        children = _paddle.children(named.layer)
        for key, child in reversed(children):
            if id(child) not in ancestors:
                is_wrapper = key == WRAPPED and not named.name and len(children) == 1
                name = "" if is_wrapper else f"{named.name}.{key}" if named.name else key
                stack.append(NamedLayer(child, name, named))
    return named_layers


def list_weights(
    named_layers: list[NamedLayer],
    assume: Callable[[nn.Layer, Tensor], Layout | None] | None = None,
) -> list[Weight]:
    """Return the weights of these layers. A shared weight is listed once.

    `assume` may give a layout to a parameter that has none from its layer's type.
    """
    found: dict[int, Weight] = {}
    for named in named_layers:
        try:
            layouts = layouts_of(named.layer)
        except ValueError as error:
            raise ValueError(f"{named}: {error}") from None
        for attribute, tensor in _paddle.own_parameters(named.layer).items():
            if tensor is not None:
                weight = found.setdefault(id(tensor), Weight(tensor))
                # A wrapper that has taken over a masked weight, as QAT's do, uses it as before.
                inherited = weight.binding.layout if weight.binding else None
                layout = layouts.get(attribute, inherited)
                if layout is None and assume:
                    layout = assume(named.layer, tensor)
                weight.uses.append(LayerUse(named, attribute, layout))
    return [w for w in found.values() if len(w.tensor.shape) > 1 or w.main_use.layout]
