"""Folders that stand in for PP-OCRv4's recogniser: accuracy on each kind of line, and time."""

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
parser.add_argument("folders", nargs="*", help="targets of sparse-layers compress or prune")
parser.add_argument("--save-lines", type=Path, help="only write the untested lines to this folder")
parser.add_argument("--rounds", type=int, default=40)
options = parser.parse_args()
limit_processor(threads=1, avx2=False)

import _receipts as receipts  # noqa: E402
import _runtimes as runtimes  # noqa: E402
import numpy as np  # noqa: E402

import sparse_layers as sl  # noqa: E402

BASE = "OpenVINO float32"


def save_lines(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for kind in receipts.KINDS:
        np.save(folder / f"{kind}.npy", receipts.read(options.data, False, kind)[0])


def main() -> None:
    sl.load_kernels()
    tests = {kind: receipts.read(options.data, True, kind) for kind in receipts.KINDS}
    with tempfile.TemporaryDirectory() as folder:
        sl.export(sl.load_program(options.model), path := f"{folder}/dense.onnx")
        runs = {BASE: runtimes.openvino(path, "f32"), "ONNX Runtime": runtimes.onnx_runtime(path)}
    for name in options.folders:
        is_onnx = name.endswith(".onnx")
        runs[name] = (
            runtimes.onnx_runtime(name)
            if is_onnx
            else runtimes.predictor(f"{name}/inference", False)
        )
    line = {"x": tests["short"][0][:1]}
    times = runtimes.race(
        {name: partial(run, line) for name, run in runs.items()}, 3, options.rounds
    )
    for name in runs:
        ratio = np.median(times[BASE] / times[name])
        print(f"{name}: {1000 * np.median(times[name]):.1f} ms, {ratio:.2f}x {BASE}", flush=True)
    for name in (BASE, *options.folders):
        for kind, test in tests.items():
            score = receipts.accuracy(lambda x, run=runs[name]: run({"x": x}), *test, options.keys)
            print(f"{name}: {score:.2%} of {len(test[1])} {kind} lines", flush=True)


if __name__ == "__main__":
    save_lines(options.save_lines) if options.save_lines else main()
