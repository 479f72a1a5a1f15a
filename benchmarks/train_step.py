"""The cost of a training step at 2:4, as a ratio to the dense step, on one thread."""

from __future__ import annotations

import argparse
import copy
from typing import Any, Callable

from _timing import compare, seconds  # isort: split

import paddle
from paddle import nn

import sparse_layers as sl


def timed_steps(
    model: nn.Layer, x: paddle.Tensor, steps: int, sparse: dict[str, Any] | None
) -> Callable[[], float]:
    model = copy.deepcopy(model)
    optimizer = paddle.optimizer.AdamW(1e-4, parameters=model.parameters())
    if sparse is not None:
        sl.sparsify(model, optimizer=optimizer, **sparse)
    labels = paddle.randint(0, 1000, [x.shape[0]])

    def step() -> None:
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
        optimizer.clear_grad()

    seconds(step, 3)
    return lambda: seconds(step, steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    rounds = parser.parse_args().rounds
    paddle.seed(0)
    linears = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(4)))
    cases = [
        ("4 x Linear(1024, 1024), batch 64", linears, [64, 1024], 5),
        ("ResNet-18, 16x3x128x128", paddle.vision.models.resnet18(), [16, 3, 128, 128], 1),
    ]
    for label, model, shape, steps in cases:
        x = paddle.randn(shape)
        sparse, dense = (timed_steps(model, x, steps, side) for side in ({}, None))
        compare(label, sparse, dense, rounds)
    srste = timed_steps(model, x, 1, {"schedule": sl.SRSTE(until=10**6)})
    compare("ResNet-18, SRSTE", srste, dense, rounds)
    channels = timed_steps(model, x, 1, {"pattern": sl.Channels(0.5), "example": x})
    compare("ResNet-18, Channels", channels, dense, rounds)
    compare("ResNet-18, Channels over 2:4", channels, sparse, rounds)
    # Between prunings, and with one: `Gradual(every=100)` costs 0.99 and 0.01 of these.
    for label, every in (("between prunings", 10**5), ("with a pruning", 1)):
        schedule = sl.Gradual(begin=0, end=10**6 if every > 1 else 2 * rounds, every=every)
        gradual = timed_steps(model, x, 1, {"pattern": 0.9, "schedule": schedule})
        compare(f"ResNet-18, Gradual to 90%, {label}", gradual, dense, rounds)


if __name__ == "__main__":
    main()
