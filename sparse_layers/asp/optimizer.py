"""ASP's `decorate`, which adds static programs and masks in checkpoints to the core `decorate`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import paddle
from paddle import nn, static

from .. import _paddle
from .._paddle import programs
from ..masks import binding_of
from ..optimizer import decorating
from . import mask_pass, resuming
from .registry import is_mask_key, mask_key

Optimizer = TypeVar("Optimizer")

_STATE_ATTRIBUTE = "_sparse_layers_asp"


def decorate(optimizer: Optimizer) -> Optimizer:
    """Make `optimizer` keep pruned weights at zero, in eager mode and in static programs.

    Its state dict then carries the masks, under the keys that Paddle's ASP uses. In a static
    program, decorate the outermost optimizer, the one whose `minimize` you call.

    Args:
        optimizer: A Paddle optimizer, or a wrapper such as `static.amp.decorate` returns.

    Returns:
        The same object.

    Raises:
        TypeError: If `optimizer` is not an optimizer.

    Example:
        >>> optimizer = asp.decorate(paddle.optimizer.SGD(parameters=model.parameters()))
    """
    # Static-mode wrappers have only `minimize`, so they would fail the core's check.
    if isinstance(optimizer, type) or not callable(getattr(optimizer, "minimize", None)):
        decorating.check_optimizer(optimizer)
    if _STATE_ATTRIBUTE in vars(optimizer):
        return optimizer
    state = vars(optimizer)[_STATE_ATTRIBUTE] = _State(optimizer)
    if _paddle.is_optimizer(optimizer):
        decorating.decorate(optimizer)
        if paddle.in_dynamic_mode():
            state.models()  # now, so that no training step has to search
        decorating.wrap_method(optimizer, "sharded_state_dict", _sharded_state_dict, state)
        for name in _paddle.UPDATE_METHODS:
            decorating.wrap_method(optimizer, name, _update, state)
        decorating.wrap_method(optimizer, "state_dict", _state_dict, state)
        for name in ("set_state_dict", "load_state_dict"):
            decorating.wrap_method(optimizer, name, _set_state_dict, state)
    decorating.wrap_method(optimizer, "minimize", _minimize)
    return optimizer


class _State:
    """The state shared by the wrapped methods of one decorated optimizer."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.has_updated = self.omits_masks = False
        self._models: _paddle.WeakRegistry[nn.Layer] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_models": None}  # a copy of the optimizer belongs to other layers

    def models(self) -> list[nn.Layer]:
        """Return the models of the optimizer's parameters, which the first call searches for."""
        if self._models is None:
            self._models = _paddle.WeakRegistry()
            for model in resuming.models_holding(decorating.parameters_of(self.optimizer)):
                self._models.add(model)
        return self._models.alive()


def _update(state: _State, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run an optimizer update. Before the first eager one, mask weights that are already N:M."""
    if not state.has_updated and paddle.in_dynamic_mode():
        resuming.adopt_zeros(
            decorating.parameters_of(state.optimizer, in_step=True), state.models()
        )
        state.has_updated = True
    return method(*args, **kwargs)


def _minimize(
    method: Any,
    /,
    loss: Any,
    startup_program: Any = None,
    parameter_list: Any = None,
    no_grad_set: Any = None,
    *,
    parameters: Any = None,
) -> Any:
    """Run the optimizer's `minimize`, then in static mode add the masking pass to the program."""
    # ASP and the static wrappers say `parameter_list`; Paddle's optimizers say `parameters`.
    chosen = parameters if parameter_list is None else parameter_list
    result = method(loss, startup_program, chosen, no_grad_set)
    if not paddle.in_dynamic_mode():
        startup = static.default_startup_program() if startup_program is None else startup_program
        mask_pass.apply(programs.program_of(loss), startup)
    return result


def _state_dict(state: _State, method: Any, /) -> dict[str, Any]:
    """Return the optimizer's state dict, with each weight's mask added under ASP's key."""
    saved = dict(method())
    for parameter in () if state.omits_masks else decorating.parameters_of(state.optimizer):
        if binding := binding_of(parameter):
            mask = binding.mask.clone().astype(parameter.dtype)
            mask.name = mask_key(parameter.name)
            saved[mask.name] = mask
    return saved


def _sharded_state_dict(state: _State, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Return the sharded state without ASP's keys, which Paddle cannot parse.

    The masks are in the model's sharded state dict.
    """
    state.omits_masks = True
    try:
        return method(*args, **kwargs)
    finally:
        state.omits_masks = False


def _set_state_dict(state: _State, method: Any, /, state_dict: Mapping[str, Any]) -> Any:
    """Load an optimizer's state dict, and apply the masks in it to the optimizer's weights."""
    state_dict = {key: _paddle.untagged(value) for key, value in state_dict.items()}
    updates = resuming.saved_masks(
        decorating.parameters_of(state.optimizer), state.models(), state_dict
    )
    result = method({k: v for k, v in state_dict.items() if not is_mask_key(k)})
    resuming.install(updates)
    return result
