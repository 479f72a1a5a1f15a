"""The callback for `paddle.Model.fit`."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any

import paddle

from .. import _paddle
from .._paddle.instances import callers
from .._utils.files import PathLike
from ..config import from_config
from ..pruning import sparsify
from .runs import checked_config, masked_share, running_schedules, warn_if_unfinished


class SparsityCallback(paddle.callbacks.Callback):
    """Prunes a `paddle.Model` when `fit` begins, and adds `sparsity` to each epoch's logs.

    Paddle's `EarlyStopping` neither stops the run nor saves a best model until the schedule ends.

    Args:
        config: A `Sparsity:` block, as `from_config` takes it.
        steps: The number of updates in the whole run. By default, those of this call to `fit`.
        resume: A checkpoint from `Model.save`, which is loaded once the masks are in place. If this
            `fit` runs only the remaining epochs, give `steps` too.

    Example:
        >>> model.fit(data, epochs=10, callbacks=[SparsityCallback({"pattern": "2:4"})])
    """

    def __init__(
        self, config: Mapping[str, Any], *, steps: int | None = None, resume: PathLike | None = None
    ) -> None:
        super().__init__()
        self._config, self._steps, self._resume = checked_config(config), steps, resume
        self._is_holding_back = False

    def on_train_begin(self, logs: Any = None) -> None:
        optimizer, accumulated, inputs = _paddle.fit_settings(self.model)
        steps = self._updates(accumulated) if self._steps is None else self._steps
        keywords = from_config(self._config, steps=steps)
        keywords.setdefault("example", inputs or None)
        if self._resume is not None:
            # The weights first, since a pattern may depend on them.
            self.model.load(os.fspath(self._resume), reset_optimizer=True)
        sparsify(self.model.network, optimizer=optimizer, **keywords)
        if self._resume is not None:
            self.model.load(os.fspath(self._resume))
        self._resume = None  # a later `fit` must not go back to it

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs is not None:
            logs["sparsity"] = masked_share(self.model.network)

    def on_eval_begin(self, logs: Any = None) -> None:
        is_running = bool(running_schedules(self.model.network))
        for stopper in _early_stoppers():
            if is_running:
                # No score beats NaN, and no patience runs out from minus infinity.
                stopper.best_value, stopper.wait_epoch = math.nan, -math.inf
            elif self._is_holding_back:
                stopper.on_train_begin()
        self._is_holding_back = is_running

    def on_train_end(self, logs: Any = None) -> None:
        warn_if_unfinished(self.model.network)

    def _updates(self, accumulated: int) -> int | None:
        """Return the number of updates in this `fit`, or None if its data has no length."""
        batches, limit = self.params["steps"], self.model.num_iters
        if batches is None:
            return limit and limit // accumulated
        epochs, rest = (self.params["epochs"], 0) if limit is None else divmod(limit, batches)
        return epochs * math.ceil(batches / accumulated) + rest // accumulated


def _early_stoppers() -> list[Any]:
    """Return the `EarlyStopping` callbacks that are run together with the calling callback."""
    callbacks = (own for group in callers("CallbackList") for own in group.callbacks)
    return [own for own in callbacks if isinstance(own, paddle.callbacks.EarlyStopping)]
