"""Pretrained weights from timm in Paddle's own ResNets, and images prepared for them."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from paddle import nn
from paddle.vision import transforms
from PIL import Image
from safetensors.numpy import load_file

_PREPARE = transforms.Compose([transforms.Resize(236, "bicubic"), transforms.CenterCrop(224)])
_MEAN, _DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def from_timm(model: nn.Layer, repository: str) -> nn.Layer:
    state = load_file(hf_hub_download(repository, "model.safetensors"))
    for name, tensor in model.state_dict().items():
        array = state[name.replace("_mean", "running_mean").replace("_variance", "running_var")]
        tensor.set_value(np.ascontiguousarray(array.T) if array.ndim == 2 else array)
    model.eval()
    return model


def read(folder: Path, test: bool) -> np.ndarray:
    """Return every second image for the test, or else the others in a seeded random order."""
    files = sorted(folder.glob("*.JPEG"))[0 if test else 1 :: 2]
    return prepared(files if test else np.random.default_rng(0).permutation(files))


def prepared(files: Iterable[Path]) -> np.ndarray:
    images = np.stack([_PREPARE(Image.open(file).convert("RGB")) for file in files])
    return ((images / 255 - _MEAN) / _DEVIATION).transpose(0, 3, 1, 2).astype("float32", order="C")
