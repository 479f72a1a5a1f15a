"""Matching an export's `input_spec` to the arguments of a model's `forward`."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Union

from paddle import nn, static

from .. import _paddle
from ..data.examples import as_tensors

InputSpecs = Union[Sequence[Any], Mapping[str, Any], None]

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class _ByName(nn.Layer):
    """Calls a model with a list of inputs as keywords, which `paddle.jit.save` cannot do."""

    def __init__(self, model: nn.Layer, keywords: list[str]) -> None:
        super().__init__()
        self.model, self.keywords = model, keywords
        self.training = False

    def forward(self, inputs: list[Any]) -> Any:
        return self.model(**dict(zip(self.keywords, inputs)))

    def to_static_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Give `jit.save` the model's own keys, which the old IR records."""
        return self.model.to_static_state_dict(*args, **kwargs)


def bind_specs(model: nn.Layer, input_spec: object) -> tuple[nn.Layer, list[Any]]:
    """Return a layer and a list of specs that `paddle.jit.save` can take by position.

    A spec that is named after an argument of `forward` goes to that argument. The others fill the
    remaining arguments in order. The program's inputs keep the order of `input_spec`.

    Raises:
        TypeError: If `input_spec` is no list, dict, spec or tensor.
        ValueError: If the specs cannot be matched to the arguments.
    """
    parameters = inspect.signature(model.forward).parameters.values()
    positional = [p.name for p in parameters if p.kind in _POSITIONAL]
    keywords = {p.name for p in parameters if p.kind in _NAMED}
    takes_any_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters)
    takes_any_position = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    if isinstance(input_spec, static.InputSpec) or _paddle.is_eager(input_spec):
        input_spec = [input_spec]
    if isinstance(input_spec, Mapping):
        specs = as_tensors(dict(input_spec), model)
        if positional and keywords.isdisjoint(specs) and not takes_any_keyword:
            return model, [named(specs, positional[0])]  # forward takes the dict itself
        if not takes_any_keyword and (unknown := [key for key in specs if key not in keywords]):
            raise ValueError(f"input_spec names {unknown}, but forward takes {sorted(keywords)}")
        return _ByName(model, list(specs)), [list(named(specs, "").values())]
    if not isinstance(input_spec, (list, tuple)):
        raise TypeError(
            "input_spec must be a list or dict with an InputSpec or a tensor for each argument, "
            f"got {type(input_spec).__name__}"
        )
    specs = as_tensors(list(input_spec), model)
    names = [spec.name if isinstance(spec, static.InputSpec) else None for spec in specs]
    free = iter([name for name in positional if name not in names])
    spare = [name if takes_any_keyword else None for name in names]
    targets = [name if name in keywords else next(free, own) for name, own in zip(names, spare)]
    # Specs that are in order already, and may go on into `*args`, need no help.
    in_order = targets[: len(positional)] == positional[: len(specs)]
    if in_order and (takes_any_position or not any(targets[len(positional) :])):
        return model, specs
    bound = [target for target in targets if target]
    if len(set(bound)) < len(specs):
        raise ValueError(f"the specs named {names} do not match forward's arguments {positional}")
    return _ByName(model, bound), [list(map(named, specs, bound))]


def named(spec: Any, name: str) -> Any:
    """Return `spec` with a name for each tensor or nameless spec in it: `name`, or its dict key."""
    if isinstance(spec, static.InputSpec):
        return spec if spec.name else static.InputSpec(spec.shape, spec.dtype, name)
    if _paddle.is_eager(spec):
        return static.InputSpec.from_tensor(spec, name)
    if isinstance(spec, Mapping):
        return {key: named(item, str(key)) for key, item in spec.items()}
    if type(spec) in (list, tuple):
        return type(spec)(named(item, f"{name}_{index}") for index, item in enumerate(spec))
    return spec
