"""Saving and loading each schedule's position (its step count) in an optimizer's state dict."""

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
    """Return the optimizer's state dict, with the positions of its schedules added."""
    state, runners = method(), _runners_of(decorated)
    # Stored as a string, which Paddle's writers and checkpoint tools leave unchanged.
    return {**state, _KEY: json.dumps([r.position() for r in runners])} if runners else state


def set_state_dict(
    decorated: DecoratedOptimizer, method: Any, /, state_dict: Mapping[str, Any]
) -> Any:
    """Load the optimizer's state dict, and resume its schedules at their saved positions."""
    found = _runners_of(decorated)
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
    """Warn if a schedule's position was loaded into `optimizer` before it was decorated."""
    if _KEY in _paddle.pending_state(optimizer):
        warn(
            "this optimizer's state was loaded before it was decorated, so the schedule's "
            "position is lost; load it again after sparsify and decorate"
        )


def _runners_of(decorated: DecoratedOptimizer) -> list[ScheduleHooks[Binding]]:
    """Return the runners of the schedules that the optimizer's weights are in."""
    weights = decorated.weights().values() if paddle.in_dynamic_mode() else ()
    return schedules_of(map(binding_of, weights))


def _checked_positions(
    state_dict: Mapping[str, Any], runners: list[ScheduleHooks[Binding]]
) -> list[Any]:
    """Return the validated saved position for each runner; all None if the checkpoint has none."""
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
