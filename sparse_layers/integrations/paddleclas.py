"""PaddleClas's `Engine`, for a configuration with a `Sparsity:` block."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

from paddle import nn, static
from ppcls.engine import engine
from ppcls.utils import logger, save_load

from ..config import from_config
from ..optimizer.decorating import decorate
from ..pruning import sparsify
from .ema import ModelEMA
from .inference import (
    apply_stored_masks,
    check_at_target,
    shrinking_exports,
    warn_if_short_of_target,
    without_masks,
)
from .merging import MergedModel
from .runs import block_in, progress_of, running_schedules

__all__ = ["Engine"]


class Engine(engine.Engine):
    """PaddleClas's `Engine`, which trains, evaluates and exports a sparse model.

    It loads the pretrained weights, merges parallel branches, and prunes, in that order. Its EMA
    follows the masks, and no checkpoint counts as the best until the schedule has ended.

    Raises:
        ValueError: If the `Sparsity:` block is missing or wrong, parallel branches are
            untrained, or a checkpoint to export is denser than the block asks for.

    Example:
        >>> Engine(config, mode="train").train()
    """

    def __init__(self, config: Any, mode: str = "train") -> None:
        self._block, settings = block_in(config), config["Global"]
        self._resumed = settings.get("checkpoints") if mode == "train" else None
        self._weights = self._resumed or settings.get("pretrained_model")
        self._first_eval_epoch = settings.get("start_eval_epoch", 0)
        self._example = static.InputSpec([1, *settings.get("image_shape", (3, 224, 224))])
        self._model: nn.Layer | None = None
        with _changed(settings, pretrained_model=None):
            super().__init__(config, mode)
        if mode == "train":
            for optimizer in self.optimizer:
                decorate(optimizer)
            if getattr(self, "ema", False):
                self.model_ema: Any = ModelEMA(self.model, self.model_ema.decay)
            self._train_epoch: Any = self.train_epoch_func  # type: ignore[has-type]
            self.train_epoch_func = Engine._train_and_report

    @property
    def model(self) -> nn.Layer:
        return self._model

    @model.setter
    def model(self, model: nn.Layer) -> None:
        # The one moment between building the model and building the optimizer that is ours.
        if self._model is None:
            self._prepare(model)
        self._model = model

    def train(self) -> None:
        with _changed(self.config["Global"], start_eval_epoch=self._first_eval_epoch):
            super().train()

    def export(self, *args: Any, **kwargs: Any) -> None:
        # PaddleClas would load the file again, and with it any values behind the masks.
        with _changed(self.config["Global"], pretrained_model=None), ExitStack() as stack:
            path = kwargs.get("save_path", args[0] if args else None)
            folder = os.path.dirname(path) if path else self.config["Global"]["save_inference_dir"]
            stack.enter_context(shrinking_exports(folder, self._block))
            if self.mode == "train":
                owner = (self.model_ema, "module") if self.ema else (self, "model")
                stack.enter_context(without_masks(*owner))
            super().export(*args, **kwargs)

    def _prepare(self, model: nn.Layer) -> None:
        merged, state = MergedModel(model), _read(self._weights) if self._weights else {}
        if self._resumed:
            merged.check_resumable(state, "Global.pretrained_model")
        if state:
            merged.load(state, lambda target: target.set_state_dict(state))
        apply_stored_masks(model, state)
        if self.mode != "train":
            check = check_at_target if self.mode == "export" else warn_if_short_of_target
            check(model, self._block, self._example)
            return
        if state and self.train_loss_func is not None and self.train_loss_func.parameters():
            self.train_loss_func.set_state_dict(state)
        merged.check_trained()
        batches = getattr(self, "iter_per_epoch", len(self.train_dataloader))
        steps = self.config["Global"]["epochs"] * (batches // getattr(self, "update_freq", 1))
        sparsify(model, **{"example": self._example} | from_config(self._block, steps=steps))

    def _train_and_report(self, epoch: int, print_batch_step: int) -> None:
        """Train for one epoch. Under a schedule, evaluate here, where no score can be the best."""
        self._train_epoch(self, epoch, print_batch_step)
        logger.info(f"[Train][Epoch {epoch}]{progress_of(self.model)}")
        settings, is_running = self.config["Global"], bool(running_schedules(self.model))
        settings["start_eval_epoch"] = sys.maxsize if is_running else self._first_eval_epoch
        is_due = settings["eval_during_train"] and epoch % settings["eval_interval"] == 0
        if is_running and is_due and epoch >= self._first_eval_epoch:
            score = self.eval(epoch)
            for rate in self.lr_sch:
                if type(rate).__name__ == "ReduceOnPlateau" and getattr(rate, "by_epoch", False):
                    rate.step(score)


@contextmanager
def _changed(settings: dict[str, Any], **values: Any) -> Iterator[None]:
    """Change some settings until the block ends."""
    before = {key: settings[key] for key in values if key in settings}
    settings.update(values)
    try:
        yield
    finally:
        settings.update(before)


def _read(path: str) -> dict[str, Any]:
    """Return the state dict at a path or URL, found as PaddleClas finds it."""
    state: dict[str, Any] = {}
    read = save_load.load_dygraph_pretrain
    if path.startswith("http"):
        read = getattr(save_load, "load_dygraph_pretrain_from_url", read)
    else:
        path = path.removesuffix(".pdparams")
    read(SimpleNamespace(set_dict=state.update), path)
    return state
