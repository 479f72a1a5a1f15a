"""The whole story on Fashion-MNIST: train to 90% sparsity, pack, accelerate and serve."""

from __future__ import annotations

import argparse
import copy
import statistics
import time
from pathlib import Path

import fashion_mnist
import job
import numpy as np
import paddle
from paddle import nn

import sparse_layers as sl

BATCH = 64


def trained(data: job.Data, epochs: int) -> tuple[nn.Layer, nn.Layer]:
    paddle.seed(0)
    dense = job.small_cnn(side=data.images.shape[-1], conv_bias=False)
    steps = job.steps(data, epochs)
    schedule = sl.Gradual(begin=steps // 10, end=max(1, steps * 6 // 10), every=50)
    # Not global allocation, which spares the convolution, where the time goes.
    sparse = sl.sparsify(copy.deepcopy(dense), 0.9, exclude="head", schedule=schedule)
    for model in (dense, sparse):
        job.train(model, data, epochs, seed=0)
    return dense, sparse


def latencies(servers: dict[str, job.Server], images: np.ndarray) -> dict[str, float]:
    """Median milliseconds, from rounds that take the servers in turn."""
    times: dict[str, list[float]] = {name: [] for name in servers}
    for _ in range(50):
        for name, serve in servers.items():
            start = time.perf_counter()
            serve(images)
            times[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(own) for name, own in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="folder of the idx files; else Paddle downloads")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--out", type=Path, default="out/ship", help="folder for the saved files")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    training, test = (fashion_mnist.load(args.data, mode) for mode in ("train", "test"))
    dense, sparse = trained(training, args.epochs)

    checkpoints = {"dense": args.out / "dense.pdparams", "sparse": args.out / "sparse.safetensors"}
    sl.save(sparse, checkpoints["sparse"])
    paddle.save(dense.state_dict(), str(checkpoints["dense"]))

    # From here on, the sparse model comes from its packed file.
    restored = sl.load(
        job.small_cnn(side=test.images.shape[-1], conv_bias=False), checkpoints["sparse"]
    )
    fast = sl.accelerate(restored, test.images[:BATCH])
    print(f"{sl.report(fast)}\n")
    spec = [paddle.static.InputSpec([None, *test.images.shape[1:]], "float32", "images")]
    paddle.jit.save(fast, str(args.out / "sparse"), input_spec=spec)
    sl.export(dense, args.out / "dense", spec)

    sl.load_kernels()
    servers = {name: job.server(args.out / name) for name in checkpoints}
    times = latencies(servers, test.images[:BATCH])
    print(f"model   accuracy  checkpoint  latency at batch {BATCH}")
    for name, serve in servers.items():
        accuracy = (job.logits(serve, test.images).argmax(axis=1) == test.labels).mean()
        size = checkpoints[name].stat().st_size / 1000
        print(f"{name:<8}{accuracy:>8.2%}{size:>9.0f} kB{times[name]:>8.2f} ms")


if __name__ == "__main__":
    main()
