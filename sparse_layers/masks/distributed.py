"""Keeping masks equal across replicas, and refusing the parallel modes that would lose them."""

from __future__ import annotations

from typing import Any

from paddle import Tensor, distributed

from .. import _paddle
from .._paddle import parallel


class Replicas:
    """Collective operations over the ranks that hold copies of a weight.

    Only the wrappers that `parallel` has noted count. Replicas hold equal
    weights, so magnitude pruning gives equal masks without communication. A user's function may
    depend on this rank's data or seed, so its results go through `agreed`.
    """

    def __init__(self) -> None:
        self._groups = parallel.replica_groups() if parallel.has_peers() else {}

    def has(self, weight: Tensor) -> bool:
        """Whether `weight` belongs to a model that is replicated across ranks."""
        return id(weight) in self._groups

    def agreed(self, weight: Tensor, values: Tensor) -> Tensor:
        """Return `values` broadcast from the first replica of `weight`. All replicas must call."""
        for group in self._groups.get(id(weight), ()):
            values = values.clone()
            distributed.broadcast(values, src=group.ranks[0], group=group)
        return values

    def summed(self, weight: Tensor, values: Tensor) -> Tensor:
        """Return `values` summed over the replicas of `weight`. All replicas must call."""
        for group in self._groups.get(id(weight), ()):
            values = values.clone()
            distributed.all_reduce(values, group=group)
        return values


class Sharding:
    """The sharded optimizers that take part in one optimizer's updates."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._found: list[Any] = []
        self._searched_for: object = self

    def parameters(self) -> list[Tensor]:
        """Return the Parameters that the optimizer updates, on this rank or another."""
        shared = (p for s in self._sharded_optimizers() for p in parallel.unsharded_parameters(s))
        found = (*_paddle.optimizer_parameters(self._optimizer), *shared)
        return list({id(parameter): parameter for parameter in found}.values())

    def refusal(self) -> str | None:
        """Return an error message if the current sharding settings would break masks, else None."""
        for sharded in self._sharded_optimizers():
            if parallel.overlaps_forward(sharded):
                return (
                    "sparse weights cannot train while sharding overlaps their broadcast or "
                    "all-gather with forward, since masking would race with it; turn that off"
                )
            if parallel.offloads(sharded):
                return (
                    "sparse weights cannot train with sharding's offload=True, which overwrites "
                    "them from unmasked copies; pass offload=False"
                )
        return None

    def is_active(self) -> bool:
        """Whether the optimizer is sharded across ranks."""
        return bool(self._sharded_optimizers())

    def note_step(self) -> None:
        """Find the sharded optimizers among an update's callers, which spares a heap search."""
        self._sharded_optimizers(in_step=True)

    def _sharded_optimizers(self, in_step: bool = False) -> list[Any]:
        """Return the sharded optimizers that share this optimizer's innermost optimizer."""
        # The search is slow, so it is repeated only when sharding replaces the parameter list.
        if parallel.has_peers():
            listed = _paddle.parameter_list(_paddle.nested_optimizers(self._optimizer)[-1])
            if listed is not self._searched_for:
                self._found = parallel.sharded_around(self._optimizer, in_step)
                self._searched_for = listed
        return self._found


def refuse_stage_3(weight: Tensor) -> None:
    """Raise RuntimeError if stage 3 sharding manages `weight`."""
    if parallel.is_released_between_uses(weight):
        raise RuntimeError(
            'sparse weights cannot train under stage 3 sharding (level="p_g_os"), which keeps them '
            'as slices that masks do not reach; use "os_g", "os" or fleet\'s sharding_degree'
        )


def refuse_slices(weight: Tensor) -> None:
    """Raise RuntimeError if this rank holds only a slice of a masked weight or its master copy."""
    refuse_stage_3(weight)
    if _paddle.is_sharded(weight):
        raise RuntimeError(
            "a sparse weight or its master copy has become a sharded distributed tensor, which "
            "masks do not reach; keep both replicated, or use fleet's tensor-parallel layers"
        )
