"""Pretrained DistilBERT in each runtime: accuracy on SST-2, and time for 128 tokens."""

from __future__ import annotations

import argparse
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from _timing import limit_processor

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder of stsa.binary.train, .dev and .test")
parser.add_argument(
    "programs", nargs="*", help="prefixes or ONNX files from examples/distilbert.py"
)
parser.add_argument("--patterns", nargs="+", default=[], help='such as "50%% blocks of 1x4"')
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
    data, test = distilbert.unlabelled(options.data), distilbert.test_set(options.data)
    sentences = [{"input_ids": row[None]} for batch in data[:24] for row in batch["input_ids"]]
    timed, model = distilbert.one_long_input(data), distilbert.pretrained()
    with tempfile.TemporaryDirectory() as folder:
        runs = runtimes.dense_runtimes(model, folder, sentences, False, distilbert.SPECS)
        fast = sl.accelerate(model, timed, precision="int8")
        runs["Ours, dense int8"] = runtimes.ours(fast, f"{folder}/int8", distilbert.SPECS)
        for index, pattern in enumerate(options.patterns):
            model = sl.sparsify(
                distilbert.pretrained(), pattern, data=data[:24], method="sparsegpt"
            )
            fast = sl.accelerate(model, timed, precision="int8")
            runs[f"Ours, {pattern}"] = runtimes.ours(fast, f"{folder}/{index}", distilbert.SPECS)
        for path in options.programs:
            if path.endswith(".onnx"):
                found = runtimes.onnx_runtimes(shutil.copy(path, folder), sentences, False)
                runs |= {f"Ours, {path}, in {name}": run for name, run in found.items()}
            else:
                runs[f"Ours, {path}"] = runtimes.predictor(path, False)
    times = runtimes.race({k: partial(run, timed) for k, run in runs.items()}, 1, options.rounds)
    best = min((t for k, t in times.items() if not k.startswith("Ours")), key=np.median)
    for name, run in runs.items():
        speed = f"{1000 * np.median(times[name]):.1f} ms, {np.median(best / times[name]):.2f}x"
        print(f"{name}: {distilbert.accuracy(run, test):.2%}, {speed} the best dense", flush=True)


if __name__ == "__main__":
    main()
