"""`sparsify`, which computes a model's masks and applies them."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod
from typing import Any, TypeVar

from paddle import Tensor, nn

from . import _paddle
from ._paddle import parallel
from ._utils.interrupts import uninterrupted
from ._utils.tensors import overwrite
from .calibration.calibrating import calibrate
from .calibration.channels import choose_channels
from .calibration.output_layers import output_weights
from .channels.planning import plan_channels
from .data.batches import Batch, read_batches
from .data.padding import TokenMask
from .masks.update import Candidate, MaskUpdate, compute_masks
from .methods import BadScores, Method, MethodLike, as_method, solver_for
from .methods.problem import Solver
from .model.existing import existing_support
from .model.masking import apply_masks, attach_masks
from .model.pitfalls import check_branches, warn_if_mostly_dense
from .model.plan import Patterns, Plan, make_plan
from .model.selectors import Selectors
from .model.weights import Weight, list_layers
from .optimizer.decorating import check_optimizer, decorate
from .optimizer.positions import catch_up_all
from .optimizer.updates import copy_to_master_weights
from .patterns import Channels, Pattern
from .patterns.layout import Layout
from .schedules import Schedule, ScheduleRunner, start_schedule
from .tracing.examples import is_real

Model = TypeVar("Model", bound=nn.Layer)

_SMALL_SHARE = 0.05  # of the weights that are pruned


def sparsify(
    model: Model,
    pattern: Patterns = "2:4",
    *,
    include: Selectors | None = None,
    exclude: Selectors = (),
    force: Selectors = (),
    optimizer: Any = None,
    method: MethodLike = None,
    data: Iterable[Any] | None = None,
    example: Any = None,
    schedule: Schedule | None = None,
    token_mask: TokenMask = None,
) -> Model:
    """Prune `model` in place and keep it pruned.

    A selector is a structured name or glob (`"head"`, `"encoder.layers.*.linear1"`), a layer class
    or a layer, alone or in a list. Selecting a container selects what is inside it. A weight that
    this call does not prune keeps any mask that it has.

    Args:
        model: Any `paddle.nn.Layer`.
        pattern: `"n:m"`, a sparsity such as `0.9`, an `NM`, `Unstructured`, `Block` or
            `Channels`, `"existing"` for the zeros that each weight already has, or a mapping from
            selectors to those. The first match wins; unmatched layers stay dense.
        include: Prune only these.
        exclude: Do not prune these. Wins over `include` and `force`.
        force: Prune these although they are left dense by default: depthwise convolutions,
            convolutions with fewer than 4 input channels, `LSTM`, `GRU` and `SimpleRNN`, weights
            tied to an embedding, frozen weights among trainable ones, small frozen weights with one
            output, and small output layers under `"kfac"`. It also allows parallel branches that
            will not be merged.
        optimizer: An optimizer to `decorate` in the same call.
        method: `"magnitude"` (the default without `data`), or a function from a weight to scores
            of the same shape, of which the highest are kept. With `data`: `"wanda"`,
            `"sparsegpt"`, `"admm"` (the default) or `"kfac"`, which needs gradients and is more
            accurate on some models. All but the first adjust the kept weights, and the last two
            the biases.
        data: A few batches without labels, which are read once and kept. A batch is the model's
            input: a tensor or array, a tuple or list of arguments, or a dict of keywords.
        example: What the model is called with, for `Channels` to trace it on. `InputSpec`s may
            stand for its tensors. By default the first batch of `data`; a model from
            `load_program` needs neither.
        schedule: A `Gradual`, `SRSTE` or `RigL`, which changes the masks as a decorated optimizer
            updates the model. Without one, any earlier schedule ends for the weights pruned here.
        token_mask: Which tokens of `data` are real, so that padding does not count: the name of an
            input, or a function from a batch to a mask. By default, the input `attention_mask`.

    Returns:
        `model`.

    Raises:
        TypeError: For an argument of the wrong kind.
        ValueError: For a bad pattern, a selector that matches nothing, weights or scores that are
            not finite, data that the model fails on, parallel branches that an exporter would
            merge, or a call that would prune nothing, or all of a weight. The model is then
            unchanged.

    Example:
        >>> model = sparsify(model, {"encoder": "2:4", "decoder": 0.8}, exclude="decoder.head")
    """
    if optimizer is not None:
        check_optimizer(optimizer)
    plan = make_plan(list_layers(model), pattern, include, exclude, force)
    plan.spare_frozen()
    check_branches(plan)
    _check_schedule(schedule, data)
    parallel.note_existing_wrappers(model)
    solver = solver_for(method, has_data=data is not None)
    batches = read_batches(data, model, token_mask) if solver else []
    _check_channels(plan, schedule, solver)
    example = batches[0].inputs if batches and not is_real(example) else example
    traced = plan_channels(model, plan, example, with_scales=not callable(method))
    if solver and solver.needs_fisher:
        _spare_small_output_layers(plan, model, batches[0])
    updates = masks_for_plan(plan, as_method(None if solver else method))
    _check_none_empty(updates)
    if solver and traced:
        choose_channels(model, plan, updates, batches, solver.needs_fisher)
    biases = calibrate(model, updates, solver, batches, traced=traced) if solver else []
    adjusted = [weight.tensor for weight, update in updates.items() if update.values is not None]
    runner = ScheduleRunner(schedule, method) if schedule else None
    schedule_entries = start_schedule(plan, updates, runner) if runner else {}
    warn_if_mostly_dense(plan)
    with uninterrupted():
        apply_masks(plan, updates, schedule_entries)
        for bias, values in biases:
            overwrite(bias, values)
        if optimizer is not None:
            decorate(optimizer)
        copy_to_master_weights([*adjusted, *(bias for bias, _ in biases)])
    if runner:
        catch_up_all()  # with a position that was loaded already
        runner.state.limits()  # now, so that no training step has to count the masks
    if runner and optimizer is not None:
        runner.find_optimizer()
    return model


def _spare_small_output_layers(plan: Plan, model: nn.Layer, batch: Batch) -> None:
    """K-FAC moves errors to where the dense last layer ignores them, and a pruned one may not."""
    sizes = {weight: prod(weight.tensor.shape) for weight in plan.weights()}
    small = [weight for weight in sizes if sizes[weight] <= _SMALL_SHARE * sum(sizes.values())]
    plan.spare(output_weights(model, small, batch), "a small output layer, which K-FAC relies on")


def _check_schedule(schedule: object, data: object) -> None:
    """Raise if `schedule` is neither None nor a `Schedule`, or is given together with `data`."""
    if schedule is not None and not isinstance(schedule, Schedule):
        raise TypeError(f"schedule must be a Gradual, SRSTE or RigL object, got {schedule!r}")
    if schedule and data is not None:
        raise ValueError("data prunes at once and schedule during training; give one of them")


def _check_channels(plan: Plan, schedule: Schedule | None, solver: Solver | None) -> None:
    """Raise ValueError for `Channels` with a schedule or a method that cannot serve it."""
    if not plan.has_channels():
        return
    if schedule and schedule.needs_dense_gradient:
        raise ValueError(
            f"{type(schedule).__name__} brings back single weights, and cannot prune whole "
            "channels; use Gradual, or no schedule"
        )
    if solver and not solver.follows_dense_model:
        raise ValueError('with data, Channels takes the method "admm" or "kfac"; leave method out')


def sparsify_new(layer: nn.Layer, pattern: Pattern) -> None:
    """Prune a layer that is being constructed, by magnitude.

    Unlike `sparsify`, this does not search for traced programs or optimizers: none exist yet.
    """
    if isinstance(pattern, Channels):
        raise ValueError("Channels joins several layers; build them dense, and sparsify the model")
    plan = make_plan(list_layers(layer), pattern, None, (), ())
    updates = masks_for_plan(plan, as_method(None))
    _check_none_empty(updates)
    attach_masks(plan, updates, {})


def masks_for_plan(plan: Plan, method: Method) -> dict[Weight, MaskUpdate]:
    """Compute a mask for each weight in the plan; raise ValueError if no mask prunes anything."""
    updates: dict[Weight, MaskUpdate] = {}
    for pattern, weights in plan.groups:
        if weights[0] in plan.existing:
            updates[weights[0]] = _existing_mask(weights[0], pattern)
        else:
            candidates = [_candidate(weight, plan.layout_of(weight), method) for weight in weights]
            updates |= zip(weights, compute_masks(pattern, candidates))
    if not plan.existing and all(bool(update.mask.all()) for update in updates.values()):
        least = "`multiple` channels" if plan.layouts else "one weight or block"
        raise ValueError(
            f"sparsify would prune nothing: the sparsity is too low to remove {least} "
            f"from {next(iter(updates))} or any other layer"
        )
    return updates


def _existing_mask(weight: Weight, pattern: Pattern) -> MaskUpdate:
    """Return the update that masks a weight at exactly the zeros that it has."""
    assert weight.main_use.layout is not None
    with _paddle.computing_on(weight.tensor):
        return MaskUpdate(weight.main_use.layout, pattern, existing_support(weight), 1.0)


def _check_none_empty(updates: dict[Weight, MaskUpdate]) -> None:
    """Raise ValueError if a new mask prunes all the values of a weight."""
    for weight, update in updates.items():
        if not bool(update.mask.any()):
            raise ValueError(
                f"{update.pattern} would prune all of {weight}, so no signal would pass through "
                "it; exclude the layer or lower the sparsity"
            )


def _candidate(weight: Weight, layout: Layout, method: Method) -> Candidate:
    """Return `weight` as a `Candidate` that `method` scores. Score errors name the weight."""

    def scores() -> Tensor:
        try:
            return method(weight.tensor, weight.values())
        except BadScores as error:
            raise ValueError(f"{weight}: {error}") from None

    return Candidate(layout, weight.values, scores)
