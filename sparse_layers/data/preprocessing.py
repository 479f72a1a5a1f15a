"""The preprocessing that an exported model's `inference.yml` describes, as PaddleX runs it.

PaddleOCR's and PaddleClas's steps are listed under `PreProcess.transform_ops`, and
PaddleDetection's under `Preprocess`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np

from .._utils.arrays import Array
from .._utils.extras import imported

RECORD = "sparse-layers record saves what your own pipeline feeds the model"

_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
_LONGEST_PAGE, _LONGEST_LINE = 4000, 3200  # in pixels
_FILTERS = {"nearest": 0, "linear": 1, "bilinear": 1, "bicubic": 2, "area": 3, "lanczos4": 4}
_FOR_LABELS = ("KeepKeys", "DetLabelEncode", "MultiLabelEncode", "CTCLabelEncode")


@dataclass
class _Picture:
    """A picture on its way to the model. It starts as RGB, with the channels last.

    Attributes:
        size, scale: Its height and width after PaddleDetection's `Resize`, and their factors.
    """

    pixels: Array
    size: Sequence[float]
    scale: Sequence[float] = (1, 1)

    def resize(self, height: float, width: float, interpolation: int = 1) -> None:
        size = max(1, int(width)), max(1, int(height))
        self.pixels = imported("cv2", "pictures").resize(
            self.pixels, size, None, 0, 0, interpolation
        )


class Preprocessing:
    """Turns a picture into the arrays that a model takes.

    Attributes:
        reads_lines: Whether the model takes single lines of text.

    Raises:
        ValueError: If the file is missing or damaged, or has a step or a setting that is unknown.
    """

    def __init__(self, file: Path) -> None:
        yaml = imported("yaml", "pictures")
        if not file.is_file():
            raise ValueError(
                f'pictures need the model\'s preprocessing, and "{file}" is missing; {RECORD}'
            )
        try:
            steps = list(_steps_in(yaml.safe_load(file.read_bytes())))
            self._steps = [partial(function, **settings) for function, settings in steps]
            self(np.zeros((256, 512, 3), "uint8"))
        except _Unknown as error:
            raise ValueError(f'"{file}" has {error}, which is not supported; {RECORD}') from None
        except (yaml.YAMLError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f'"{file}" describes no usable preprocessing: {error}') from error
        self.reads_lines = any(function is _resize_line for function, _ in steps)

    def __call__(self, rgb: Array) -> dict[str, Array]:
        """Return one sample of each input, under PaddleDetection's names."""
        picture = _Picture(rgb, rgb.shape[:2])
        for step in self._steps:
            step(picture)
        found = {"image": picture.pixels, "im_shape": picture.size, "scale_factor": picture.scale}
        return {name: np.asarray(each, "float32") for name, each in found.items()}


class _Unknown(Exception):
    """Names a step or a setting that cannot be applied."""


def _steps_in(config: Any) -> Iterator[tuple[Callable[..., None], dict[str, Any]]]:
    if "Preprocess" in config:
        table, listed = _DETECTION, [(step.pop("type"), step) for step in config["Preprocess"]]
    elif "PreProcess" in config:
        table = _TRANSFORMS
        listed = [pair for step in config["PreProcess"]["transform_ops"] for pair in step.items()]
    else:
        raise ValueError('it has no "PreProcess" or "Preprocess"')
    for name, given in ((name, dict(given or {})) for name, given in listed):
        if name in _FOR_LABELS:
            continue
        if name not in table:
            raise _Unknown(f'the step "{name}"')
        if unknown := given.keys() - list(inspect.signature(table[name]).parameters)[1:]:
            raise _Unknown(f'"{min(unknown)}" in the step "{name}"')
        model = str(config.get("Global", {}).get("model_name"))
        if table[name] is _resize_page and model.startswith("PP-OCR"):
            given = {"resize_long": 960, "limit_type": "max", **given}
        yield table[name], given


def _require(is_known: bool, setting: str, value: object) -> None:
    if not is_known:
        raise _Unknown(f"{setting}: {value}")


def _decode(picture: _Picture, img_mode: str = "RGB", channel_first: bool = False) -> None:
    _require(img_mode in ("RGB", "BGR"), "img_mode", img_mode)
    _require(not channel_first, "channel_first", channel_first)
    picture.pixels = picture.pixels[..., ::-1] if img_mode == "BGR" else picture.pixels


def _resize_page(picture: _Picture, resize_long: int = 736, limit_type: str = "min") -> None:
    """Bound the longer side from above, or the shorter from below, and round both to 32."""
    sides = np.array(picture.pixels.shape[:2])
    factors = {
        "max": min(1, resize_long / sides.max()),
        "min": max(1, resize_long / sides.min()),
        "resize_long": resize_long / sides.max(),
    }
    _require(limit_type in factors, "limit_type", limit_type)
    sides = np.floor(sides * factors[limit_type])
    sides = np.floor(sides * min(1, _LONGEST_PAGE / sides.max()))
    picture.resize(*np.maximum(32, 32 * np.round(sides / 32)))


def _resize_line(picture: _Picture, image_shape: Sequence[int]) -> None:
    """Scale to the height and to [-1, 1], pad to the least width, and put the channels first."""
    (_, height, least), ratio = image_shape, picture.pixels.shape[1] / picture.pixels.shape[0]
    padded = min(int(height * max(least / height, ratio)), _LONGEST_LINE)
    picture.resize(height, width := min(ceil(height * ratio), padded))
    pixels = picture.pixels.transpose(2, 0, 1) / 127.5 - 1
    picture.pixels = np.pad(pixels, [(0, 0), (0, 0), (0, padded - width)])


def _resize_image(
    picture: _Picture,
    resize_short: int | None = None,
    size: int | Sequence[int] | None = None,
    interpolation: str = "linear",
    backend: str = "cv2",
) -> None:
    _require(backend == "cv2", "backend", backend)
    _require(interpolation.lower() in _FILTERS, "interpolation", interpolation)
    sides = np.array(picture.pixels.shape[:2])
    height, width = np.round(sides * resize_short / sides.min()) if resize_short else _sides(size)
    picture.resize(height, width, _FILTERS[interpolation.lower()])


def _crop(picture: _Picture, size: int | Sequence[int] = 224) -> None:
    height, width = _sides(size)
    top, left = (max(0, (a - b) // 2) for a, b in zip(picture.pixels.shape, (height, width)))
    picture.pixels = picture.pixels[top : top + height, left : left + width]


def _sides(size: Any) -> Array:
    """Return the height and width for one number, or for a width and a height."""
    return np.broadcast_to(size, 2)[::-1].astype(int)


def _normalise(
    picture: _Picture,
    scale: float | str = 1 / 255,
    mean: Sequence[float] = _MEAN,
    std: Sequence[float] = _DEVIATION,
    order: str | None = "",
    channel_num: int = 3,
) -> None:
    _require(order in ("", "hwc"), "order", order)
    _require(channel_num == 3, "channel_num", channel_num)
    above, _, below = str(scale).partition("/")  # often written as 1./255.
    scaled = picture.pixels * np.float32(float(above) / float(below or 1))
    picture.pixels = (scaled - np.array(mean, "float32")) / np.array(std, "float32")


def _channels_first(picture: _Picture) -> None:
    picture.pixels = picture.pixels.transpose(2, 0, 1)


def _resize_for_boxes(
    picture: _Picture, target_size: Sequence[int], keep_ratio: bool = False, interp: int = 2
) -> None:
    _require(interp in _FILTERS.values(), "interp", interp)
    old, new = np.array(picture.pixels.shape[:2]), np.array(target_size)
    new = np.round(old * min(np.sort(new) / np.sort(old))) if keep_ratio else new
    picture.resize(new[0], new[1], interp)
    picture.size, picture.scale = list(new), list(new / old)


def _normalise_for_boxes(
    picture: _Picture,
    mean: Sequence[float] = _MEAN,
    std: Sequence[float] = _DEVIATION,
    is_scale: bool = True,
    norm_type: str | None = "mean_std",
) -> None:
    is_plain = norm_type == "none"
    _require(is_plain or norm_type in ("mean_std", None), "norm_type", norm_type)
    mean, std = ([0], [1]) if is_plain else (mean, std)
    _normalise(picture, 1 / 255 if is_scale else 1, mean, std)


def _pad(picture: _Picture, size: Any, fill_value: Sequence[float] = (114,) * 3) -> None:
    canvas = np.full((*np.broadcast_to(size, 2), 3), fill_value, "float32")
    canvas[: picture.pixels.shape[0], : picture.pixels.shape[1]] = picture.pixels
    picture.pixels = canvas


def _pad_to_stride(picture: _Picture, stride: int = 32) -> None:
    missing = (-side % max(1, stride) for side in picture.pixels.shape[1:])
    picture.pixels = np.pad(picture.pixels, [(0, 0), *((0, each) for each in missing)])


_TRANSFORMS: Mapping[str, Callable[..., None]] = {
    "DecodeImage": _decode,
    "DetResizeForTest": _resize_page,
    "RecResizeImg": _resize_line,
    "ResizeImage": _resize_image,
    "CropImage": _crop,
    "NormalizeImage": _normalise,
    "ToCHWImage": _channels_first,
}
_DETECTION: Mapping[str, Callable[..., None]] = {
    "Resize": _resize_for_boxes,
    "NormalizeImage": _normalise_for_boxes,
    "Permute": _channels_first,
    "Pad": _pad,
    "PadStride": _pad_to_stride,
}
