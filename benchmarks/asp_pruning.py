"""How much faster `asp.prune_model` is than Paddle's own, on one thread."""

from __future__ import annotations

import argparse
import copy
from typing import Any, Callable

from _timing import compare, seconds  # isort: split

import paddle
from paddle import nn
from paddle.incubate import asp as original

from sparse_layers import asp


def timed(module: Any, model: nn.Layer, algorithm: str) -> Callable[[], float]:
    def timing() -> float:
        fresh = copy.deepcopy(model)
        # Paddle 3's ASP cannot make mask variables, so it is spared that part of the work.
        with_mask = module is asp
        return seconds(lambda: module.prune_model(fresh, mask_algo=algorithm, with_mask=with_mask))

    return timing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    paddle.seed(0)
    linear = nn.Linear(1024, 1024)
    for label, model, algorithm in (
        ("Linear(1024, 1024)", linear, "mask_2d_greedy"),
        ("Linear(1024, 1024)", linear, "mask_2d_best"),
        ("ResNet-50", paddle.vision.models.resnet50(), "mask_1d"),
    ):
        theirs, ours = (timed(module, model, algorithm) for module in (original, asp))
        compare(f"{label}, {algorithm}, Paddle's time over ours", theirs, ours, rounds)


if __name__ == "__main__":
    main()
