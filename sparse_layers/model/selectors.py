"""Selectors: names, globs, classes and layer objects that pick out weights."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Union

from paddle import Tensor, nn

from .weights import WRAPPED, NamedLayer, Weight

Selector = Union[str, type[nn.Layer], nn.Layer]
Selectors = Union[Selector, Iterable[Selector]]


def select(
    selectors: Selectors, argument: str, named_layers: list[NamedLayer], weights: list[Weight]
) -> set[Weight]:
    """Return the weights that any of `selectors` picks, under any of their names.

    Raises:
        TypeError: For something that is not a selector.
        ValueError: For a selector that matches nothing. Both errors mention `argument`.
    """
    selected = set()
    for selector in _as_list(selectors, argument):
        picked = picked_by(selector, named_layers, weights)
        if picked is None:
            raise ValueError(_no_match_message(selector, argument, named_layers))
        selected |= picked
    return selected


def picked_by(
    selector: Selector, named_layers: list[NamedLayer], weights: list[Weight]
) -> set[Weight] | None:
    """Return the weights that one selector picks; None if it matches no weight and no layer."""
    matched = {named for named in named_layers if _matches_layer(selector, named)}
    picked = {
        weight
        for weight in weights
        for use in weight.uses
        if not matched.isdisjoint(use.owner.ancestry())
        or _matches_weight(selector, use.owner, use.attribute)
    }
    return picked if matched or picked else None


def covers(glob: str, key: str) -> bool:
    """Whether `glob` matches a state dict key, the key's layer, or a container of that layer."""
    return f"{key}.".startswith(f"{glob}.") or fnmatchcase(f"{key}.", f"{glob}.*")


def suggestion(misspelt: str, names: list[str], lister: str) -> str:
    """Return a "did you mean" hint, or if no name is close, say that `lister` lists the names."""
    close = difflib.get_close_matches(misspelt, names, n=1)
    return f'did you mean "{close[0]}"?' if close else f"{lister} lists the names"


def _as_list(selectors: object, argument: str) -> list[Selector]:
    """Return one or several selectors as a list; raise TypeError for an item of another type."""
    # Containers are iterable layers, and tensors are iterable too.
    single = (str, bytes, nn.Layer, Tensor, Mapping)
    several = isinstance(selectors, Iterable) and not isinstance(selectors, single)
    items = list(selectors) if several else [selectors]  # type: ignore[call-overload]
    for item in items:
        is_class = isinstance(item, type) and issubclass(item, nn.Layer)
        if not (is_class or isinstance(item, (str, nn.Layer))):
            got = item.__name__ if isinstance(item, type) else type(item).__name__
            raise TypeError(f"{argument} takes names, globs, layer classes and layers, got {got}")
    return items


def _matches_layer(selector: Selector, named: NamedLayer) -> bool:
    """Whether `selector` matches this layer itself, by class, identity, name or glob."""
    if isinstance(selector, type):
        return isinstance(named.layer, selector)
    if not isinstance(selector, str):
        return named.layer is selector
    spellings = [(named.name, selector), (_strip_wrappers(named.name), _strip_wrappers(selector))]
    return any(name == glob or fnmatchcase(name, glob) for name, glob in spellings)


def _matches_weight(selector: Selector, named: NamedLayer, attribute: str) -> bool:
    """Whether `selector` is a string such as "fc.weight" that names this parameter of the layer."""
    # The last part is literal, or a glob such as "*t" would match every ".weight".
    if not isinstance(selector, str):
        return False
    layer, _, last = selector.rpartition(".")
    return last == attribute and _matches_layer(layer, named)


def _strip_wrappers(name: str) -> str:
    """Remove from a dotted name the `_layers` containers that parallel wrappers add."""
    *containers, last = name.split(".")
    return ".".join([*(part for part in containers if part != WRAPPED), last])


def _no_match_message(selector: Selector, argument: str, named_layers: list[NamedLayer]) -> str:
    """Return the error message for a selector that matches no layer."""
    if isinstance(selector, type):
        return f"{argument}={selector.__name__} matches no layer: the model has none of that class"
    if not isinstance(selector, str):
        return f"{argument} holds a {type(selector).__name__} that is not part of the model"
    advice = suggestion(
        selector, [named.name for named in named_layers if named.name], "report(model)"
    )
    return f'{argument}="{selector}" matches no layer; {advice}'
