"""`new_pass("sparse_masks")`, which keeps a training program's pruned weights at zero."""

from __future__ import annotations

from typing import Any

from paddle.distributed.passes.pass_base import PassBase, register_pass

from .._paddle import programs
from .graph import excluded_in, has_updates, weights_of
from .resuming import mask_key

NAME = "sparse_masks"


@register_pass(NAME)
class SparseMasks(PassBase):
    """Gives each prunable weight a mask of ones, which `prune_model` fills in later.

    The weight and its master copies are multiplied by it at the end of the program. That is right
    wherever other passes put the update, before this one or after, and twice is harmless.
    """

    def apply(
        self, main_programs: list[Any], startup_programs: list[Any], context: Any = None
    ) -> Any:
        if not all(map(has_updates, main_programs)):
            raise ValueError(
                f'the pass "{NAME}" masks weights after their update, and this program has none '
                "yet; apply it after optimizer.minimize"
            )
        # In a context of its own, since Paddle skips any pass that follows a fusion pass.
        own = super().apply(main_programs, startup_programs)
        if context is not None and self not in context.passes:
            context.passes.append(self)
        return own if context is None else context

    def _check_self(self) -> bool:
        return True

    def _check_conflict(self, other_pass: Any) -> bool:
        return True

    def _apply_single_impl(self, main_program: Any, startup_program: Any, context: Any) -> None:
        excluded = set().union(*excluded_in(main_program, {}).values())
        for name, weight in weights_of(main_program).items():
            if weight.layout and weight.escapes and name not in excluded:
                programs.add_mask(
                    main_program, startup_program, weight.variable, mask_key(name), weight.masters
                )
