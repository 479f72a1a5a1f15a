"""A replacement for `paddle.incubate.asp`: write `from sparse_layers import asp` instead."""

from . import utils
from .optimizer import decorate
from .pruning import prune_model
from .registry import add_supported_layer, reset_excluded_layers, set_excluded_layers
from .utils import (
    CheckMethod,
    MaskAlgo,
    calculate_density,
    check_mask_1d,
    check_mask_2d,
    check_sparsity,
    create_mask,
    get_mask_1d,
    get_mask_2d_best,
    get_mask_2d_greedy,
)

__all__ = [
    "CheckMethod",
    "MaskAlgo",
    "add_supported_layer",
    "calculate_density",
    "check_mask_1d",
    "check_mask_2d",
    "check_sparsity",
    "create_mask",
    "decorate",
    "get_mask_1d",
    "get_mask_2d_best",
    "get_mask_2d_greedy",
    "prune_model",
    "reset_excluded_layers",
    "set_excluded_layers",
    "utils",
]
