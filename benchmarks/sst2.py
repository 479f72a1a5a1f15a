"""Pretrained DistilBERT in each runtime: accuracy on SST-2, and time for 128 tokens."""

from __future__ import annotations

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

from _timing import limit_processor

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder of stsa.binary.train, .dev and .test")
parser.add_argument("--rounds", type=int, default=25)
options = parser.parse_args()
limit_processor(threads=1, avx2=False)
sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

import _runtimes as runtimes  # noqa: E402
import distilbert  # noqa: E402
import numpy as np  # noqa: E402
import paddle  # noqa: E402

import sparse_layers as sl  # noqa: E402


def main() -> None:
    paddle.set_grad_enabled(False)
    data = [batch for batch, _ in distilbert.read(options.data / "stsa.binary.train", limit=700)]
    test = distilbert.read(options.data / "stsa.binary.dev", options.data / "stsa.binary.test")
    sentences = [{"input_ids": row[None]} for batch in data for row in batch["input_ids"]]
    timed = {"input_ids": np.hstack([one["input_ids"] for one in sentences])[:, :128].copy()}
    specs = [paddle.static.InputSpec([None, None], "int64", "input_ids")]
    with tempfile.TemporaryDirectory() as folder:
        model = distilbert.pretrained()
        runs = runtimes.dense_runtimes(model, folder, sentences[::2], False, specs)
        for index, sparsity in enumerate((0, 0.5, 0.7)):
            model = distilbert.pretrained()
            if sparsity:
                sl.sparsify(model, sl.Block(sparsity, (1, 4)), include="encoder.*", data=data)
            fast = sl.accelerate(model, timed, precision="int8")
            runs[f"Ours, int8 at {sparsity:.0%}"] = runtimes.ours(fast, f"{folder}/{index}", specs)
    times = runtimes.race({k: partial(run, timed) for k, run in runs.items()}, 1, options.rounds)
    best = min((t for k, t in times.items() if not k.startswith("Ours")), key=np.median)
    for name, run in runs.items():
        speed = f"{1000 * np.median(times[name]):.1f} ms, {np.median(best / times[name]):.2f}x"
        print(f"{name}: {distilbert.accuracy(run, test):.2%}, {speed} the best dense", flush=True)


if __name__ == "__main__":
    main()
