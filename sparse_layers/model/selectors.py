"""Selectors: names, globs, classes and layer objects that pick out weights."""

from __future__ import annotations

import difflib
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase, translate
from typing import Union

from paddle import Tensor, nn

from .weights import WRAPPED, NamedLayer, Weight

Selector = Union[str, type[nn.Layer], nn.Layer]
Selectors = Union[Selector, Iterable[Selector]]


class Selection:
    """Resolves selectors against one model. A name costs the same in a model of any size."""

    def __init__(self, named_layers: list[NamedLayer], weights: list[Weight]) -> None:
        self._named_layers = named_layers
        self._by_name: dict[str, list[NamedLayer]] = defaultdict(list)
        self._by_layer: dict[int, list[NamedLayer]] = defaultdict(list)
        for named in named_layers:
            self._by_layer[id(named.layer)].append(named)
            for name in {named.name, _strip_wrappers(named.name)}:
                self._by_name[name].append(named)
        self._names = sorted(self._by_name)
        self._inside: dict[NamedLayer, set[Weight]] = defaultdict(set)
        self._by_attribute: dict[str, dict[NamedLayer, Weight]] = defaultdict(dict)
        for weight in weights:
            for use in weight.uses:
                self._by_attribute[use.attribute][use.owner] = weight
                for container in use.owner.ancestry():
                    self._inside[container].add(weight)

    def select(self, selectors: Selectors, argument: str) -> set[Weight]:
        """Return the weights that any of `selectors` picks, under any of their names.

        Raises:
            TypeError: For something that is not a selector.
            ValueError: For a selector that matches nothing. Both errors mention `argument`.
        """
        selected = set()
        for selector in as_list(selectors, argument):
            picked = self.picked_by(selector)
            if picked is None and isinstance(selector, str) and selector.strip():
                picked = self.picked_by(selector.strip())
            if picked is None:
                raise ValueError(_no_match_message(selector, argument, self._named_layers))
            selected |= picked
        return selected

    def picked_by(self, selector: Selector) -> set[Weight] | None:
        """Return the weights that one selector picks; None if it matches no weight and no layer."""
        matched = self._layers_matching(selector)
        picked = set().union(*(self._inside[named] for named in matched))
        if isinstance(selector, str):
            # The last part is literal, or a glob such as "*t" would match every ".weight".
            layer, _, attribute = selector.rpartition(".")
            if owners := self._by_attribute.get(attribute):
                picked |= {owners[n] for n in self._layers_matching(layer) if n in owners}
        return picked if matched or picked else None

    def _layers_matching(self, selector: Selector) -> list[NamedLayer]:
        """Return the layers that `selector` itself matches, by class, identity, name or glob."""
        if isinstance(selector, type):
            return [named for named in self._named_layers if isinstance(named.layer, selector)]
        if not isinstance(selector, str):
            return self._by_layer.get(id(selector), [])
        names = {n for glob in {selector, _strip_wrappers(selector)} for n in self._matching(glob)}
        return [named for name in names for named in self._by_name.get(name, ())]

    def _matching(self, glob: str) -> list[str]:
        """Return `glob` itself, and the layer names that it matches."""
        prefix = re.split(r"[*?[]", glob)[0]
        if prefix == glob:
            return [glob]
        start, end = (bisect_left(self._names, prefix + after) for after in ("", "\U0010ffff"))
        return [glob, *filter(re.compile(translate(glob)).match, self._names[start:end])]


def selector_for(weight: Weight) -> str:
    """Return a name that picks this weight alone: its layer's, if that is enough."""
    owner, attribute = weight.main_use.owner, weight.main_use.attribute
    others = (p for p in owner.layer.parameters() if p is not weight.tensor and p.ndim > 1)
    is_enough = owner.name and next(others, None) is None
    return owner.name if is_enough else f"{owner.name}.{attribute}".removeprefix(".")


def covers(glob: str, key: str) -> bool:
    """Whether `glob` matches a state dict key, the key's layer, or a container of that layer."""
    return f"{key}.".startswith(f"{glob}.") or fnmatchcase(f"{key}.", f"{glob}.*")


def suggestion(misspelt: str, names: list[str], lister: str) -> str:
    """Return a "did you mean" hint, or if no name is close, say that `lister` lists the names."""
    close = difflib.get_close_matches(misspelt, names, n=1)
    return f'did you mean "{close[0]}"?' if close else f"{lister} lists the names"


def as_list(selectors: object, argument: str) -> list[Selector]:
    """Return one or several selectors as a list; raise TypeError for an item of another type."""
    # Containers are iterable layers, and tensors are iterable too.
    single = (str, bytes, nn.Layer, Tensor, Mapping)
    several = isinstance(selectors, Iterable) and not isinstance(selectors, single)
    items = list(selectors) if several else [selectors]  # type: ignore[call-overload]
    # A Sequential's layers are named by their numbers, which YAML gives as integers.
    items = [str(item) if type(item) is int else item for item in items]
    for item in items:
        is_class = isinstance(item, type) and issubclass(item, nn.Layer)
        if not (is_class or isinstance(item, (str, nn.Layer))):
            got = item.__name__ if isinstance(item, type) else type(item).__name__
            raise TypeError(f"{argument} takes names, globs, layer classes and layers, got {got}")
    return items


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
