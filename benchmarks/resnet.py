"""Compress pretrained ResNet-50 without labels, and race the result against the dense runtimes."""

from __future__ import annotations

import argparse
import tempfile
from functools import partial
from pathlib import Path

from _timing import limit_processor

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("images", type=Path, help="a folder with one JPEG for each ImageNet class")
parser.add_argument("programs", nargs="*", help="prefixes or ONNX files from --compress-to")
parser.add_argument("--compress-to", help="only compress, to this prefix or name.onnx")
parser.add_argument("--max-drop", type=float, default=0.03)
parser.add_argument("--rounds", type=int, default=25)
options = parser.parse_args()
limit_processor(threads=1, avx2=False)

import _imagenet  # noqa: E402
import _runtimes as runtimes  # noqa: E402
import numpy as np  # noqa: E402
import paddle  # noqa: E402

import sparse_layers as sl  # noqa: E402

SPECS = [paddle.static.InputSpec([None, 3, 224, 224], name="x")]
MODEL = _imagenet.from_timm(paddle.vision.models.resnet50(), "timm/resnet50.a1_in1k")
OTHERS = _imagenet.read(options.images, test=False)


def compress(target: str) -> None:
    portable, data = target.endswith(".onnx") and "onnx", np.split(OTHERS, 125)
    result = sl.compress(
        MODEL, data, max_drop=options.max_drop, portable=portable, example=OTHERS[:1]
    )
    print(result)
    sl.export(result.fast, target, SPECS)


def main() -> None:
    sl.load_kernels()
    samples = [{"x": image[None]} for image in OTHERS[:32]]
    with tempfile.TemporaryDirectory() as folder:
        runs = runtimes.dense_runtimes(MODEL, folder, samples, True, SPECS)
        for path in options.programs:
            if path.endswith(".onnx"):
                runs[f"Ours, {path}"] = runtimes.onnx_runtime(path)
            else:
                runs[f"Ours, {path}"] = runtimes.predictor(path, False)
    works = {name: partial(run, samples[0]) for name, run in runs.items()}
    times = runtimes.race(works, 1, options.rounds)
    best = min(
        (name for name in runs if not name.startswith("Ours")), key=lambda n: np.median(times[n])
    )
    for name in runs:
        ratio = np.median(times[best] / times[name])
        print(f"{name}: {1000 * np.median(times[name]):.1f} ms, {ratio:.2f}x {best}", flush=True)
    test = _imagenet.read(options.images, test=True)
    for name in (name for name in runs if name.startswith("Ours") or "int8" in name):
        found = [runs[name]({"x": image[None]}).argmax() for image in test]
        print(f"{name}: {np.mean(found == np.arange(0, 1000, 2)):.1%} right", flush=True)


if __name__ == "__main__":
    compress(options.compress_to) if options.compress_to else main()
