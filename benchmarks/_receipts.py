"""Text lines from the SROIE receipts, prepared as PaddleOCR prepares them, and their accuracy."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import groupby
from math import ceil
from pathlib import Path

import cv2
import numpy as np

HEIGHT, WIDTH = 48, 320
WIDE_POINTWISE = "backbone.blocks[56].*.pw_conv"  # the recogniser's layers with most of its work


def read(folder: Path, test: bool) -> tuple[np.ndarray, list[str]]:
    """Return the lines and their texts. The test receipts are those whose number divides by 3."""
    lines, texts = [], []
    for boxes in sorted((folder / "box").glob("*.csv")):
        if (int(boxes.stem) % 3 == 0) != test:
            continue
        image = cv2.imread(str(folder / "img" / f"{boxes.stem}.jpg"))
        for row in filter(None, boxes.read_text(encoding="utf-8").splitlines()):
            *corners, text = row.split(",", 8)
            xs, ys = np.array(corners, int).clip(0).reshape(4, 2).T
            crop = image[ys.min() : ys.max(), xs.min() : xs.max()]
            if crop.size and 2 <= crop.shape[1] / crop.shape[0] <= WIDTH / HEIGHT:
                lines.append(_prepared(crop))
                texts.append(text)
    return np.stack(lines), texts


def _prepared(crop: np.ndarray) -> np.ndarray:
    width = min(WIDTH, ceil(HEIGHT * crop.shape[1] / crop.shape[0]))
    scaled = cv2.resize(crop, (width, HEIGHT)).transpose(2, 0, 1) / 127.5 - 1
    return np.pad(scaled, [(0, 0), (0, 0), (0, WIDTH - width)]).astype("float32")


def normalised(texts: Iterable[str]) -> np.ndarray:
    """Return the texts as they are compared: without case or spaces."""
    return np.array([text.upper().replace(" ", "") for text in texts])


def decoded(run: Callable[[np.ndarray], np.ndarray], lines: np.ndarray, keys: Path) -> np.ndarray:
    """Return the normalised text that greedy CTC decoding reads in each line."""
    characters = ["", *keys.read_text(encoding="utf-8").rstrip("\n").split("\n"), " "]
    frames = (run(line[None])[0].argmax(-1) for line in lines)
    return normalised("".join(characters[index] for index, _ in groupby(best)) for best in frames)


def accuracy(
    run: Callable[[np.ndarray], np.ndarray], lines: np.ndarray, texts: list[str], keys: Path
) -> float:
    """Return the share of lines that are read right."""
    return float(np.mean(decoded(run, lines, keys) == normalised(texts)))
