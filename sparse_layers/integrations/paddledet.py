"""PaddleDetection's `Trainer`, for a configuration with a `Sparsity:` block."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import paddle
from paddle import nn, static
from ppdet import engine
from ppdet.utils import checkpoint, logger

from ..config import from_config
from ..pruning import sparsify
from .inference import (
    apply_stored_masks,
    check_at_target,
    shrinking_exports,
    warn_if_short_of_target,
    without_masks,
)
from .merging import MergedModel
from .runs import bindings_in, block_in, progress_of, running_schedules

__all__ = ["Trainer"]

_USUAL_SIDE = 640  # of an image
_log = logger.setup_logger("ppdet.sparsity")


class Trainer(engine.Trainer):
    """PaddleDetection's `Trainer`, which trains, evaluates and exports a sparse model.

    It loads the pretrained weights, merges parallel branches, and prunes, in that order. Its EMA
    follows the masks, and no checkpoint counts as the best until the schedule has ended.

    Raises:
        ValueError: If the `Sparsity:` block is missing or wrong, there is a `slim` strategy,
            parallel branches are untrained, or a model to export is denser than the block asks for.

    Example:
        >>> trainer = Trainer(cfg, mode="train")
        >>> trainer.load_weights(cfg.pretrain_weights)
        >>> trainer.train()
    """

    def __init__(self, cfg: Any, mode: str = "train") -> None:
        self._block = block_in(cfg)
        if "slim" in cfg or cfg.get("unstructured_prune"):
            raise ValueError("a Sparsity block cannot be combined with a slim configuration")
        self._lr: Any = None
        self._is_pruned = False
        super().__init__(cfg, mode)
        if self.mode == "train":
            steps = cfg.epoch * len(self.loader)
            self._keywords = from_config(self._block, steps=steps)
            self.register_callbacks([_Progress(self)])
        else:
            self._merged = MergedModel(self.model)

    @property
    def lr(self) -> Any:
        return self._lr

    @lr.setter
    def lr(self, rate: Any) -> None:
        # By now the constructor has adjusted the model, as it does YOLOX's batch norms. The
        # optimizer and the EMA are built next, and must get the merged weights.
        if self._lr is None and self.mode == "train":
            self._merged = MergedModel(self.model)
        self._lr = rate

    def load_weights(self, weights: str, *args: Any, **kwargs: Any) -> None:
        if self.is_loaded_weights:
            return
        self.start_epoch, state = 0, _read(weights)
        load = checkpoint.load_pretrain_weight
        self._merged.load(state, lambda model: load(model, weights, *args, **kwargs))
        apply_stored_masks(self.model, state)
        if self.mode != "train":
            warn_if_short_of_target(self.model, self._block, self._example())

    def resume_weights(self, weights: str) -> None:
        self._merged.check_resumable(_read(weights), "pretrain_weights")
        if not self._is_pruned:
            self.load_weights(weights)  # since a pattern may depend on the weights
            self._prune()
        super().resume_weights(weights)

    def train(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_pruned:
            self._merged.check_trained()
            self._prune()
        if self.use_ema:
            # The EMA hands these entries back as they are, so they are always the latest masks.
            masks = _masks_of(self.model)
            self.ema.state_dict.update(masks)
            self.ema.ema_black_list.update(masks)
        super().train(*args, **kwargs)

    def export(self, output_dir: str = "output_inference", *args: Any, **kwargs: Any) -> None:
        if self.mode != "train":
            check_at_target(self.model, self._block, self._example())
        plain = without_masks(self, "model") if self._is_pruned else nullcontext()
        with shrinking_exports(output_dir, self._block), plain:
            super().export(output_dir, *args, **kwargs)

    def _example(self) -> list[dict[str, static.InputSpec]]:
        """Return the inputs of the exported model, for `Channels` to trace it on."""
        given = self.cfg.get("TestReader", {}).get("inputs_def", {}).get("image_shape") or [
            3,
            -1,
            -1,
        ]
        shape = [size if size and size > 0 else _USUAL_SIDE for size in given[-3:]]
        shapes = {"image": [1, *shape], "im_shape": [1, 2], "scale_factor": [1, 2]}
        return [{name: static.InputSpec(own, name=name) for name, own in shapes.items()}]

    def _prune(self) -> None:
        self._keywords.setdefault("example", self._example())
        sparsify(self.model, optimizer=self.optimizer, **self._keywords)
        self._is_pruned = True


class _Progress(engine.Callback):
    """Logs the sparsity, and keeps a checkpoint under a schedule from being saved as the best."""

    def on_epoch_begin(self, status: dict[str, Any]) -> None:
        # An evaluation calls this too, just after it has set the flag.
        if running_schedules(self.model.model):
            status["save_best_model"] = False

    def on_epoch_end(self, status: dict[str, Any]) -> None:
        if status["mode"] == "train":
            _log.info(f"Epoch: [{status['epoch_id']}] {progress_of(self.model.model)}")


def _masks_of(model: nn.Layer) -> dict[str, paddle.Tensor]:
    """Return the model's masks under every key that they have in its state dict."""
    masks = {id(binding.mask) for binding in bindings_in(model).values()}
    return {key: own for key, own in model.state_dict(use_hook=False).items() if id(own) in masks}


def _read(weights: str) -> dict[str, Any]:
    """Return the state dict at a path or URL, found as PaddleDetection finds it."""
    path = checkpoint.get_weights_path(weights) if checkpoint.is_url(weights) else weights
    for suffix in (".pdparams", ".pdopt", ".pdmodel"):
        path = path.removesuffix(suffix)
    return paddle.load(f"{path}.pdparams")
