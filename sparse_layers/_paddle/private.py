"""Paddle's private modules and classes, which are looked up only when a feature needs them.

A later Paddle may move any of them. That must break only one feature, never `import sparse_layers`.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

import paddle


class PrivateModule:
    """A private module of Paddle's, imported when one of its names is first read.

    Args:
        path: The module's dotted name.
        feature: What the library cannot do without the module, for the error message.
    """

    def __init__(self, path: str, feature: str) -> None:
        self.__path, self.__feature = path, feature

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_PrivateModule")):  # asked for by `inspect` and `copy`
            raise AttributeError(name)
        try:
            found = getattr(import_module(self.__path), name)
        except (ImportError, AttributeError) as error:
            raise ImportError(
                f"sparse_layers needs {self.__path}.{name} for {self.__feature}, and Paddle "
                f"{paddle.__version__} does not have it there; upgrade sparse_layers, or install "
                "an earlier Paddle"
            ) from error
        setattr(self, name, found)  # later reads are plain attribute lookups
        return found


def paddle_class_name(cls: type) -> str | None:
    """Return the name of a class that Paddle itself defines, and None for any other class."""
    return cls.__name__ if cls.__module__.startswith("paddle.") else None


def is_instance_of(candidate: object, *names: str) -> bool:
    """Whether `candidate` is an instance of a Paddle class with one of `names`, in any module."""
    return any(paddle_class_name(cls) in names for cls in type(candidate).__mro__)
