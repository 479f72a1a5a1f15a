"""The peer of channels_resnet.py: Torch-Pruning's magnitude pruning, on the same weights.

It needs `torchvision`, `torch-pruning`, `safetensors` and `huggingface_hub`, and no Paddle.
"""

from __future__ import annotations

import argparse
from itertools import product
from pathlib import Path

import torch
import torch_pruning as tp
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from torchvision import models, transforms

LEFT = 0.75  # of the multiply-adds
EXAMPLE = torch.zeros(1, 3, 224, 224)
PREPARE = transforms.Compose(
    [
        transforms.Resize(236, transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(224),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
)


def pruned(state: dict, ratio: float, power: int, is_global: bool) -> torch.nn.Module:
    model = models.resnet50().eval()
    model.load_state_dict(state)
    if ratio:
        importance = tp.importance.GroupMagnitudeImportance(p=power)
        settings = {"pruning_ratio": ratio, "global_pruning": is_global}
        tp.pruner.BasePruner(
            model, EXAMPLE, importance, ignored_layers=[model.fc], **settings
        ).step()
    return model


def multiply_adds(model: torch.nn.Module) -> float:
    return tp.utils.count_ops_and_params(model, EXAMPLE)[0]


@torch.no_grad()
def accuracy(model: torch.nn.Module, images: torch.Tensor) -> float:
    found = torch.cat([model(batch).argmax(1) for batch in images.split(10)])
    return (found == torch.arange(0, 1000, 2)).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder with one JPEG for each ImageNet class")
    files = sorted(parser.parse_args().images.glob("*.JPEG"))[::2]
    images = torch.stack([PREPARE(Image.open(file).convert("RGB")) for file in files])
    state = load_file(hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors"))
    whole = multiply_adds(dense := pruned(state, 0, 2, False))
    print(f"Torch-Pruning {tp.__version__}; dense: {accuracy(dense, images):.1%}", flush=True)
    for power, is_global in product((2, 1), (False, True)):
        low, high = 0.0, 0.4
        for _ in range(7):  # `low` ends just short of the target, which favours the peer
            middle = (low + high) / 2
            is_short = multiply_adds(pruned(state, middle, power, is_global)) > LEFT * whole
            low, high = (middle, high) if is_short else (low, middle)
        model = pruned(state, low, power, is_global)
        print(
            f"L{power}, {'global' if is_global else 'uniform'}: {accuracy(model, images):.1%}, "
            f"with {multiply_adds(model) / whole:.1%} of the multiply-adds",
            flush=True,
        )


if __name__ == "__main__":
    main()
