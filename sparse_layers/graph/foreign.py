"""Recognising files that are mistaken for a saved program, to say what to use instead."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from .._utils.files import first_bytes


class Form(NamedTuple):
    """A kind of file: the ends of its usual names, a pattern for its first bytes, and a remedy.

    Attributes:
        is_model: Whether such a file, beside a Paddle model, is likely another form of that model.
    """

    name: str
    endings: tuple[str, ...]
    start: bytes | None
    remedy: str
    is_model: bool = True


_USE_ORIGINAL = "give the exported Paddle model that it was made from"
_EXPORT = (
    "it holds weights without a program, so load it into the model's class and call "
    "sparse_layers.export, or use your toolkit's export script"
)
_LFS_POINTER = Form(
    "a Git LFS pointer", (), rb"version https://git-lfs", "run `git lfs pull` to fetch it", False
)
_FORMS = (
    Form(
        "an ONNX model",
        (".onnx", ".ort"),
        rb"\x08[\x01-\x1f][\x12\x3a]",
        f"{_USE_ORIGINAL}, or convert it with X2Paddle",
    ),
    Form("a Paddle Lite model", (".nb",), None, _USE_ORIGINAL),
    Form("a TensorRT engine", (".trt", ".engine"), None, _USE_ORIGINAL),
    Form("a PyTorch file", (".pt", ".pth"), None, "convert the model with X2Paddle", False),
    Form(
        "a state dict or packed checkpoint",
        (".pdparams", ".pdema", ".safetensors", ".index.json"),
        rb"\x80[\x02-\x05]}|\x80[\x04\x05]\x95.{8}}|.{5}\0{3}\{",
        _EXPORT,
    ),
    Form(
        "an archive",
        (".tar", ".tgz", ".gz", ".bz2", ".xz", ".zip", ".7z"),
        rb"PK\x03\x04|\x1f\x8b|.{257}ustar",
        "unpack it, and give the folder with the model",
        False,
    ),
)


def form_by_name(file: Path) -> Form | None:
    """Return the kind of file that a name suggests, or None."""
    return next((form for form in _FORMS if file.name.lower().endswith(form.endings)), None)


def explanation(file: Path) -> str | None:
    """Return what a file is and what to do about it, or None if it is of no known foreign kind."""
    start = first_bytes(file)
    by_start = (f for f in (_LFS_POINTER, *_FORMS) if f.start and re.match(f.start, start, re.S))
    form = next(by_start, None)
    if form is not _LFS_POINTER:
        form = form_by_name(file) or form
    return form and f'"{file}" is {form.name}, not a saved Paddle program; {form.remedy}'
