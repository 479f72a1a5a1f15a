"""Saving and loading each schedule's position in an optimizer's state dict.

Paddle and its trainers parse every key of that dict, and accept only tensors. So version 2 stores
each number of a position as a tensor of one element, under a key that they read as one more scalar
of a weight's state: `<weight's name>_fp32_master_0_sparse_layers_v2_<schedule's index>_<field>`.
Version 1 was a JSON text under one key of its own.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle

from .. import _paddle
from .._utils.warnings import warn
from ..masks import Binding, ScheduleHooks, binding_of, schedules_of
from ..masks.schedule_entry import Position
from .updates import DecoratedOptimizer, all_decorated, claiming

_VERSION = 2
_VERSION_1_KEY = "sparse_layers_schedules"
# Only the end of a key is matched, since checkpoint tools rewrite its start.
_KEY = re.compile(r"sparse_layers_v(\d+)_(\d+)_(\w+)$")
_DAMAGED = "the optimizer's state holds a damaged schedule position"


def state_dict(decorated: DecoratedOptimizer, method: Any, /) -> Any:
    """Return the optimizer's state dict, with the positions of its schedules added."""
    resume_if_loaded_in_place(decorated)
    state = method()
    for index, (runner, weight_name) in enumerate(_runners_of(decorated).items()):
        for field, value in runner.position()._asdict().items():
            key = f"{weight_name}_fp32_master_0_sparse_layers_v{_VERSION}_{index}_{field}"
            tensor = paddle.to_tensor(np.array([value], np.int64), place=paddle.CPUPlace())
            tensor.name = key
            decorated.handed_out[key] = tensor, value
    added = {key: tensor for key, (tensor, _) in decorated.handed_out.items()}
    return {**state, **added} if added else state


def set_state_dict(
    decorated: DecoratedOptimizer, method: Any, /, state_dict: Mapping[str, Any]
) -> Any:
    """Load the optimizer's state dict, and resume its schedules at their saved positions."""
    state = {key: _paddle.untagged(value) for key, value in state_dict.items()}
    found = list(_runners_of(decorated))
    if not found and any(map(_is_position_key, state)):
        warn(
            "this checkpoint holds a schedule's position, but the model has no schedule; to resume "
            "it, call sparsify with the schedule before you load"
        )
    with claiming(found) as runners:
        positions = _positions_in(state) if runners else []
        if positions and len(positions) != len(runners):
            raise ValueError(
                f"the checkpoint has {len(positions)} schedules, and the model {len(runners)}"
            )
        result = method({key: value for key, value in state.items() if not _is_position_key(key)})
    decorated.handed_out = {}
    for index, runner in enumerate(runners):
        runner.resume(positions[index] if positions else None)
    return result


def resume_if_loaded_in_place(decorated: DecoratedOptimizer) -> None:
    """Resume the schedules if a loader has written into the last state dict's tensors.

    Paddle's distributed checkpoints load in that way, and never call `set_state_dict`.
    """
    handed_out, decorated.handed_out = decorated.handed_out, {}
    if any(_as_int(tensor) != value for tensor, value in handed_out.values()):
        positions = _positions_in({key: tensor for key, (tensor, _) in handed_out.items()})
        for runner, position in zip(_runners_of(decorated), positions):
            runner.resume(position)


def resume_all_loaded_in_place() -> None:
    """Call `resume_if_loaded_in_place` for every decorated optimizer."""
    for decorated in all_decorated():
        resume_if_loaded_in_place(decorated)


def warn_if_lost(optimizer: Any) -> None:
    """Warn if a schedule's position was loaded into `optimizer` before it was decorated."""
    if any(map(_is_position_key, _paddle.pending_state(optimizer))):
        warn(
            "this optimizer's state was loaded before it was decorated, so the schedule's "
            "position is lost; load it again after sparsify and decorate"
        )


def _runners_of(decorated: DecoratedOptimizer) -> dict[ScheduleHooks[Binding], str]:
    """Return each schedule of the optimizer's weights, with the name of its first weight."""
    found: dict[ScheduleHooks[Binding], str] = {}
    for weight in decorated.weights().values() if paddle.in_dynamic_mode() else ():
        for runner in schedules_of([binding_of(weight)]):
            found.setdefault(runner, weight.name)
    return found


def _is_position_key(key: object) -> bool:
    return key == _VERSION_1_KEY or _KEY.search(str(key)) is not None


def _positions_in(state: Mapping[str, Any]) -> list[Position]:
    """Return the positions in an optimizer's state dict, of either version.

    Raises:
        ValueError: If a position is damaged, or of a newer version.
    """
    fields: dict[int, dict[str, Any]] = {}
    for key, value in state.items():
        if match := _KEY.search(str(key)):
            _check_version(int(match[1]), _VERSION)
            fields.setdefault(int(match[2]), {})[match[3]] = value
    if not fields and _VERSION_1_KEY in state:
        return _version_1_positions(state[_VERSION_1_KEY])
    try:
        return [
            Position(*(_as_int(fields[index][name]) for name in Position._fields))
            for index in range(len(fields))
        ]
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{_DAMAGED}: {error!r}") from None


def _version_1_positions(text: Any) -> list[Position]:
    """Read positions from the JSON text of version 1."""
    try:
        records = list(json.loads(text))
    except (TypeError, ValueError):
        raise ValueError(f'the optimizer\'s state is damaged under "{_VERSION_1_KEY}"') from None
    for record in records:
        if not isinstance(record, dict) or not all(
            isinstance(record.get(name), int) for name in ("version", "step")
        ):
            raise ValueError(f"{_DAMAGED}: {record!r}")
        _check_version(record["version"], 1)
    return [Position.of(record["step"], str(record.get("schedule"))) for record in records]


def _check_version(version: int, newest: int) -> None:
    if version > newest:
        raise ValueError(f"the schedule's position has version {version}; upgrade sparse_layers")


def _as_int(value: Any) -> int:
    """Return the number in a tensor or array of one element."""
    return int(np.asarray(value).item())
