"""Decorating optimizers, so that their updates keep weights pruned and drive schedules."""

from .decorating import check_optimizer, decorate, decorate_updates, parameters_of, wrap_method
from .updates import copy_to_master_weights, live_optimizers_of, mask_master_weights, optimizers_of

__all__ = [
    "check_optimizer",
    "copy_to_master_weights",
    "decorate",
    "decorate_updates",
    "live_optimizers_of",
    "mask_master_weights",
    "optimizers_of",
    "parameters_of",
    "wrap_method",
]
