"""Train a CNN on Fashion-MNIST while its channels are pruned, and serve it in ONNX Runtime.

It takes about ten minutes on one core, and needs the extra `onnx` and the package `onnxruntime`.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import fashion_mnist
import job
import numpy as np
import onnxruntime
import paddle
from paddle.static import InputSpec

import sparse_layers as sl


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="folder of the idx files; else Paddle downloads")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--out", default="out/channels.onnx")
    args = parser.parse_args()
    if args.epochs < 1 or not args.out.endswith(".onnx"):
        parser.error("--epochs must be at least 1, and --out must end in .onnx")
    training, test = (fashion_mnist.load(args.data, mode) for mode in ("train", "test"))
    paddle.seed(0)
    model, image = job.small_cnn(side=28, conv_bias=False), training.images[:1]

    steps = job.steps(training, args.epochs)
    schedule = sl.Gradual(begin=steps // 10, end=max(1, steps * 6 // 10), every=50)
    sl.sparsify(model, sl.Channels(0.35), example=image, schedule=schedule)
    job.train(model, training, args.epochs, seed=0)
    print(sl.report(model, image))

    sl.export(model, args.out, [InputSpec([None, 1, 28, 28], name="image")])  # which shrinks it
    session = onnxruntime.InferenceSession(args.out)
    served = job.logits(lambda images: session.run(None, {"image": images})[0], test.images)
    change = np.abs(served - job.eager_logits(model, test.images)).max()
    print(
        f"{args.out}: {Path(args.out).stat().st_size // 1000} kB, and "
        f"{np.mean(served.argmax(1) == test.labels):.2%} right in ONNX Runtime; its logits are "
        f"within {change:.0e} of the masked model's"
    )


if __name__ == "__main__":
    main()
