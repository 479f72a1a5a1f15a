"""The drop that `compare` estimates without labels, beside the loss that labels show.

It calls the `Judge` of `compare` itself, so that each model passes over the data only once.
"""

from __future__ import annotations

import argparse
import copy
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from _timing import limit_processor

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", choices=("distilbert", "recogniser", "resnet50"))
parser.add_argument(
    "paths",
    type=Path,
    nargs="+",
    help="SST-2's folder; the three paths that ocr.py takes; or a .JPEG of each ImageNet class",
)
parser.add_argument("--out", type=Path, default="out/drops", help="keeps the models for a rerun")
options = parser.parse_args()
limit_processor(threads=1, avx2=False)
sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

import _imagenet as imagenet  # noqa: E402
import _receipts as receipts  # noqa: E402
import _runtimes as runtimes  # noqa: E402
import distilbert  # noqa: E402
import numpy as np  # noqa: E402
import paddle  # noqa: E402
from paddle import nn  # noqa: E402
from paddle.static import InputSpec  # noqa: E402

import sparse_layers as sl  # noqa: E402
from sparse_layers.data.batches import Batch  # noqa: E402
from sparse_layers.evaluation.drops import Judge  # noqa: E402


class Test(NamedTuple):
    """Batches, their samples' labels, and a function from a batch's output to its predictions."""

    batches: list[Any]
    labels: np.ndarray
    predict: Callable[[np.ndarray], Any]


class Served(nn.Layer):
    """Runs an exported model, and keeps its predictions."""

    def __init__(self, prefix: Path, test: Test, onednn: bool) -> None:
        super().__init__()
        self.run, self.test, self.predictions = runtimes.predictor(str(prefix), onednn), test, []

    def forward(self, **inputs: paddle.Tensor) -> paddle.Tensor:
        output = self.run({name: tensor.numpy() for name, tensor in inputs.items()})
        self.predictions.extend(self.test.predict(output))
        return paddle.to_tensor(output)

    def right(self) -> np.ndarray:
        return np.array(self.predictions[-len(self.test.labels) :]) == self.test.labels


class Task(NamedTuple):
    model: nn.Layer
    specs: list[InputSpec] | None
    include: str
    calibration: list[Any]
    candidates: list[tuple[float, str]]
    tests: dict[str, Test]


def classes(pairs: list[tuple[Any, np.ndarray]]) -> Test:
    batches, labels = zip(*pairs)
    return Test(list(batches), np.concatenate(labels), lambda output: output.argmax(1))


def sentences(folder: Path) -> Task:
    data, tests = (
        distilbert.unlabelled(folder)[:48],
        {"SST-2": classes(distilbert.test_set(folder))},
    )
    candidates = [(0.2, "magnitude"), (0.3, "wanda"), (0.5, "wanda"), (0.7, "admm")]
    return Task(distilbert.pretrained(), distilbert.SPECS, "encoder", data, candidates, tests)


def lines(model: Path, keys: Path, folder: Path) -> Task:
    def test(kind: str) -> Test:
        images, texts = receipts.read(folder, True, kind)
        batches = [{"x": image[None]} for image in images]
        return Test(batches, receipts.normalised(texts), partial(receipts.texts_in, keys=keys))

    others = np.random.default_rng(0).permutation(receipts.read(folder, test=False)[0])
    candidates = [(0.3, "admm"), (0.5, "admm"), (0.7, "kfac"), (0.8, "admm")]
    data, tests = np.split(others[:128], 32), {kind: test(kind) for kind in receipts.KINDS}
    return Task(sl.load_program(model), None, receipts.WIDE_POINTWISE, data, candidates, tests)


def images(folder: Path) -> Task:
    model = imagenet.from_timm(paddle.vision.models.resnet50(), "timm/resnet50.a1_in1k")
    labels = np.random.default_rng(0).permutation(1000)
    found = imagenet.prepared(np.array(sorted(folder.glob("*.JPEG")))[labels])
    pairs = [({"x": x}, y) for x, y in zip(np.split(found, 250), np.split(labels, 250))]
    candidates = [(0.05, "wanda"), (0.1, "wanda"), (0.2, "wanda"), (0.5, "admm")]
    specs, data = [InputSpec([None, 3, 224, 224], name="x")], [batch for batch, _ in pairs[:20]]
    return Task(model, specs, "layer*", data, candidates, {"ImageNet": classes(pairs[20:])})


def in_int8(task: Task, sparsity: float, method: str) -> nn.Layer:
    model, data = copy.deepcopy(task.model), task.calibration
    if sparsity:
        fit = {"method": method, "data": None if method == "magnitude" else data}
        sl.sparsify(model, sl.Block(sparsity, (1, 4)), include=task.include, **fit)
    return sl.accelerate(model, data[0], precision="int8", tune=False)


def main() -> None:
    paddle.set_grad_enabled(False)
    make = {"distilbert": sentences, "recogniser": lines, "resnet50": images}[options.model]
    task, folder = make(*options.paths), options.out / options.model
    sl.export(task.model, folder / "dense" / "net", task.specs)
    sl.load_kernels()
    for kind, test in task.tests.items():
        dense, batches = (
            Served(folder / "dense" / "net", test, True),
            list(map(Batch, test.batches)),
        )
        judge = Judge("auto", dense, batches)
        expected, before = list(judge.answers(batches)), dense.right()
        print(f"{kind}: {before.mean():.2%} of {len(before)} are right; {judge}", flush=True)
        for sparsity, method in [(0, "int8"), *task.candidates]:
            prefix = folder / f"{method}-{sparsity:.0%}" / "net"
            if not prefix.parent.exists():
                sl.export(in_int8(task, sparsity, method), prefix, task.specs)
            drop = judge.drop(candidate := Served(prefix, test, False), batches, expected)
            lost = 1.0 * before - candidate.right()
            print(
                f"  {sparsity:.0%} {method}: loses {lost.mean():.2%} +- "
                f"{lost.std() / len(lost) ** 0.5:.2%}; {drop}",
                flush=True,
            )


if __name__ == "__main__":
    main()
