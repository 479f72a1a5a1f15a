"""`sensitivity`: what each layer costs a model's outputs."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import closing
from math import prod
from typing import Any

from paddle import nn

from .. import _paddle
from .._utils.arguments import as_keyword, checked_int
from .._utils.tables import listed
from .._utils.warnings import warn
from ..calibration.batches import read_batches
from ..calibration.fisher import measure_fishers
from ..calibration.outputs import reference_for
from ..calibration.padding import TokenMask
from ..calibration.splitting import first_samples, shuffled
from ..model.copies import inference_copy, matching_weights
from ..model.plan import make_plan, nothing_to_prune
from ..model.selectors import Selectors, selector_for
from ..model.weights import list_layers
from ..patterns import PatternLike, as_pattern
from .clock import Clock
from .costs import collect_statistics, measure_curves
from .levels import Levels
from .sensitivities import LayerCost, Sensitivity


def sensitivity(
    model: nn.Layer,
    data: Iterable[Any],
    pattern: PatternLike = 0.5,
    *,
    include: Selectors | None = None,
    exclude: Selectors = (),
    force: Selectors = (),
    method: str = "admm",
    samples: int = 32,
    token_mask: TokenMask = None,
) -> Sensitivity:
    """Measure what pruning each layer costs the model's outputs. The model is not changed.

    Each layer in turn is pruned to three sparsities, with its other weights adjusted as `sparsify`
    does with data, and the model is run on `samples` samples.

    Args:
        model: Any `paddle.nn.Layer` that returns tensors.
        data: Batches without labels, as for `sparsify`.
        pattern: The kind of pattern, such as `Block(0.5, (1, 4))`. Its own sparsity is ignored.
        include: Measure only these layers.
        exclude: Do not measure these.
        force: Measure these although they are left dense by default.
        method: The method that you will prune with, `"admm"` or `"kfac"`.
        samples: How many samples the outputs are compared on, rounded up to whole batches.
        token_mask: Which tokens are real, as for `sparsify`.

    Returns:
        The costs. They print as a table, and have `plot(path)` and `allocate(sparsity)`.

    Raises:
        TypeError: For an argument of the wrong kind.
        ValueError: For a bad pattern or selector, or data that the model fails on.

    Example:
        >>> costs = sensitivity(model, batches, Block(0.5, (1, 4)))
        >>> model = sparsify(model, costs.allocate(0.7), data=batches)
    """
    levels = Levels(pattern := as_pattern(pattern))
    if (samples := checked_int(samples, "samples")) < 1:
        raise ValueError(f"samples must be at least 1, got {samples}")
    if as_keyword(method) not in ("admm", "kfac"):
        raise ValueError(f'method must be "admm" or "kfac", got {method!r}')
    plan = make_plan(list_layers(model), pattern, include, exclude, force)
    batches = read_batches(data, model, token_mask)
    with inference_copy(model) as copy, _paddle.without_tf32():
        planned = plan.weights()
        originals = dict(zip(matching_weights(copy, model, planned), planned))
        with closing(Clock("sensitivity")) as clock:
            weights, fishers = list(originals), {}
            if as_keyword(method) == "kfac":
                fishers = measure_fishers(copy, weights, batches, clock.tick)
            statistics, reasons = collect_statistics(copy, weights, fishers, batches, clock)
            reference = reference_for(copy, first_samples(shuffled(batches), samples))
            curves = measure_curves(copy, statistics, levels, reference, clock)
    if not curves:
        raise ValueError(nothing_to_prune(reasons))
    if reasons:
        lines = listed(f"{weight}: {reason}" for weight, reason in reasons.items())
        warn(f"these weights could not be measured, so allocate leaves them dense:{lines}")
    layers = []
    for copied, curve in curves.items():
        weight = originals[copied]
        is_forced = bool(weight.why_dense_by_default())
        layers.append(LayerCost(selector_for(weight), prod(weight.tensor.shape), curve, is_forced))
    return Sensitivity(tuple(layers), levels)
