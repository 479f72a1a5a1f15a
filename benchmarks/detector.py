"""The share of its text boxes that PaddleOCR 2 still finds with another folder as its detector."""

from __future__ import annotations

import argparse
from pathlib import Path

import cv2
import numpy as np
from paddleocr import PaddleOCR
from shapely import Polygon

import sparse_layers as sl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", type=Path, help="the folder of ch_PP-OCRv4_det_infer and the others")
parser.add_argument("data", type=Path, help="SROIE's folder, with img")
parser.add_argument("folders", nargs="*", type=Path, help="targets of sparse-layers compress")
parser.add_argument("--save-pages", type=Path, help="only write the untested pages to this folder")
options = parser.parse_args()

DENSE = options.models / "ch_PP-OCRv4_det_infer"


def detector(folder: Path) -> PaddleOCR:
    others = {"rec": "ch_PP-OCRv4_rec_infer", "cls": "ch_ppocr_mobile_v2_cls_infer"}
    folders = {f"{kind}_model_dir": str(options.models / name) for kind, name in others.items()}
    return PaddleOCR(show_log=False, det_model_dir=str(folder), **folders).text_detector


def pages(test: bool) -> dict[str, np.ndarray]:
    files = sorted((options.data / "img").glob("*.jpg"))
    return {f.stem: cv2.imread(str(f)) for f in files if (int(f.stem) % 3 == 0) == test}


def save_pages(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    steps = detector(DENSE).preprocess_op
    for name, image in pages(test=False).items():
        found = {"image": image}
        for step in steps:
            found = step(found)
        np.save(folder / f"{name}.npy", found[0])


def boxes(folder: Path) -> list[list[Polygon]]:
    find = detector(folder)
    return [list(map(Polygon, find(image)[0])) for image in pages(test=True).values()]


def main() -> None:
    sl.load_kernels()
    expected = boxes(DENSE)
    for folder in options.folders:
        kept = [
            any(box.intersection(other).area > 0.5 * box.union(other).area for other in new)
            for old, new in zip(expected, boxes(folder))
            for box in old
        ]
        print(f"{folder}: keeps {np.mean(kept):.2%} of {len(kept)} boxes, at an IoU of 0.5")


if __name__ == "__main__":
    save_pages(options.save_pages) if options.save_pages else main()
