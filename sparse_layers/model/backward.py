"""Taking gradients through a private copy of a model that is in eval mode."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import paddle
from paddle import Tensor, nn

from .._paddle.recurrent import FUSED_RECURRENT

# What Paddle raises for a model that it can run, but cannot differentiate.
BACKWARD_ERRORS = (RuntimeError, ValueError, NotImplementedError, OSError)


@contextmanager
def ready_for_backward(model: nn.Layer) -> Iterator[None]:
    """Inside the block, an eval-mode model passes gradients back, and keeps none of its own."""
    with ExitStack() as stack:
        recurrent = [
            s for s in model.sublayers(include_self=True) if isinstance(s, FUSED_RECURRENT)
        ]
        # These have a backward pass only in train mode, and only if their weights get gradients.
        for layer in recurrent:
            stack.callback(vars(layer).update, training=False, dropout=layer.dropout)
            stack.callback(layer.clear_gradients)
            vars(layer).update(training=True, dropout=0.0)
        needed = {id(parameter) for layer in recurrent for parameter in layer.parameters()}
        for parameter in model.parameters():
            stack.callback(setattr, parameter, "stop_gradient", parameter.stop_gradient)
            parameter.stop_gradient = id(parameter) not in needed
        yield


def gradients_at(
    calls: Sequence[tuple[nn.Layer, Tensor]],
    ends: Sequence[Tensor],
    model: nn.Layer,
    directions: Sequence[Tensor] | None = None,
) -> list[tuple[nn.Layer, Tensor]]:
    """Return the gradient of `ends` at each of these layers' outputs that they depend on."""
    if not (ends and calls):
        return []
    # A fused recurrent layer fails unless its weights' gradients are asked for too.
    trainable = [own for own in model.parameters() if not own.stop_gradient]
    starts = [*(output for _, output in calls), *trainable]
    found = paddle.grad(ends, starts, directions, allow_unused=True)
    return [(layer, g.detach()) for (layer, _), g in zip(calls, found) if g is not None]
