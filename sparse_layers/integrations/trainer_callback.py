"""The callback that PaddleNLP's and PaddleFormers' Trainers share.

Both parse every key of a checkpoint, in several formats. So no key is added: the masks are found
again from the zeros, and the schedule's position from the Trainer's step.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import paddle
from paddle import Tensor, nn, static

from .. import _paddle
from ..config import from_config
from ..masks import hooks, pruned_values
from ..masks.schedule_entry import Position
from ..model.selectors import Selection, as_list
from ..model.weights import list_layers, list_weights
from ..optimizer.decorating import decorate_updates
from ..patterns import EXISTING, is_existing
from ..pruning import sparsify
from ..schedules import Schedule
from .adapters import adapters_in, check_maskable, register_stacks, sparse_weights
from .lora import mask_adapters
from .runs import bindings_in, checked_config, masked_share, running_schedules, warn_if_unfinished

# A state dict with what the zeros cannot tell: RigL's masks, and the values behind SRSTE's.
SCHEDULE_STATE = "sparsity.pdparams"


class TrainerEvents:
    """Prunes the model when training begins, and keeps it sparse in every checkpoint.

    It drives the schedule, resumes it from any checkpoint, adds `sparsity` to the Trainer's logs,
    and keeps a checkpoint from before the schedule's end from counting as the best. The routers of
    a mixture of experts stay dense, unless `force` names them. LoRA adapters train through the
    masks, as after `mask_adapters`.

    Args:
        config: A `Sparsity:` block, as `from_config` takes it.

    Example:
        >>> Trainer(model, args=args, callbacks=[SparsityCallback({"pattern": "2:4"})])
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = checked_config(config)

    def on_train_begin(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        # By now the Trainer has loaded any checkpoint, and built its optimizer.
        model, keywords = trainer["model"], from_config(self._config, steps=state.max_steps)
        schedule, adapters = keywords.pop("schedule", None), adapters_in(model)
        if adapters and (schedule or not is_existing(keywords.setdefault("pattern", EXISTING))):
            raise ValueError(
                "pruning cannot run with LoRA, whose checkpoints lack the base weights; prune and "
                'save the base model first, and train the adapters with the pattern "existing"'
            )
        check_maskable(model)
        if schedule and state.global_step >= schedule.last_step:
            schedule = None
        saved = _saved_state(schedule, args, state.global_step)
        keywords["exclude"] = [*as_list(keywords.get("exclude", ()), "exclude")]
        keywords["exclude"] += _routers(model, keywords.get("force", ()))
        keywords.setdefault(
            "example", {"input_ids": static.InputSpec([1, 16], "int64", "input_ids")}
        )
        register_stacks(adapters)
        sparsify(model, schedule=schedule, **keywords)
        decorate_updates(trainer["optimizer"])
        if any(sparse_weights(named.layer) for named in adapters):
            mask_adapters(model)
        _keep_dense_keys(model)
        if schedule and state.global_step:
            _resume(model, schedule, saved, state.global_step)
        _forget_best_if_pruning(model, state)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **trainer: Any) -> None:
        if logs is not None and bindings_in(trainer["model"]):
            logs["sparsity"] = round(masked_share(trainer["model"]), 4)

    def on_save(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        model = trainer["model"]
        _forget_best_if_pruning(model, state)
        if any(runner.needs_dense_gradient for runner in running_schedules(model)):
            folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
            if args.should_save_model_state:
                paddle.save(_schedule_state(model), str(folder / _file_name(args)))

    def on_train_end(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        warn_if_unfinished(trainer["model"])


def _keep_dense_keys(model: nn.Layer) -> None:
    """Leave the masks out of the model's state dict."""
    for layer in model.sublayers(include_self=True):
        _paddle.leave_out_of_state(layer, map(hooks.mask_name, hooks.bindings_of(layer)))


def _routers(model: nn.Layer, force: Any) -> list[nn.Layer]:
    """Return the layers that choose among experts, except those that `force` picks."""
    named_layers = list_layers(model)
    forced = Selection(named_layers, list_weights(named_layers)).select(force, "force")
    wanted = {id(weight.tensor) for weight in forced}
    mixtures = (dict(named.layer.named_children()) for named in named_layers)
    return [
        child
        for children in mixtures
        if "experts" in children
        for name, child in children.items()
        if name.endswith(("gate", "router")) and wanted.isdisjoint(map(id, child.parameters()))
    ]


def _forget_best_if_pruning(model: nn.Layer, state: Any) -> None:
    if running_schedules(model):
        state.best_metric = state.best_model_checkpoint = None


def _file_name(args: Any) -> str:
    """Return the name of this rank's file, which differs between the shards of a model."""
    shard = args.weight_name_suffix
    return SCHEDULE_STATE.replace(".", f".{shard}.") if shard else SCHEDULE_STATE


def _schedule_state(model: nn.Layer) -> dict[str, Tensor]:
    state = {}
    for name, binding in bindings_in(model).items():
        if binding.keeps_pruned_values:
            state[name] = pruned_values.dense_weight(binding)
        state[hooks.mask_name(name)] = binding.mask
    return state


def _saved_state(schedule: Schedule | None, args: Any, step: int) -> dict[str, Tensor]:
    """Read what a schedule needs beside the zeros to resume at `step`; raise if that is missing."""
    if not (schedule and step and schedule.needs_dense_gradient):
        return {}
    folders = (args.resume_from_checkpoint, Path(args.output_dir, f"checkpoint-{step}"))
    files = [Path(f, _file_name(args)) for f in folders if isinstance(f, (str, Path))]
    found = next(filter(Path.is_file, files), None)
    if found is None:
        raise FileNotFoundError(
            f'{schedule!r} cannot resume from the zeros alone, and "{files[-1]}" is missing; name '
            "the checkpoint in TrainingArguments.resume_from_checkpoint too. If it has no such "
            "file, open it with from_pretrained and start a new run"
        )
    return paddle.load(str(found))


def _resume(model: nn.Layer, schedule: Schedule, saved: Mapping[str, Tensor], step: int) -> None:
    """Move the model's new schedule to the step of the checkpoint that the Trainer has loaded."""
    for name, binding in bindings_in(model).items():
        for key, tensor in ((name, binding.weight), (hooks.mask_name(name), binding.mask)):
            if key in saved:
                tensor.set_value(saved[key])
    for runner in running_schedules(model):
        runner.resume(Position.of(step, repr(schedule)))
