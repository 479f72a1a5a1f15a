"""A deep copy that follows closures, and that shares what cannot be copied."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

from paddle import Tensor, nn

T = TypeVar("T")
Memo = dict[int, Any]  # each copy, by the id of its original

_NEVER_COPIED = (type, ModuleType, FunctionType, str, bytes, int, float, type(None))


def deep_copy(value: T, memo: Memo | None = None) -> T:
    """Return a deep copy of `value`, in which `memo` gives the copies of some objects.

    Unlike in `copy.deepcopy`, a function that refers to a copied object gets the copy in its place,
    and an object that cannot be copied, such as a lock or an open file, is shared.
    """
    memo = {} if memo is None else memo
    given = dict(memo)
    try:
        result = copy.deepcopy(value, memo)
    except Exception:
        memo.clear()
        memo.update(given | _stand_ins(value, given))
        result = copy.deepcopy(value, memo)
    _Redirection(memo).apply()
    return result


def _stand_ins(root: object, given: Memo) -> Memo:
    """Return a stand-in for each object inside `root` that `deepcopy` fails on."""
    found: Memo = {}
    # A trial copy takes every object that was visited as it is, and so tests one object alone.
    visited = dict(given)

    def visit(value: Any) -> None:
        if id(value) in visited or isinstance(value, _NEVER_COPIED):
            return
        visited[id(value)] = value
        if isinstance(value, Tensor):
            if not value.is_leaf:  # such as an output that a layer has kept
                found[id(value)] = value.detach().clone()
            return
        for part in _parts_of(value):
            visit(part)
        if not isinstance(value, (nn.Layer, dict, list, tuple, set)):
            del visited[id(value)]
            try:
                copy.deepcopy(value, visited)
            except Exception:
                found[id(value)] = value
            visited[id(value)] = value

    visit(root)
    return found


def _parts_of(value: Any) -> Iterable[Any]:
    """Return the items of a container and the attributes of an object."""
    items = value.values() if isinstance(value, dict) else ()
    items = value if isinstance(value, (list, tuple, set)) else items  # type: ignore[assignment]
    return [*items, *getattr(value, "__dict__", {}).values()]


class _Redirection:
    """Replaces the functions inside a finished copy by ones that refer to the copy."""

    def __init__(self, memo: Memo) -> None:
        # `deepcopy` keeps the originals alive in a list under the memo's own id.
        self._copies = {key: value for key, value in memo.items() if key != id(memo)}
        self._done: Memo = {}
        self._originals: list[Any] = []  # kept alive, so that their ids stay theirs

    def apply(self) -> None:
        """Redirect the functions in every container and object that was copied."""
        for key, holder in self._copies.items():
            if id(holder) == key or isinstance(holder, Tensor):
                continue
            for table in (holder, getattr(holder, "__dict__", None)):
                if isinstance(table, (dict, list)):
                    slots = dict.items(table) if isinstance(table, dict) else enumerate(table)
                    for slot, item in list(slots):
                        is_shared = isinstance(item, (FunctionType, MethodType, partial, tuple))
                        if is_shared and (new := self._redirected(item)) is not item:
                            table[slot] = new

    def _redirected(self, value: Any) -> Any:
        """Return `value` with copies in place of originals; `value` itself if it holds none."""
        if id(value) in self._copies:
            copied = self._copies[id(value)]
            if not isinstance(copied, (MethodType, partial, tuple)):
                return copied
            value = copied
        if id(value) not in self._done:
            self._originals.append(value)
            self._done[id(value)] = value  # for a function that refers to itself
            self._done[id(value)] = self._rebuilt(value)
        return self._done[id(value)]

    def _rebuilt(self, value: Any) -> Any:
        """Return a new function or container if any part of `value` is redirected."""
        if isinstance(value, FunctionType):
            return self._rebuilt_function(value)
        if isinstance(value, MethodType):
            parts = self._changed([value.__func__, value.__self__])
            return MethodType(*parts) if parts else value
        if type(value) is partial:
            parts = self._changed([value.func, value.args, value.keywords])
            return partial(parts[0], *parts[1], **parts[2]) if parts else value
        if type(value) in (list, tuple) and (parts := self._changed(value)):
            return type(value)(parts)
        if type(value) is dict and (parts := self._changed(value.values())):
            return dict(zip(value, parts))
        return value

    def _rebuilt_function(self, function: FunctionType) -> FunctionType:
        """Return `function` with its closure, defaults and global variables redirected."""
        cells = list(function.__closure__ or ())
        for index, cell in enumerate(cells):
            with suppress(ValueError):  # an empty cell
                if parts := self._changed([cell.cell_contents]):
                    cells[index] = CellType(*parts)
        scope = function.__globals__
        names = (name for name in function.__code__.co_names if name in scope)
        layers = {n: scope[n] for n in names if isinstance(scope[n], (nn.Layer, Tensor))}
        defaults = [function.__defaults__, function.__kwdefaults__]
        parts = self._changed([*defaults, layers])
        if not parts and all(a is b for a, b in zip(cells, function.__closure__ or ())):
            return function
        positional, keywords, new_layers = parts or [*defaults, layers]
        scope = scope if new_layers is layers else {**scope, **new_layers}
        result = FunctionType(function.__code__, scope, None, positional, tuple(cells) or None)
        result.__kwdefaults__ = keywords
        vars(result).update(self._redirected(vars(function)))
        return result

    def _changed(self, values: Iterable[Any]) -> list[Any] | None:
        """Return `values` redirected, or None if that changes none of them."""
        pairs = [(value, self._redirected(value)) for value in values]
        return [new for _, new in pairs] if any(old is not new for old, new in pairs) else None
