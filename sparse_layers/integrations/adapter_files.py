"""The `lora_config.json` of adapters that were trained through masks.

A toolkit would load or merge such adapters without the masks, into another and denser model. So
the two settings that its loaders and mergers read hold the remedy in place of their values, and
fail there. The values move to the key `sparse_layers`, with a checksum of each mask.
"""

from __future__ import annotations

import dataclasses
import json
import zlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from .._utils.files import PathLike, replacing

_FILE, _KEY, _VERSION = "lora_config.json", "sparse_layers", 1
_REMEDY = (
    "these adapters were trained through the masks of a sparse model, and are wrong without them; "
    "open and merge them with sparse_layers.integrations.load_adapters"
)
# `re` refuses the name of this group, and quotes it. A merger that reads no names divides by `r`.
_GUARDS = {"target_modules": [f"(?P<{_REMEDY}>)"], "r": _REMEDY}


def checksum(kept: Tensor) -> int:
    """Return the CRC-32 of a bool tensor's bits."""
    return zlib.crc32(np.packbits(kept.numpy()).tobytes())


def record_masks_on_save(model: nn.Layer, checksums: Mapping[str, int]) -> None:
    """Make a `LoRAModel`, and its configuration, write this format from now on."""
    # A copy, since the user's object may configure other models too.
    config = model.lora_config = dataclasses.replace(model.lora_config)
    config.save_pretrained = partial(_save_config, config, checksums)  # for unified checkpoints
    vars(model)["save_pretrained"] = partial(_save_model, model, checksums)


def read_record(folder: Path) -> tuple[dict[str, Any], dict[str, int]]:
    """Return the LoRA settings that guards stand in for, and the checksums by weight name."""
    record = json.loads((folder / _FILE).read_text()).get(_KEY)
    if record is None:
        raise ValueError(
            f'"{folder / _FILE}" records no masks; open the adapters with '
            "LoRAModel.from_pretrained, and then call mask_adapters if they were trained with it"
        )
    if record["version"] != _VERSION:
        raise ValueError(f'"{folder / _FILE}" is from a later release; upgrade sparse_layers')
    return record["settings"], record["masks"]


def _save_model(
    model: nn.Layer, checksums: Mapping[str, int], /, save_directory: str, *args: Any, **kwargs: Any
) -> None:
    type(model).save_pretrained(model, save_directory, *args, **kwargs)
    if kwargs.get("is_main_process", paddle.distributed.get_rank() == 0):
        _add_record(save_directory, checksums)


def _save_config(config: Any, checksums: Mapping[str, int], /, save_directory: str) -> None:
    type(config).save_pretrained(config, save_directory)
    _add_record(save_directory, checksums)


def _add_record(folder: PathLike, checksums: Mapping[str, int]) -> None:
    """Rewrite the configuration that the toolkit has just saved in `folder`."""
    path = Path(folder, _FILE)
    saved = json.loads(path.read_text())
    if _KEY in saved:  # by another rank
        return
    settings = {name: saved[name] for name in _GUARDS}
    record = {"version": _VERSION, "settings": settings, "masks": checksums}
    with replacing(path) as draft:
        draft.write_text(json.dumps(saved | _GUARDS | {_KEY: record}, indent=2))
