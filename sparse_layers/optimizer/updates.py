"""The weights that a decorated optimizer updates, and the optimizers that update a weight."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import Tensor

from .. import _paddle
from ..masks import Binding, ScheduleHooks, binding_of
from ..masks.distributed import Sharding


class DecoratedOptimizer:
    """The state that an optimizer's wrapped methods share."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.sharding = Sharding(optimizer)
        self.running: dict[int, Tensor] | None = None  # the weights of the update in progress

    def check_mode(self) -> None:
        refusal = self.sharding.refusal()
        if refusal and any(map(binding_of, self.sharding.parameters())):
            raise RuntimeError(refusal)

    def weights(self, named: Iterable[Tensor] = ()) -> dict[int, Tensor]:
        """By id: the optimizer's own, and those that a call has named."""
        return {id(weight): weight for weight in (*self.sharding.parameters(), *named)}

    def mask(self, weights: dict[int, Tensor]) -> None:
        tables = _paddle.master_weights(self.optimizer)
        # Backwards, since the last weights to be updated are the likeliest to be in the cache.
        for weight in reversed(weights.values()):
            if binding := binding_of(weight):
                binding.after_update(table[weight.name] for table in tables if weight.name in table)

    def mask_master_weights(self) -> None:
        if paddle.in_dynamic_mode() and _paddle.master_weights(self.optimizer):
            self.mask(self.weights())


@contextmanager
def claiming(runners: list[ScheduleHooks[Binding]]) -> Iterator[list[ScheduleHooks[Binding]]]:
    """Where two nested optimizers are both decorated, the outer one deals with a schedule."""
    own = [runner for runner in runners if not runner.is_claimed]
    try:
        for runner in own:
            runner.is_claimed = True
        yield own
    finally:
        for runner in own:
            runner.is_claimed = False


def mask_master_weights(weights: Iterable[Tensor]) -> None:
    """Bring the decorated optimizers that update any of `weights` in line with new masks."""
    for decorated in _updating(weights):
        decorated.mask_master_weights()


def copy_to_master_weights(tensors: list[Tensor]) -> None:
    """Give decorated optimizers' float32 copies new values, or the next update would undo them."""
    for decorated in _updating(tensors):
        own = decorated.weights()
        for table in _paddle.master_weights(decorated.optimizer):
            for tensor in tensors:
                master = table.get(tensor.name) if id(tensor) in own else None
                if master is not None and master.shape == tensor.shape:
                    paddle.assign(tensor.detach().astype(master.dtype), _paddle.alias(master))


def optimizers_of(weights: Iterable[Tensor]) -> list[Any]:
    """The decorated optimizers that update any of `weights`."""
    return [decorated.optimizer for decorated in _updating(weights)]


def _updating(weights: Iterable[Tensor]) -> list[DecoratedOptimizer]:
    ids = {id(weight) for weight in weights}
    found = _paddle.live_instances(DecoratedOptimizer) if ids else []
    return [decorated for decorated in found if not ids.isdisjoint(decorated.weights())]
