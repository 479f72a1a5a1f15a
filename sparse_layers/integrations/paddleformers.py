"""The callback for PaddleFormers' `Trainer`. Importing it registers the stacked experts."""

from paddleformers.nn.experts import MoeExperts
from paddleformers.trainer import TrainerCallback

from ..model.layer_types import register_layer
from .trainer_callback import TrainerEvents

__all__ = ["SparsityCallback"]

register_layer(MoeExperts, {"gate_up_proj": 1, "down_proj": 1})


class SparsityCallback(TrainerEvents, TrainerCallback):
    __doc__ = TrainerEvents.__doc__
