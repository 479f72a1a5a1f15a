"""Pretrained ResNet-50 with a quarter of its multiply-adds gone, and no training."""

from __future__ import annotations

import argparse
import time
from pathlib import Path

import _imagenet
import numpy as np
import paddle
from paddle import nn

import sparse_layers as sl

LEFT = 0.75  # of the multiply-adds


def pretrained() -> nn.Layer:
    return _imagenet.from_timm(paddle.vision.models.resnet50(), "timm/resnet50.a1_in1k")


def share_left(model: nn.Layer, image: np.ndarray) -> float:
    sizes = sl.report(model, image).shrinking
    return sizes.after.multiply_adds / sizes.before.multiply_adds


def pruned(allocation: str, data: list | None, image: np.ndarray) -> tuple[nn.Layer, float]:
    """Raise the sparsity until enough multiply-adds are gone, and return it with the model."""
    # Each multiply-add has an input and an output channel, so about half the share is enough.
    sparsity = pruned(allocation, None, image)[1] if data else 0.14
    while True:
        pattern = sl.Channels(sparsity, allocation=allocation)
        model = sl.sparsify(pretrained(), pattern, data=data, example=image)
        if share_left(model, image) <= LEFT:
            return model, sparsity
        sparsity += 0.005


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder with one JPEG for each ImageNet class")
    parser.add_argument("--cases", nargs="+", default=["uniform", "global"])
    parser.add_argument("--samples", type=int, nargs="+", default=[0, 128], help="0 is no data")
    options = parser.parse_args()
    paddle.set_grad_enabled(False)
    test, others = (_imagenet.read(options.images, test) for test in (True, False))
    for samples in options.samples:
        data = np.split(others[:samples], samples // 8) if samples else None
        for allocation in options.cases:
            start = time.monotonic()
            model, sparsity = pruned(allocation, data, others[:1])
            minutes, small = (time.monotonic() - start) / 60, sl.shrink(model, example=others[:1])
            found = np.concatenate([small(paddle.to_tensor(x)).numpy() for x in np.split(test, 50)])
            accuracy = np.mean(found.argmax(1) == np.arange(0, 1000, 2))
            print(
                f"{sparsity:.1%} {allocation}, {samples} images: {accuracy:.1%}, with "
                f"{share_left(model, others[:1]):.1%} of the multiply-adds; {minutes:.1f} minutes",
                flush=True,
            )


if __name__ == "__main__":
    main()
