"""Sparsity inside other people's trainers. Importing this package imports no toolkit.

Each toolkit has a module of its own: `paddleclas`, `paddledet`, `paddlenlp` and `paddleformers`.
"""

from .ema import ModelEMA
from .hapi import SparsityCallback
from .lora import load_adapters, mask_adapters

__all__ = ["ModelEMA", "SparsityCallback", "load_adapters", "mask_adapters"]
