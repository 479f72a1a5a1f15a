"""ASP's process-wide excluded names and added layers, and its mask keys. No model is held here."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Callable

from numpy.typing import NDArray
from paddle import nn, static

from .. import _paddle
from .._paddle import programs
from ..patterns.layout import Layout
from .algorithms import MaskAlgo

PruningFunction = Callable[
    [NDArray[Any], int, int, MaskAlgo, str], tuple[NDArray[Any], NDArray[Any]]
]

_excluded: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()
_added: dict[str, PruningFunction | None] = {}


def set_excluded_layers(param_names: str | Iterable[str], main_program: Any = None) -> None:
    """Add names to the list of layers and parameters that `prune_model` leaves dense.

    Args:
        param_names: One name or several. Each is a whole generated name (`"linear_0"`,
            `"linear_0.w_0"`), or a structured name or glob as `sparsify` takes it.
        main_program: The program that the names apply to. Eager models use the default one.

    Raises:
        TypeError: For an argument of the wrong kind. No name is then added.
    """
    several = isinstance(param_names, Iterable) and not isinstance(param_names, (str, nn.Layer))
    names = list(param_names) if several else [param_names]
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"param_names takes strings, got {type(name).__name__}")
    _excluded.setdefault(_program_or_default(main_program), []).extend(map(str, names))


def reset_excluded_layers(main_program: Any = None) -> None:
    """Forget the excluded names of one program, or of all programs."""
    if main_program is None:
        _excluded.clear()
    else:
        _excluded.pop(_program_or_default(main_program), None)


def add_supported_layer(
    layer: nn.Layer | type[nn.Layer] | str, pruning_func: PruningFunction | None = None
) -> None:
    """Make `prune_model` prune another kind of layer, optionally with your own function.

    Args:
        layer: A layer class, an instance that stands for its class, or a generated name: of a
            type (`"my_layer"`), a layer (`"my_layer_0"`) or a parameter (`"my_layer_0.w_0"`).
        pruning_func: Called as `pruning_func(weight, m, n, mask_algo, param_name)` with a NumPy
            array and a `MaskAlgo`. It returns the pruned weight and its mask.

    Raises:
        TypeError: For an argument of the wrong kind.
    """
    cls = layer if isinstance(layer, type) else type(layer)
    if not (isinstance(layer, str) or issubclass(cls, nn.Layer)):
        raise TypeError(f"layer must be a layer, a layer class or a name, got {layer!r}")
    if not (pruning_func is None or callable(pruning_func)):
        raise TypeError(f"pruning_func must be a function, got {pruning_func!r}")
    _added[layer if isinstance(layer, str) else _paddle.generated_type_name(cls)] = pruning_func


def _program_or_default(program: Any) -> Any:
    """Return `program` after checking its type, or the default main program for None."""
    if program is not None and not programs.is_program(program):
        raise TypeError(f"main_program must be a Program, got {type(program).__name__}")
    return static.default_main_program() if program is None else program


def excluded_names(program: Any = None) -> list[str]:
    """Return the names excluded for `program`, or for the default main program."""
    return _excluded.get(_program_or_default(program), [])


def exclusions_elsewhere(program: Any) -> list[tuple[Any, list[str]]]:
    """Return the other programs with their excluded names, unless `program` was given its own."""
    return [] if program in _excluded else list(_excluded.items())


def mask_key(weight_name: str) -> str:
    """Return the name of a weight's mask in Paddle's ASP, in a state dict or a program."""
    return f"{weight_name}.asp_mask"


def is_mask_key(name: str) -> bool:
    return name.endswith(mask_key(""))


def names_parameter(name: str, parameter_name: str) -> bool:
    """Whether `name` is a parameter's generated name, or the generated name of its layer."""
    return f"{parameter_name}.".startswith(f"{name}.")


def refuse_unmatched(names: Iterable[str]) -> None:
    """Raise ValueError if any names are given. They are excluded names that match nothing."""
    if unmatched := sorted(set(names)):
        raise ValueError(
            f"the excluded names {unmatched} match nothing, so the layers that they stand for "
            'would be pruned; a name must be whole, such as "linear_0" or "head". Call '
            "asp.reset_excluded_layers(), and exclude the names that this model has"
        )


def added_name(parameter: Any, layer: nn.Layer | None = None) -> str | None:
    """Return the most specific `add_supported_layer` name that covers a parameter, or None."""
    owner, _, suffix = parameter.name.partition(".")
    names = [parameter.name] if parameter.shape else []
    is_weight = suffix.startswith("w_") or (len(parameter.shape) > 1 and suffix[:2] != "b_")
    if parameter.shape and is_weight:
        names.append(owner)
        if layer is not None:
            names += [layer.full_name(), *map(_paddle.generated_type_name, type(layer).__mro__)]
        names.append(owner.rpartition("_")[0])
    return next((name for name in names if name in _added), None)


def pruning_function(name: str | None) -> PruningFunction | None:
    """Return the user's pruning function that was added under `name`, or None."""
    return None if name is None else _added[name]


def assumed_layout(shape: Sequence[int]) -> Layout:
    """Guess the layout of a weight whose use is unknown.

    A weight with four axes is treated as a Conv2D kernel. Any other is reduced along axis 0.
    """
    if len(shape) == 4:
        return Layout.convolution(shape, 1, transposed=False)
    return Layout.along(shape, 0)
