"""The callback for PaddleNLP's `Trainer`."""

from paddlenlp.trainer import TrainerCallback

from .trainer_callback import TrainerEvents

__all__ = ["SparsityCallback"]


class SparsityCallback(TrainerEvents, TrainerCallback):
    __doc__ = TrainerEvents.__doc__
