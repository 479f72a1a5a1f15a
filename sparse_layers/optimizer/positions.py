"""Schedules' positions, in the state dict of the optimizer that drives them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import paddle

from .. import _paddle
from .._utils.warnings import warn
from ..masks import Binding, ScheduleHooks, binding_of, schedules_of
from .updates import DecoratedOptimizer, claiming

_KEY = "sparse_layers_schedules"


def state_dict(decorated: DecoratedOptimizer, method: Any, /) -> Any:
    state, runners = method(), _schedules(decorated)
    # As text, which Paddle's writers and checkpoint tools pass on whole.
    return {**state, _KEY: json.dumps([c.position() for c in runners])} if runners else state


def set_state_dict(
    decorated: DecoratedOptimizer, method: Any, /, state_dict: Mapping[str, Any]
) -> Any:
    found = _schedules(decorated)
    if not found and _KEY in state_dict:
        warn(
            "this checkpoint holds a schedule's position, but the model has no schedule; to resume "
            "it, call sparsify with the schedule before you load"
        )
    with claiming(found) as runners:
        positions = _checked_positions(state_dict, runners)
        result = method({key: _paddle.untagged(v) for key, v in state_dict.items() if key != _KEY})
    for runner, position in zip(runners, positions):
        runner.resume(position)
    return result


def warn_if_lost(optimizer: Any) -> None:
    """For an optimizer that is about to be decorated."""
    if _KEY in _paddle.pending_state(optimizer):
        warn(
            "this optimizer's state was loaded before it was decorated, so the schedule's "
            "position is lost; load it again after sparsify and decorate"
        )


def _schedules(decorated: DecoratedOptimizer) -> list[ScheduleHooks[Binding]]:
    weights = decorated.weights().values() if paddle.in_dynamic_mode() else ()
    return schedules_of(map(binding_of, weights))


def _checked_positions(
    state_dict: Mapping[str, Any], runners: list[ScheduleHooks[Binding]]
) -> list[Any]:
    """One for each course; None if the checkpoint has none."""
    if not runners or _KEY not in state_dict:
        return [None] * len(runners)
    try:
        positions = list(json.loads(state_dict[_KEY]))
    except (TypeError, ValueError):
        raise ValueError(f'the optimizer\'s state is damaged under "{_KEY}"') from None
    if len(positions) != len(runners):
        raise ValueError(
            f"the checkpoint has {len(positions)} schedules, and the model {len(runners)}"
        )
    for runner, position in zip(runners, positions):
        runner.check_position(position)
    return positions
