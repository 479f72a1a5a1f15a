"""Text lines from the SROIE receipts, and rendered Chinese ones, prepared as PaddleOCR does."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache
from itertools import groupby
from math import ceil
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

HEIGHT, WIDTH, LONG_WIDTH = 48, 320, 960
KINDS = ("short", "long", "Chinese")
FONT = "wqy-microhei.ttc"  # of Debian's fonts-wqy-microhei
WIDE_POINTWISE = "backbone.blocks[56].*.pw_conv"  # the recogniser's layers with most of its work


def read(folder: Path, test: bool, kind: str = "short") -> tuple[np.ndarray, list[str]]:
    """Return the lines and their texts. The test receipts are those whose number divides by 3."""
    if kind == "Chinese":
        return _rendered(1000, seed=int(test))
    narrowest, widest = (2 * HEIGHT, WIDTH) if kind == "short" else (WIDTH + 1e-9, LONG_WIDTH)
    lines, texts = [], []
    for boxes in sorted((folder / "box").glob("*.csv")):
        if (int(boxes.stem) % 3 == 0) != test:
            continue
        image = cv2.imread(str(folder / "img" / f"{boxes.stem}.jpg"))
        for row in filter(None, boxes.read_text(encoding="utf-8").splitlines()):
            *corners, text = row.split(",", 8)
            xs, ys = np.array(corners, int).clip(0).reshape(4, 2).T
            crop = image[ys.min() : ys.max(), xs.min() : xs.max()]
            if crop.size and narrowest <= HEIGHT * crop.shape[1] / crop.shape[0] <= widest:
                lines.append(_prepared(crop, widest))
                texts.append(text)
    return np.stack(lines), texts


def _rendered(count: int, seed: int) -> tuple[np.ndarray, list[str]]:
    """Draw lines of six random characters from the first level of GB 2312."""
    font, draw = ImageFont.truetype(FONT, 32), np.random.default_rng(seed).integers
    lines, texts = [], []
    for codes in draw([0xB0, 0xA1], [0xD7, 0xFF], (count, 6, 2), dtype="uint8"):
        texts.append(codes.tobytes().decode("gb2312"))
        image = Image.new("RGB", (204, 44), "white")
        ImageDraw.Draw(image).text((6, 4), texts[-1], "black", font)
        lines.append(_prepared(np.asarray(image), WIDTH))
    return np.stack(lines), texts


def _prepared(crop: np.ndarray, padded: int) -> np.ndarray:
    width = min(padded, ceil(HEIGHT * crop.shape[1] / crop.shape[0]))
    scaled = cv2.resize(crop, (width, HEIGHT)).transpose(2, 0, 1) / 127.5 - 1
    return np.pad(scaled, [(0, 0), (0, 0), (0, padded - width)]).astype("float32")


def normalised(texts: Iterable[str]) -> np.ndarray:
    """Return the texts as they are compared: without case or spaces."""
    return np.array([text.upper().replace(" ", "") for text in texts])


@cache
def _characters(keys: Path) -> list[str]:
    return ["", *keys.read_text(encoding="utf-8").rstrip("\n").split("\n"), " "]


def texts_in(output: np.ndarray, keys: Path) -> np.ndarray:
    """Return the normalised text that greedy CTC decoding reads in each line of an output."""
    lines = (groupby(frames) for frames in output.argmax(-1))
    return normalised("".join(_characters(keys)[index] for index, _ in line) for line in lines)


def decoded(run: Callable[[np.ndarray], np.ndarray], lines: np.ndarray, keys: Path) -> np.ndarray:
    return np.concatenate([texts_in(run(line[None]), keys) for line in lines])


def accuracy(
    run: Callable[[np.ndarray], np.ndarray], lines: np.ndarray, texts: list[str], keys: Path
) -> float:
    """Return the share of lines that are read right."""
    return float(np.mean(decoded(run, lines, keys) == normalised(texts)))
