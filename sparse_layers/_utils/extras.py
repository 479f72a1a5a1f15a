"""Importing optional dependencies."""

from __future__ import annotations

import importlib
from importlib.util import find_spec
from typing import Any

_PACKAGES = {
    "onnx": "onnx onnxruntime paddle2onnx",
    "pictures": "opencv-python-headless pillow pyyaml",
    "plot": "matplotlib",
    "safetensors": "safetensors",
}


def require(package: str, extra: str) -> None:
    """Raise ModuleNotFoundError, with advice to install `extra`, if `package` is missing."""
    if find_spec(package) is None:
        raise ModuleNotFoundError(
            f'this needs {package}: install paddle-sparse-layers with its extra "{extra}", or run '
            f"`pip install {_PACKAGES[extra]}`",
            name=package,
        )


def imported(module: str, extra: str) -> Any:
    """Import and return an optional module, or raise with advice to install `extra`."""
    require(module.partition(".")[0], extra)
    return importlib.import_module(module)
