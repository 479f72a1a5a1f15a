"""Time and working memory of `sparsify`, on one thread. The memory figures need Linux."""

from __future__ import annotations

import argparse
import copy
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any, Callable

from _timing import compare, seconds  # isort: split

import paddle
from paddle import nn

import sparse_layers as sl

PATTERNS = {
    str(pattern): pattern
    for pattern in (
        sl.NM(2, 4),
        sl.NM(2, 4, transposable=True),
        sl.NM(4, 8, transposable=True),
        sl.Unstructured(0.9),
        sl.Unstructured(0.9, allocation="global"),
        sl.Block(0.5, (4, 4)),
    )
}


def stack(layers: int, inputs: int = 1024) -> nn.Layer:
    return nn.Sequential(*(nn.Linear(inputs, 1024) for _ in range(layers)))


def timed_sparsify(model: nn.Layer, pattern: Any = "2:4") -> Callable[[], float]:
    def timing() -> float:
        fresh = copy.deepcopy(model)
        return seconds(lambda: sl.sparsify(fresh, pattern))

    return timing


def against_topk(rounds: int) -> None:
    model = paddle.vision.models.resnet50()
    groups = []
    for name, layer in sl.sparsify(copy.deepcopy(model)).named_sublayers():
        if hasattr(layer, "weight_mask"):
            weight = model.state_dict()[f"{name}.weight"].detach()
            axis = 0 if isinstance(layer, nn.Linear) else 1
            groups.append(weight.abs().moveaxis(axis, -1).reshape([-1, 4]).contiguous())

    def topk() -> None:
        for scores in groups:
            paddle.topk(scores, 2)

    compare("ResNet-50 against topk alone", timed_sparsify(model), lambda: seconds(topk), rounds)


def scaling(name: str, rounds: int) -> None:
    small = timed_sparsify(stack(2), PATTERNS[name])
    for label, model in (("10x the layers", stack(20)), ("layers 10x as large", stack(2, 10240))):
        compare(f"{name}, {label}", timed_sparsify(model, PATTERNS[name]), small, rounds)


def memory(name: str, layers: int) -> None:
    """Print the peak beyond model and masks, in units of one layer's weight."""

    def status(field: str) -> int:
        return 1024 * int(
            re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]
        )

    sl.sparsify(stack(1, inputs=64), PATTERNS[name])  # so that loading kernels does not count
    model, weights = stack(layers, inputs=4096), 4096 * 1024
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    sl.sparsify(model, PATTERNS[name])
    extra = (status("VmHWM") - before - layers * weights) / (4 * weights)
    print(f"{name}, {layers} layers: working memory of {extra:.1f} layers", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory-of", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    paddle.seed(0)
    if args.memory_of:
        memory(args.memory_of[0], int(args.memory_of[1]))
        return
    against_topk(args.rounds)
    for name in PATTERNS:
        scaling(name, args.rounds)
        for layers in ("2", "20"):
            # A fixed threshold makes glibc return freed tensors, so the peak counts live ones.
            env = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
            command = [sys.executable, "-Wignore", __file__, "--memory-of", name, layers]
            subprocess.run(command, env=env, check=True)


if __name__ == "__main__":
    main()
