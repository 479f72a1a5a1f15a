"""`distill`: recovering a sparse model's accuracy without labels."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any, TypeVar

from paddle import Tensor, nn

from ..._utils.arguments import checked_int
from ..._utils.interrupts import uninterrupted
from ..._utils.progress import Clock
from ..._utils.tensors import FLOAT_DTYPES, nonzero, overwrite, widened
from ..._utils.warnings import warn
from ...data.batches import Batch, first_samples, hold_out, read_batches
from ...data.padding import TokenMask
from ...evaluation.divergence import Targets
from ...evaluation.running import outputs_of
from ...masks.distributed import Replicas
from ...model.copies import inference_copy, matching_weights, unwrapped
from ...model.weights import Weight, list_layers, list_weights
from ...optimizer.updates import copy_to_master_weights
from .training import Distillation

Model = TypeVar("Model", bound=nn.Layer)

_HELD_OUT_SHARE, _HELD_OUT_SAMPLES = 0.15, 128


def distill(
    model: Model,
    teacher: nn.Layer,
    data: Iterable[Any],
    *,
    epochs: int = 1,
    token_mask: TokenMask = None,
) -> Model:
    """Train a sparse model, in place, to give the outputs of a dense one. No labels are needed.

    Some batches are held out, and the model keeps the weights that did best on them. If none beat
    its own, it stays as it was, with a warning. Its masks and its mode do not change.

    Args:
        model: A model with masks. Its masked weights are trained, with their biases, and so
            are the trainable Linears and convolutions that run after the first of them.
        teacher: The dense model, which is only read. Layers with the same names are matched too.
        data: Batches without labels, as for `sparsify`; at least two. More data recovers more.
        epochs: The number of passes over the data.
        token_mask: Which tokens are real, as for `sparsify`.

    Returns:
        `model`.

    Raises:
        TypeError: For an argument of the wrong kind.
        ValueError: If `model` has no masks, a model fails on the data, or the two return different
            outputs. After any error or Ctrl-C, the model is unchanged.

    Example:
        >>> model = distill(sparsify(copy.deepcopy(dense), 0.7, data=batches[:8]), dense, batches)
    """
    if (epochs := checked_int(epochs, "epochs")) < 1:
        raise ValueError(f"epochs must be at least 1, got {epochs}")
    list_layers(teacher)  # refuses what is no layer
    if not any(weight.binding for weight in list_weights(list_layers(model))):
        raise ValueError(
            "the model has no masks, so training would fill its zeros; call sparsify first, with "
            'the pattern "existing" if it has zeros already'
        )
    if unwrapped(teacher) is unwrapped(model):
        raise ValueError("sparsify works in place, so copy.deepcopy the teacher before pruning")
    batches = read_batches(data, model, token_mask)
    with closing(Clock("distill")) as clock:
        is_better = _distill(model, teacher, batches, epochs, clock)
    if not is_better:
        warn("distill could not improve the model on held-out data, and left it; try more data")
    return model


def _distill(
    model: nn.Layer, teacher: nn.Layer, data: Sequence[Batch], epochs: int, clock: Clock
) -> bool:
    """Distil the model. Return False if the model differs and did not gain."""
    batches, held_out = hold_out(data, _HELD_OUT_SHARE)
    held_out = first_samples(held_out, _HELD_OUT_SAMPLES)
    with inference_copy(teacher) as dense:
        expected = outputs_of(dense, held_out[0])
    with inference_copy(model) as student:
        _check_alike(outputs_of(student, held_out[0]), expected)
        starts = [parameter.detach().clone() for parameter in student.parameters()]
        run = Distillation(
            student, dense, _masks_for(student, model), batches, Targets(dense, held_out)
        )
        before, after = run.run(epochs, clock)
    replicas, changed = Replicas(), []
    for tensor, start, end in zip(model.parameters(), starts, student.parameters()):
        end = replicas.agreed(tensor, end.detach())
        if tensor.dtype in FLOAT_DTYPES and bool(nonzero(widened(end) - widened(start)).any()):
            # A schedule may keep values behind the mask, where the copy has zeros.
            behind = widened(tensor.detach()) - widened(start)
            changed.append((tensor, (widened(end) + behind).astype(tensor.dtype)))
    with uninterrupted():
        for tensor, values in changed:
            overwrite(tensor, values)
        copy_to_master_weights([tensor for tensor, _ in changed])
    return after < before or before == 0


def _masks_for(copy: nn.Layer, model: nn.Layer) -> dict[Weight, Tensor]:
    """Return the masks of `model` by the matching weights of its copy."""
    masks = {w: w.binding.mask for w in list_weights(list_layers(model)) if w.binding}
    pairs = zip(matching_weights(copy, model, masks), masks.values())
    return {weight: mask for weight, mask in pairs if weight.main_use.layout}


def _check_alike(actual: list[Tensor], expected: list[Tensor]) -> None:
    """Raise ValueError unless two models' outputs match, but for their numbers of rows."""
    own, theirs = ([list(t.shape) for t in side] for side in (actual, expected))
    if [shape[1:] for shape in own] != [shape[1:] for shape in theirs]:
        raise ValueError(f"the model returns the shapes {own}, and the teacher {theirs}")
