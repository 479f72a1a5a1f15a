"""PP-OCRv4's recogniser in each runtime: accuracy on receipts, and time for one line."""

from __future__ import annotations

import argparse
import tempfile
from functools import partial
from pathlib import Path

from _timing import limit_processor

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path, help="the folder ch_PP-OCRv4_rec_infer")
parser.add_argument("keys", type=Path, help="its characters, ppocr_keys_v1.txt")
parser.add_argument("data", type=Path, help="SROIE's folder, with img and box")
parser.add_argument("--rounds", type=int, default=40)
parser.add_argument("--avx2", action="store_true", help="hold the runtimes to AVX2")
options = parser.parse_args()
limit_processor(threads=1, avx2=options.avx2)

import _receipts as receipts  # noqa: E402
import _runtimes as runtimes  # noqa: E402
import numpy as np  # noqa: E402
import paddle  # noqa: E402

import sparse_layers as sl  # noqa: E402

BASE = "ONNX Runtime float32"


def main() -> None:
    paddle.set_grad_enabled(False)
    others, _ = receipts.read(options.data, test=False)
    data = np.split(np.random.default_rng(0).permutation(others)[:128], 16)
    samples = [{"x": line[None]} for batch in data for line in batch]
    specs = runtimes.specs_of(samples[0])
    with tempfile.TemporaryDirectory() as folder:
        model = sl.load_program(options.model)
        runs = {"Paddle, the maker's files": runtimes.predictor(f"{options.model}/inference", True)}
        runs |= runtimes.dense_runtimes(model, folder, samples, True, specs)
        for sparsity, method in ((0, None), (0.5, "admm"), (0.7, "kfac")):
            model = sl.load_program(options.model)
            if sparsity:
                patterns = {receipts.WIDE_POINTWISE: sl.Block(sparsity, (1, 4))}
                if method == "kfac":
                    sl.permute_channels(model, data[0], patterns)
                sl.sparsify(model, patterns, data=data, method=method)
            fast, name = sl.accelerate(model, samples[0], precision="int8"), f"{sparsity:.0%}"
            runs[f"Ours, int8 at {name}"] = runtimes.ours(fast, f"{folder}/{name}", None)
            size = sum(path.stat().st_size for path in Path(folder).glob(f"{name}.*"))
            print(f"The files at {name} take {size / 1e6:.2f} MB", flush=True)
    timed = {name: partial(run, samples[0]) for name, run in runs.items()}
    times = runtimes.race(timed, 3, options.rounds)
    lines, texts = receipts.read(options.data, test=True)
    for name, run in runs.items():
        score = receipts.accuracy(lambda x, run=run: run({"x": x}), lines, texts, options.keys)
        ratio = np.median(times[BASE] / times[name])
        speed = f"{1000 * np.median(times[name]):.1f} ms, {ratio:.2f}x {BASE}"
        print(f"{name}: {score:.2%} of {len(texts)} lines, {speed}", flush=True)


if __name__ == "__main__":
    main()
