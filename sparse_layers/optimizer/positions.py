"""Saving and loading each schedule's position in an optimizer's state dict.

Paddle and its trainers parse every key of that dict, and accept only tensors. So version 2 stores
each number of a position as a tensor of one element, under a key that they read as one more scalar
of a weight's state: `<weight's name>_fp32_master_0_sparse_layers_v2_<schedule's index>_<field>`.
The fields are `step` and `fingerprint`, whose upper 32 bits count the skipped steps. A running
`SRSTE` adds `pruned<n>` for its nth weight, and `RigL` `mask<n>`, both in the weight's shape.
Version 1 was a JSON text under one key of its own.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import paddle

from .. import _paddle
from ..masks import Binding, ScheduleHooks, binding_of, schedules_of
from ..masks.schedule_entry import Position
from .updates import DecoratedOptimizer, all_decorated, claiming

_VERSION = 2
_VERSION_1_KEY = "sparse_layers_schedules"
# Only the end of a key is matched, since checkpoint tools rewrite its start.
_KEY = re.compile(r"sparse_layers_v(\d+)_(\d+)_(\w+)$")
_DAMAGED = "the optimizer's state holds a damaged schedule position"


class Saved(NamedTuple):
    """What a checkpoint holds for one schedule."""

    position: Position
    tensors: Mapping[str, Any]


def state_dict(decorated: DecoratedOptimizer, method: Any, /) -> Any:
    """Return the optimizer's state dict, with the positions of its schedules added."""
    catch_up(decorated)
    state, added = method(), {}
    for index, (runner, first_name) in enumerate(_runners_of(decorated).items()):
        step, fingerprint, skipped = runner.position()
        for field, value in {"step": step, "fingerprint": fingerprint | skipped << 32}.items():
            key = _key(first_name, index, field)
            added[key] = paddle.to_tensor(np.array([value], np.int64), place=paddle.CPUPlace())
            decorated.handed_out[key] = added[key], value
        added |= {_key(name, index, field): t for field, (name, t) in runner.tensors().items()}
    for key, tensor in added.items():
        tensor.name = key
    return {**state, **added} if added else state


def set_state_dict(
    decorated: DecoratedOptimizer, method: Any, /, state_dict: Mapping[str, Any]
) -> Any:
    """Load the optimizer's state dict, and resume its schedules at their saved positions."""
    state = {key: _paddle.untagged(value) for key, value in state_dict.items()}
    found, saved = list(_runners_of(decorated)), _saved_in(state)
    with claiming(found) as runners:
        if runners and saved and len(saved) != len(runners):
            raise ValueError(
                f"the checkpoint has {len(saved)} schedules, and the model {len(runners)}"
            )
        result = method({key: value for key, value in state.items() if not _is_position_key(key)})
    decorated.handed_out, decorated.waiting = {}, [] if found else saved
    for index, runner in enumerate(runners):
        position, tensors = saved[index] if saved else (None, None)
        runner.resume(position, tensors)
    return result


def take_loaded(decorated: DecoratedOptimizer) -> None:
    """Resume the schedules of a state that was loaded before `decorate`, now or as they begin."""
    pending = _paddle.pending_state(decorated.optimizer)
    decorated.waiting = _saved_in(pending)
    if decorated.waiting:  # Paddle expects moments in any state that is not empty
        own = {key: value for key, value in pending.items() if not _is_position_key(key)}
        _paddle.set_pending_state(decorated.optimizer, own)
    catch_up(decorated)


def catch_up(decorated: DecoratedOptimizer) -> None:
    """Resume the schedules whose positions have arrived by any way but their `set_state_dict`.

    Either a position was loaded before its schedule began, or a loader has written into the last
    state dict's tensors, as Paddle's distributed checkpoints do.
    """
    for runner in _runners_of(decorated) if decorated.waiting else ():
        taken = next((own for own in decorated.waiting if runner.resume_if_own(*own)), None)
        decorated.waiting = [saved for saved in decorated.waiting if saved is not taken]
    handed_out, decorated.handed_out = decorated.handed_out, {}
    if any(_as_int(tensor) != value for tensor, value in handed_out.values()):
        written = _saved_in({key: tensor for key, (tensor, _) in handed_out.items()})
        for runner, saved in zip(_runners_of(decorated), written):
            runner.resume(saved.position)


def catch_up_all() -> None:
    """Call `catch_up` for every decorated optimizer."""
    for decorated in all_decorated():
        catch_up(decorated)


def _key(weight_name: str, index: int, field: str) -> str:
    return f"{weight_name}_fp32_master_0_sparse_layers_v{_VERSION}_{index}_{field}"


def _runners_of(decorated: DecoratedOptimizer) -> dict[ScheduleHooks[Binding], str]:
    """Return each schedule of the optimizer's weights, with the name of its first weight."""
    found: dict[ScheduleHooks[Binding], str] = {}
    for weight in decorated.weights().values() if paddle.in_dynamic_mode() else ():
        for runner in schedules_of([binding_of(weight)]):
            found.setdefault(runner, weight.name)
    return found


def _is_position_key(key: object) -> bool:
    return key == _VERSION_1_KEY or _KEY.search(str(key)) is not None


def _saved_in(state: Mapping[str, Any]) -> list[Saved]:
    """Return the positions in an optimizer's state dict, of either version.

    Raises:
        ValueError: If a position is damaged, or of a newer version.
    """
    fields: dict[int, dict[str, Any]] = {}
    for key, value in state.items():
        if match := _KEY.search(str(key)):
            _check_version(int(match[1]), _VERSION)
            fields.setdefault(int(match[2]), {})[match[3]] = _paddle.untagged(value)
    if not fields and _VERSION_1_KEY in state:
        return [Saved(position, {}) for position in _version_1_positions(state[_VERSION_1_KEY])]
    try:
        return [Saved(_position_in(fields[index]), fields[index]) for index in range(len(fields))]
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{_DAMAGED}: {error!r}") from None


def _position_in(fields: Mapping[str, Any]) -> Position:
    skipped, fingerprint = divmod(_as_int(fields["fingerprint"]), 2**32)
    return Position(_as_int(fields["step"]), fingerprint, skipped)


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
