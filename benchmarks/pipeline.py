"""PaddleOCR 3 from pictures to text: as it comes, with its models on OpenVINO, and with ours."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from _timing import limit_processor

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="SROIE's folder, with img and box")
parser.add_argument("dense", nargs=2, help="the folders of PP-OCRv4_mobile_det and _rec")
parser.add_argument("fast", nargs=2, help="the targets of sparse-layers compress for those")
options = parser.parse_args()
limit_processor(threads=1, avx2=False)
os.environ["PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK"] = "True"

import _receipts as receipts  # noqa: E402
import _runtimes as runtimes  # noqa: E402
import cv2  # noqa: E402
import numpy as np  # noqa: E402

del sys.path[0]  # PaddleOCR would take this folder's scripts for packages of the same names

from paddleocr import PaddleOCR  # noqa: E402

import sparse_layers as sl  # noqa: E402

BASE = "OpenVINO float32"


def reader(folders: list[str], **engine: object) -> PaddleOCR:
    return PaddleOCR(
        text_detection_model_name="PP-OCRv4_mobile_det",
        text_detection_model_dir=folders[0],
        text_recognition_model_name="PP-OCRv4_mobile_rec",
        text_recognition_model_dir=folders[1],
        text_det_limit_type="max",
        text_det_limit_side_len=960,
        text_recognition_batch_size=1,  # which pads the least, and is the fastest for every side
        use_doc_orientation_classify=False,
        use_doc_unwarping=False,
        use_textline_orientation=False,
        engine="paddle_static",
        engine_config={"cpu_threads": 1, **engine},
    )


def on_openvino(folders: list[str]) -> PaddleOCR:
    ocr = reader(folders, run_mode="paddle")
    models = ocr.paddlex_pipeline.text_det_model, ocr.paddlex_pipeline.text_rec_model
    for model, folder in zip(models, folders):
        with tempfile.TemporaryDirectory() as scratch:
            sl.export(sl.load_program(folder), path := f"{scratch}/dense.onnx")
            run = runtimes.openvino(path, "f32")
        model.runner = lambda x, run=run: [run({"x": x[0]})]
    return ocr


def main() -> None:
    cv2.setNumThreads(1)
    sl.load_kernels()
    readers = {
        "Paddle, oneDNN": reader(options.dense, run_mode="mkldnn", enable_new_ir=False),
        BASE: on_openvino(options.dense),
        "Ours": reader(options.fast, run_mode="mkldnn", enable_new_ir=False),
    }
    files = [f for f in sorted((options.data / "img").glob("*.jpg")) if int(f.stem) % 3 == 0]
    times, right, lines = {name: [] for name in readers}, Counter(), 0
    for turn, file in enumerate(files):
        rows = (options.data / "box" / f"{file.stem}.csv").read_text(encoding="utf-8").splitlines()
        labels = Counter(receipts.normalised(row.split(",", 8)[8] for row in rows if row))
        lines, image = lines + sum(labels.values()), cv2.imread(str(file))
        for name in list(readers)[:: -1 if turn % 2 else 1]:
            start = time.perf_counter()
            (page,) = readers[name].predict(image)
            times[name].append(time.perf_counter() - start)
            right[name] += sum((labels & Counter(receipts.normalised(page["rec_texts"]))).values())
    for name, own in times.items():
        speed = f"{np.median(own):.2f} s a page, {np.median(np.divide(times[BASE], own)):.2f}x"
        print(f"{name}: {right[name] / lines:.2%} of {lines} lines, {speed} {BASE}")


if __name__ == "__main__":
    main()
