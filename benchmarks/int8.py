"""`accelerate` in int8 against the best dense runtime, on random weights."""

from __future__ import annotations

import argparse
import copy
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial

from _timing import limit_processor

SPARSITIES = {"dense": 0, "50%": 0.5, "70%": 0.7, "80%": 0.8, "90%": 0.9}
Wait = Callable[[], object]  # for the other processes, so that all time the same side
WORKS = ("linear", "token", "encoder", "resnet50", "mobilenet_v2")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--threads", type=int, default=1)
parser.add_argument("--predictors", type=int, default=1, help="that run at once, each in a process")
parser.add_argument("--avx2", action="store_true", help="hold all but ONNX Runtime to AVX2")
parser.add_argument("--rounds", type=int, default=25)
parser.add_argument("--only", nargs="+", choices=WORKS, default=WORKS)
options = parser.parse_args()
limit_processor(options.threads, options.avx2)

import _runtimes as runtimes  # noqa: E402
import numpy as np  # noqa: E402
import paddle  # noqa: E402
from paddle import nn  # noqa: E402

import sparse_layers as sl  # noqa: E402


def pruned(dense: nn.Layer, sparsity: float) -> nn.Layer:
    return sl.sparsify(copy.deepcopy(dense), sl.Block(sparsity, (1, 4))) if sparsity else dense


def check(actual: np.ndarray, expected: np.ndarray) -> None:
    assert np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)


def show(label: str, times: dict[str, np.ndarray], rival: str) -> list[float]:
    """Print and return the speed-ups over `rival`."""
    ratios = [float(np.median(times[rival] / times[name])) for name in SPARSITIES]
    gains = ", ".join(f"{name} {ratio:.2f}x" for name, ratio in zip(SPARSITIES, ratios))
    print(f"{label}, against {rival}: {gains}", flush=True)
    return ratios


def show_times(times: dict[str, np.ndarray]) -> None:
    print(
        "  ms:", "; ".join(f"{k} {1000 * np.median(t):.3g}" for k, t in times.items()), flush=True
    )


def linear(inputs: int, outputs: int, tokens: int, in_step: Wait) -> list[float]:
    dense, x = nn.Linear(inputs, outputs), paddle.randn([tokens, inputs])
    feed, rival = {"x": x.numpy()}, "ONNX Runtime int8"
    with tempfile.TemporaryDirectory() as folder:
        sl.export(dense, f"{folder}/dense.onnx", runtimes.specs_of(feed))
        session = runtimes.onnx_runtime_int8(f"{folder}/dense.onnx", [], static=False)
    runs: dict[str, Callable[[], object]] = {rival: partial(session, feed)}
    for name, sparsity in SPARSITIES.items():
        model = pruned(dense, sparsity)
        runs[name] = partial(sl.accelerate(model, x, precision="int8", tune=False), x)
        check(np.array(runs[name]()), model(x).numpy())
    times = runtimes.race(runs, repeats=5, rounds=4 * options.rounds, before=in_step)
    ratios = show(f"Linear {inputs} to {outputs}, {tokens} tokens", times, rival)
    show_times(times)
    return ratios


def whole(label: str, dense: nn.Layer, shape: list[int], in_step: Wait) -> None:
    dense.eval()
    samples = [{"x": paddle.randn(shape).numpy()} for _ in range(3)]
    feed, specs = samples[0], runtimes.specs_of(samples[0])
    with tempfile.TemporaryDirectory() as folder:
        runs = runtimes.dense_runtimes(dense, folder, samples, len(shape) == 4, specs)
        rivals = list(runs)
        for index, (name, sparsity) in enumerate(SPARSITIES.items()):
            model = pruned(dense, sparsity)
            fast = sl.accelerate(model, feed["x"], precision="int8")
            runs[name] = runtimes.ours(fast, f"{folder}/{index}", specs)
            check(runs[name](feed), model(paddle.to_tensor(feed["x"])).numpy())
    times = runtimes.race(
        {k: partial(run, feed) for k, run in runs.items()}, 1, options.rounds, in_step
    )
    show(label, times, min(rivals, key=lambda name: np.median(times[name])))
    show(label, times, "ONNX Runtime float32")
    show_times(times)


def work(in_step: Wait, is_shown: bool) -> None:
    if not is_shown:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    paddle.seed(0)
    paddle.set_grad_enabled(False)
    if "linear" in options.only:
        shapes = [linear(*shape, 128, in_step) for shape in ((768, 768), (768, 3072), (3072, 768))]
        means = map(statistics.geometric_mean, zip(*shapes))
        print(
            "Their geometric mean:", ", ".join(f"{k} {r:.2f}x" for k, r in zip(SPARSITIES, means))
        )
    if "token" in options.only:
        linear(4096, 4096, 1, in_step)
    if "encoder" in options.only:
        block = nn.TransformerEncoderLayer(768, 12, 3072, activation="gelu")
        whole("6-layer BERT-base encoder", nn.TransformerEncoder(block, 6), [1, 128, 768], in_step)
    for name in ("resnet50", "mobilenet_v2"):
        if name in options.only:
            whole(name, getattr(paddle.vision.models, name)(), [1, 3, 224, 224], in_step)


def main() -> None:
    # Paddle's predictor holds Python's lock as it runs, so threads would take turns.
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(options.predictors, timeout=600)
    for _ in range(1, options.predictors):
        context.Process(target=work, args=(barrier.wait, False)).start()
    work(barrier.wait, True)


if __name__ == "__main__":
    main()
