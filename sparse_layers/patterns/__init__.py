"""Patterns turn scores into masks. They do not depend on layers."""

from __future__ import annotations

import re
from numbers import Real
from typing import Union

from .._utils.arguments import as_keyword, parsed_number
from .base import Pattern, ScoreSource
from .block import Block
from .channels import Channels
from .nm import NM
from .unstructured import Unstructured

__all__ = [
    "EXISTING",
    "NM",
    "Block",
    "Channels",
    "Pattern",
    "PatternLike",
    "ScoreSource",
    "Unstructured",
    "as_pattern",
    "is_existing",
]

PatternLike = Union[Pattern, str, float]
EXISTING = "existing"
_BLOCKS = re.compile(r"([\d.]+\s*%?)(?:\s*blocks?(?:\s+of)?|[\s:,])\s*(\d+)\s*[x\u00d7]\s*(\d+)")
_CHANNELS = re.compile(r"([\d.]+\s*%?)\s*(?:of\s+(?:the\s+)?)?(global\s+)?channels?")


def as_pattern(value: object) -> Pattern:
    """Return `value` as a pattern: `"2:4"` is `NM(2, 4)` and `0.9` is `Unstructured(0.9)`."""
    if isinstance(value, Pattern):
        return value
    text = as_keyword(value)
    if isinstance(text, str) and (match := re.fullmatch(r"(\d+)\s*:\s*(\d+)", text)):
        return NM(int(match[1]), int(match[2]))
    if isinstance(text, str) and (match := _BLOCKS.fullmatch(text)):
        return Block(match[1], (int(match[2]), int(match[3])))  # type: ignore[arg-type]
    if isinstance(text, str) and (match := _CHANNELS.fullmatch(text)):
        return Channels(match[1], allocation="global" if match[2] else "uniform")  # type: ignore[arg-type]
    if isinstance(value, int) and 0 < value // 60 < value % 60:
        n, m = divmod(value, 60)
        percentage = f"for {value}% write {value / 100:g}. " if value < 100 else ""
        raise ValueError(
            f"sparsity is the fraction to prune and must be above 0 and below 1, got {value}; "
            f'{percentage}YAML reads an unquoted {n}:{m} as {value}, so for N:M write "{n}:{m}" '
            "in quotes"
        )
    if isinstance(value, Real) or parsed_number(value) is not None:
        return Unstructured(value)  # type: ignore[arg-type]
    advice = (
        'write N:M as "2:4", a sparsity as a number such as 0.9, blocks as "50% blocks of 1x4", '
        'channels as "30% channels", or use NM, Unstructured, Block, Channels'
    )
    if is_existing(value):
        raise ValueError(f'the pattern "{EXISTING}" is for sparsify alone; here, {advice}')
    if not isinstance(value, str):
        raise TypeError(f"pattern={value!r} is not a pattern; {advice}")
    raise ValueError(f'pattern="{value}" is not a pattern; {advice}')


def is_existing(value: object) -> bool:
    """Whether `value` asks for masks at the zeros that the weights already have."""
    return isinstance(value, str) and as_keyword(value) == EXISTING
