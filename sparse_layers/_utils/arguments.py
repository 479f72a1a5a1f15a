"""Reading numbers and names as people type them, or as a YAML file gives them."""

from __future__ import annotations

import math
import unicodedata
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from numbers import Integral, Real


def as_keyword(value: object) -> object:
    """Return text in lower case, without outer spaces or full-width forms; other values as is."""
    return unicodedata.normalize("NFKC", value).strip().lower() if isinstance(value, str) else value


def parsed_number(value: object) -> float | None:
    """Return a number, or text such as `"2e-4"` or `"90%"`, as a float; None for anything else."""
    text = as_keyword(value)
    if isinstance(text, str):
        # In decimal, so that "7%" is exactly the float 0.07.
        with suppress(InvalidOperation, ValueError):
            return float(Decimal(text.removesuffix("%")) / (100 if text.endswith("%") else 1))
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else None


def checked_number(value: object, name: str) -> float:
    """Return the argument `name` as a float, or raise TypeError if it is no number."""
    number = parsed_number(value)
    if number is None:
        raise TypeError(f"{name} must be a number, got {value!r}")
    return number


def checked_int(value: object, name: str) -> int:
    """Return the argument `name` as an int, or raise TypeError if it is no whole number.

    `"750"` and `750.0` count, and so does a product such as `0.07 * 100` that rounding has moved.
    """
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    number = None if str(as_keyword(value)).endswith("%") else parsed_number(value)
    if number is None or not math.isfinite(number) or abs(number - round(number)) > 1e-6:
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    return round(number)


def checked_flag(value: object, name: str) -> bool:
    """Return the argument `name` as a bool. The texts "true" and "false" count."""
    if isinstance(value, bool):
        return value
    if not isinstance(value, str) or as_keyword(value) not in ("true", "false"):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return as_keyword(value) == "true"
