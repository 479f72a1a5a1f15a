"""What each step wins back at one overall sparsity: K-FAC, reordering, allocation, distillation.

Every row is scored in int8, on data that no step has seen.
"""

from __future__ import annotations

import argparse
import copy
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from _timing import limit_processor

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", choices=("distilbert", "recogniser", "resnet50"))
parser.add_argument(
    "paths",
    type=Path,
    nargs="+",
    help="SST-2's folder; the three paths that ocr.py takes; or a folder of ImageNet's .JPEG files",
)
parser.add_argument("--threads", type=int, default=1)
options = parser.parse_args()
limit_processor(options.threads, avx2=False)
sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

import _imagenet as imagenet  # noqa: E402
import _receipts as receipts  # noqa: E402
import distilbert  # noqa: E402
import numpy as np  # noqa: E402
import paddle  # noqa: E402
from paddle import nn  # noqa: E402

import sparse_layers as sl  # noqa: E402


class Task(NamedTuple):
    model: nn.Layer
    include: str
    sparsity: float
    calibration: list[Any]
    training: list[Any]
    answers: Callable[[nn.Layer], np.ndarray]
    truth: np.ndarray | None


def sentences(folder: Path) -> Task:
    data, test = distilbert.unlabelled(folder), distilbert.test_set(folder)

    def answers(model: nn.Layer) -> np.ndarray:
        return np.concatenate([distilbert.eager(model)(batch).argmax(1) for batch, _ in test])

    truth = np.concatenate([labels for _, labels in test])
    return Task(distilbert.pretrained(), "encoder", 0.7, data[:48], data[:160], answers, truth)


def lines(model: Path, keys: Path, folder: Path) -> Task:
    others = np.random.default_rng(0).permutation(receipts.read(folder, test=False)[0])
    data, (test, texts) = np.split(others[:768], 192), receipts.read(folder, test=True)

    def answers(network: nn.Layer) -> np.ndarray:
        return receipts.decoded(lambda x: network(paddle.to_tensor(x)).numpy(), test, keys)

    dense, truth = sl.load_program(model), receipts.normalised(texts)
    return Task(dense, receipts.WIDE_POINTWISE, 0.7, data[:32], data, answers, truth)


def images(folder: Path) -> Task:
    model = imagenet.from_timm(paddle.vision.models.resnet50(), "timm/resnet50.a1_in1k")
    data, test = (np.split(imagenet.read(folder, is_test), 125) for is_test in (False, True))

    def labels(network: nn.Layer) -> np.ndarray:
        return np.concatenate([network(paddle.to_tensor(x)).numpy().argmax(1) for x in test])

    return Task(model, "layer*", 0.5, data[:30], data, labels, None)


def main() -> None:
    paddle.set_grad_enabled(False)
    make = {"distilbert": sentences, "recogniser": lines, "resnet50": images}[options.model]
    task = make(*options.paths)
    expected, start = task.answers(task.model), time.process_time()
    dense, data, pattern = task.model, task.calibration, sl.Block(task.sparsity, (1, 4))

    def show(label: str, model: nn.Layer) -> None:
        nonlocal start
        seconds = time.process_time() - start
        answers = task.answers(sl.accelerate(model, data[0], precision="int8", tune=False))
        agreement, accuracy = np.mean(answers == expected), np.mean(answers == task.truth)
        scores = f"{accuracy:.2%} right, " * (task.truth is not None) + f"{agreement:.2%} as dense"
        print(f"{label}: {scores}, after {seconds:.0f} s of processor time", flush=True)
        start = time.process_time()

    def pruned(patterns: Any, method: str = "kfac") -> nn.Layer:
        model = copy.deepcopy(dense)
        return sl.sparsify(model, patterns, include=task.include, data=data, method=method)

    show("Dense", dense)
    show("Uniform ADMM", pruned(pattern, "admm"))
    show("With K-FAC", pruned(pattern))
    sl.permute_channels(dense, data[0], {task.include: pattern})
    show("And permute_channels", pruned(pattern))
    costs = sl.sensitivity(dense, data, pattern, include=task.include, method="kfac")
    show("And allocate", model := pruned(costs.allocate(task.sparsity)))
    show("And distill", sl.distill(model, dense, task.training))


if __name__ == "__main__":
    main()
