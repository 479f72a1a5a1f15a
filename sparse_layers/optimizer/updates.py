"""The weights that a decorated optimizer updates, and the optimizers that update a weight."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import Tensor

from .. import _paddle
from .._utils.tensors import nonzero, overwrite, widened
from ..masks import Binding, ScheduleHooks, binding_of
from ..masks.distributed import Sharding

_decorated: _paddle.WeakRegistry[DecoratedOptimizer] = _paddle.WeakRegistry()


class DecoratedOptimizer:
    """The state that an optimizer's wrapped methods share."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.sharding, self.saves_positions = Sharding(optimizer), False
        self.running: dict[int, Tensor] | None = None  # the weights of the update in progress
        # The schedule positions in the last state dict, with the values that they had then.
        self.handed_out: dict[str, tuple[Tensor, int]] = {}
        self.waiting: list[Any] = []  # loaded positions whose schedules have not begun
        _decorated.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _decorated.add(self)

    def check_mode(self) -> None:
        """Raise RuntimeError if there are masked weights and the sharding settings break masks."""
        refusal = self.sharding.refusal()
        if refusal and any(map(binding_of, self.sharding.parameters())):
            raise RuntimeError(refusal)

    def weights(self, named: Iterable[Tensor] = ()) -> dict[int, Tensor]:
        """Return the optimizer's Parameters and the extra ones in `named`, by id."""
        return {id(weight): weight for weight in (*self.sharding.parameters(), *named)}

    def mask(self, weights: dict[int, Tensor]) -> None:
        """Zero the pruned values of `weights` and of their master copies."""
        tables = _paddle.master_weights(self.optimizer)
        # In reverse, because the weights updated last are the most likely to be in the CPU cache.
        for weight in reversed(weights.values()):
            if binding := binding_of(weight):
                binding.after_update(table[weight.name] for table in tables if weight.name in table)

    def follow_writes(self, weights: dict[int, Tensor]) -> None:
        """Bring all master copies up to date if a masked weight has been loaded or written to."""
        if _paddle.master_weights(self.optimizer):
            written = [b for b in map(binding_of, weights.values()) if b and b.was_written]
            for binding in written:
                binding.was_written = False
            if written:
                _update_masters(self.optimizer, weights.values())

    def mask_master_weights(self) -> None:
        """Mask the optimizer's weights and their master copies, if it keeps master copies."""
        if paddle.in_dynamic_mode() and _paddle.master_weights(self.optimizer):
            self.mask(self.weights())


@contextmanager
def claiming(runners: list[ScheduleHooks[Binding]]) -> Iterator[list[ScheduleHooks[Binding]]]:
    """Claim and yield the runners that no other optimizer has claimed, until the block ends.

    So when two nested optimizers are both decorated, only the outer one handles a schedule.
    """
    own = [runner for runner in runners if not runner.is_claimed]
    try:
        for runner in own:
            runner.is_claimed = True
        yield own
    finally:
        for runner in own:
            runner.is_claimed = False


def mask_master_weights(weights: Iterable[Tensor]) -> None:
    """Mask the master weights of the decorated optimizers that update any of `weights`."""
    for decorated in _find_decorated(weights):
        decorated.mask_master_weights()


def copy_to_master_weights(tensors: list[Tensor]) -> None:
    """Copy the values of `tensors` to their float32 master copies, in any optimizer.

    Otherwise the next update would overwrite the new values with the old ones.
    """
    # Paddle's own optimizers keep none for other types, which spares the search.
    has_halves = any(tensor.dtype in (paddle.float16, paddle.bfloat16) for tensor in tensors)
    for optimizer in (live_optimizers_of if has_halves else optimizers_of)(tensors):
        own = set(map(id, Sharding(optimizer).parameters()))
        _update_masters(optimizer, (tensor for tensor in tensors if id(tensor) in own))


def _update_masters(optimizer: Any, tensors: Iterable[Tensor]) -> None:
    """Overwrite each master value that no longer rounds to its tensor's. The rest keep all bits."""
    tables = _paddle.master_weights(optimizer)
    for tensor in tensors:
        for master in (table[tensor.name] for table in tables if tensor.name in table):
            if master.shape == tensor.shape:
                with _paddle.computing_on(master):
                    old, new = _paddle.alias(master), widened(_paddle.copy_beside(tensor, master))
                    has_changed = nonzero(widened(old.astype(tensor.dtype)) - new)
                    overwrite(master, paddle.where(has_changed, new, old))


def live_optimizers_of(weights: list[Tensor]) -> list[Any]:
    """Return the optimizers that update any of `weights`, decorated or not. This is slow."""
    ids = set(map(id, weights))
    found = [*(d.optimizer for d in all_decorated()), *_paddle.live_optimizers()] if ids else []
    unique = {id(optimizer): optimizer for optimizer in found}.values()
    return [own for own in unique if not ids.isdisjoint(map(id, Sharding(own).parameters()))]


def optimizers_of(weights: Iterable[Tensor]) -> list[Any]:
    """Return the decorated optimizers that update any of `weights`."""
    return [decorated.optimizer for decorated in _find_decorated(weights)]


def all_decorated() -> list[DecoratedOptimizer]:
    """Return every live `DecoratedOptimizer`."""
    return _decorated.alive()


def _find_decorated(weights: Iterable[Tensor]) -> list[DecoratedOptimizer]:
    """Return every live `DecoratedOptimizer` that updates any of `weights`."""
    ids = {id(weight) for weight in weights}
    found = all_decorated() if ids else []
    return [decorated for decorated in found if not ids.isdisjoint(decorated.weights())]
