"""`prune_model`, which validates its arguments and dispatches to eager or static pruning."""

from __future__ import annotations

from typing import Any

import paddle
from numpy.typing import NDArray
from paddle import nn

from .. import _paddle
from .._paddle import programs
from .._utils.arguments import as_keyword, checked_flag, checked_int
from .algorithms import MaskAlgo
from .dynamic import prune_layers
from .parameters import excluded_in, program_using
from .registry import excluded_names
from .request import PruneRequest
from .static import prune_program

_ALGORITHMS = {algorithm.name.lower(): algorithm for algorithm in MaskAlgo}


def prune_model(
    model: Any, n: int = 2, m: int = 4, mask_algo: str = "mask_1d", with_mask: bool = True
) -> dict[str, NDArray[Any]]:
    """Prune a model's Linear, Conv2D and `add_supported_layer` weights by magnitude.

    Args:
        model: A `paddle.nn.Layer`, or a static `Program` whose startup program has run. In static
            mode a layer stands for its whole program.
        n: Zeros in each group for `"mask_1d"`; kept weights for the 2-D algorithms.
        m: Size of a group.
        mask_algo: `"mask_1d"`, `"mask_2d_greedy"` or `"mask_2d_best"`.
        with_mask: Keep the weights pruned through training. False only writes the zeros.

    Returns:
        The masks, as arrays of ones and zeros, by the generated names of their weights.

    Raises:
        TypeError: For an argument of the wrong kind.
        ValueError: For a bad `n`, `m` or `mask_algo`, weights that are not finite, or a call that
            would prune nothing.
        RuntimeError: For a program that has no values or no masks yet. An error changes nothing.

    Example:
        >>> optimizer = asp.decorate(optimizer)
        >>> masks = asp.prune_model(model)
    """
    algorithm = as_keyword(mask_algo)
    if not isinstance(algorithm, str) or algorithm not in _ALGORITHMS:
        raise ValueError(f"mask_algo must be one of {list(_ALGORITHMS)}, got {mask_algo!r}")
    request = PruneRequest(
        checked_int(n, "n"),
        checked_int(m, "m"),
        _ALGORITHMS[algorithm],
        checked_flag(with_mask, "with_mask") if isinstance(with_mask, str) else with_mask,
    )
    if programs.is_program(model):
        return prune_program(model, request, excluded_in(model, {}, excluded_names(model)))
    if not isinstance(model, nn.Layer):
        hint = "; pass its .network" if isinstance(model, paddle.Model) else ""
        raise TypeError(f"model must be a Layer or a Program, got {type(model).__name__}{hint}")
    named = dict(model.named_parameters())
    if all(map(_paddle.is_eager, named.values())):
        return prune_layers(model, request)
    structured = {name: parameter.name for name, parameter in named.items()}
    variables = list(named.values())
    program = program_using(variables)
    # `program` may be one that the user never sees, as under `paddle.Model`, so read the exclusions
    # of the parameters' own program and of the default program.
    names = [*excluded_names(programs.program_of(variables[0])), *excluded_names()]
    return prune_program(program, request, excluded_in(program, structured, names))
