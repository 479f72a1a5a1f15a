"""`accelerate` in float32 against Paddle's dense operators, its predictor and ONNX Runtime."""

from __future__ import annotations

import argparse
import copy
import statistics
import tempfile
from collections.abc import Callable
from functools import partial

from _timing import limit_processor

PATTERNS = {"2:4": "2:4", "80%": 0.8, "90%": 0.9}
WORKS = ("linear", "token", "bert", "resnet50", "mobilenet_v2")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--threads", type=int, default=1)
parser.add_argument("--avx2", action="store_true", help="hold both sides to AVX2")
parser.add_argument("--rounds", type=int, default=15)
parser.add_argument("--only", nargs="+", choices=WORKS, default=WORKS)
options = parser.parse_args()
limit_processor(options.threads, options.avx2)

import _runtimes as runtimes  # noqa: E402
import numpy as np  # noqa: E402
import paddle  # noqa: E402
from paddle import nn  # noqa: E402

import sparse_layers as sl  # noqa: E402


def speedups(times: dict[str, np.ndarray], dense: str) -> list[float]:
    return [float(np.median(times[dense] / times[name])) for name in PATTERNS]


def show(label: str, ratios: list[float], dense_times: dict[str, np.ndarray]) -> None:
    gains = ", ".join(f"{name} {ratio:.2f}x" for name, ratio in zip(PATTERNS, ratios))
    dense = "".join(f"; {name} {1000 * np.median(t):.1f} ms" for name, t in dense_times.items())
    print(f"{label}: {gains}{dense}", flush=True)


def check(actual: np.ndarray, expected: np.ndarray) -> None:
    assert np.abs(actual - expected).max() <= 1e-4 * np.abs(expected).max()


def linear(inputs: int, outputs: int, tokens: int) -> list[float]:
    dense, x = nn.Linear(inputs, outputs), paddle.randn([tokens, inputs])
    runs: dict[str, Callable[[], object]] = {"dense": partial(dense, x)}
    for name, pattern in PATTERNS.items():
        masked = sl.sparsify(copy.deepcopy(dense), pattern)
        fast = sl.accelerate(masked, x)
        check(fast(x).numpy(), masked(x).numpy())
        runs[name] = partial(fast, x)
    times = runtimes.race(runs, repeats=5, rounds=4 * options.rounds)
    ratios = speedups(times, "dense")
    show(f"Linear {inputs} to {outputs}, {tokens} tokens", ratios, {"dense": times["dense"]})
    return ratios


def whole(label: str, dense: nn.Layer, x: paddle.Tensor) -> None:
    dense.eval()
    feed = {"x": x.numpy()}
    specs = runtimes.specs_of(feed)
    with tempfile.TemporaryDirectory() as folder:
        for target in ("dense", "dense.onnx"):
            sl.export(dense, f"{folder}/{target}", specs)
        runs = {
            "oneDNN": runtimes.predictor(f"{folder}/dense", onednn=True),
            "no oneDNN": runtimes.predictor(f"{folder}/dense", onednn=False),
            "ONNX Runtime": runtimes.onnx_runtime(f"{folder}/dense.onnx"),
        }
        for index, (name, pattern) in enumerate(PATTERNS.items()):
            masked = sl.sparsify(copy.deepcopy(dense), pattern)
            runs[name] = runtimes.ours(sl.accelerate(masked, x), f"{folder}/{index}", specs)
            check(runs[name](feed), masked(x).numpy())
    times = runtimes.race({k: partial(run, feed) for k, run in runs.items()}, 1, options.rounds)
    faster = min(("oneDNN", "no oneDNN"), key=lambda name: np.median(times[name]))
    show(label, speedups(times, faster), {k: t for k, t in times.items() if k not in PATTERNS})


def bert_shaped() -> nn.Layer:
    block = nn.TransformerEncoderLayer(768, 12, 3072, activation="gelu")
    return nn.TransformerEncoder(block, 12)


def main() -> None:
    paddle.seed(0)
    paddle.set_grad_enabled(False)
    if "linear" in options.only:
        shapes = [linear(*shape, 128) for shape in ((768, 768), (768, 3072), (3072, 768))]
        show("Their geometric mean", [statistics.geometric_mean(r) for r in zip(*shapes)], {})
    if "token" in options.only:
        linear(4096, 4096, 1)
    if "bert" in options.only:
        whole("BERT-base shape, 128 tokens", bert_shaped(), paddle.randn([1, 128, 768]))
    for name in ("resnet50", "mobilenet_v2"):
        if name in options.only:
            model = getattr(paddle.vision.models, name)()
            whole(f"{name}, batch 1", model, paddle.randn([1, 3, 224, 224]))


if __name__ == "__main__":
    main()
