"""`compress`: the fastest model that can be found within a drop in score."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from math import inf
from typing import Any

from paddle import nn

from .. import _paddle
from .._utils import files
from .._utils.arguments import checked_number
from .._utils.copying import deep_copy
from .._utils.progress import Clock, OutOfTime
from .._utils.warnings import SparsityWarning, warn
from ..data.batches import hold_out, read_batches, shuffled
from ..data.padding import TokenMask
from ..deploy.kernels.accelerate import check_on_cpu, is_int8
from ..deploy.kernels.building import load_kernels
from ..deploy.kernels.convert import DEFAULT_MAX_ERROR, convert_within_error
from ..deploy.kernels.profile import profile
from ..evaluation.metrics import Metric
from ..model.copies import matching_weights, unwrapped
from ..model.plan import make_plan
from ..model.selectors import Selectors
from ..model.weights import list_layers, list_weights
from ..patterns import Block, Unstructured
from .candidates import Compression
from .costs import Levels
from .search import Search, sparsity_of
from .verification import MetricLike, Scorer, Verifier, checked_metric

_SCORED_SHARE, _FOR_SCORING = 0.25, 0.04  # of the data, and of the time for the dense model's pass
_FEWEST_BATCHES = 3
_FEWEST_CHANGES = 5  # that the allowed drop should stand for


def compress(
    model: nn.Layer,
    data: Iterable[Any],
    *,
    metric: MetricLike = "cosine",
    max_drop: float = 0.01,
    precision: str = "int8",
    minutes: float = 30,
    example: Any = None,
    include: Selectors | None = None,
    exclude: Selectors = (),
    token_mask: TokenMask = None,
) -> Compression:
    """Find the fastest model whose score is within `max_drop` of this one's. `model` is unchanged.

    It measures what each layer's sparsity costs the outputs and saves in time. Then it prunes
    and accelerates a few candidates, scores each, and distils one that narrowly fails. The result
    is only checked on inputs like `data`.

    Args:
        model: A float32 model on the CPU.
        data: Batches of real inputs without labels, as for `sparsify`; at least three. With a named
            metric, up to a quarter of them are held out to score on.
        metric: `"cosine"`, each sample's cosine with the dense model's outputs; `"argmax"`, the
            agreement with it along the last axis; or a function from a model to a score, where
            higher is better.
        max_drop: How far the score may fall below the dense model's, in the metric's own units.
        precision: `"int8"` with blocks of four zeros, or `"float32"` with unstructured zeros.
        minutes: The time limit. Scoring and timing the dense models cannot be cut short.
        example: The input to be fast on, in the size that you will serve. By default, the first
            batch.
        include: Prune only these layers. Others may still be quantised.
        exclude: Do not prune these.
        token_mask: Which tokens are real, as for `sparsify`.

    Returns:
        A result with `fast` (accelerated), `model` (sparse and trainable) and `plot(path)`. It
        prints every candidate. If sparsity adds nothing, it warns, and holds the best of the rest.

    Raises:
        TypeError: For an argument of the wrong kind.
        ValueError: For a bad argument, or a model that fails on the data or has nothing to prune.
        RuntimeError: If the kernels cannot be built.

    Example:
        >>> result = compress(model, batches, metric="argmax", max_drop=0.01)
        >>> export(result.fast, "out/fast", input_spec)
    """
    by, int8 = checked_metric(metric), is_int8(precision)
    max_drop, seconds = _checked_limits(max_drop, minutes, is_share=isinstance(by, Metric))
    pattern = Block(0.5, (1, 4)) if int8 else Unstructured(0.5)
    plan = make_plan(layers := list_layers(model), pattern, include, exclude, ())
    had_masks = [weight for weight in list_weights(layers) if weight.binding]
    check_on_cpu(model)
    load_kernels()
    with ExitStack() as stack:
        clock = stack.enter_context(closing(Clock("compress", seconds)))
        batches = read_batches(data, model, token_mask)
        if len(batches) < _FEWEST_BATCHES:
            raise ValueError(
                "data needs at least three batches, since some are held out to check on"
            )
        example = batches[0].inputs if example is None else example
        is_named = isinstance(by, Metric)
        batches, scored = hold_out(batches, _SCORED_SHARE) if is_named else (shuffled(batches), [])
        start, costs = clock.elapsed, profile(model, example, int8)
        profiling = clock.elapsed - start
        dense = deep_copy(costs.model)  # the user's metric never sees the search's own copy
        weights = matching_weights(costs.model, model, plan.weights())
        masked = matching_weights(costs.model, model, had_masks)
        scorer = Scorer(by, dense, clock.at_most(_FOR_SCORING * seconds, scored))
        folder = stack.enter_context(files.scratch_folder())
        verifier = Verifier(scorer, max_drop, example, folder, clock)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore", SparsityWarning)  # a trial's score is better evidence

        verifier.verify("dense", dense, sparsity_of(weights))
        models, unrounded, start = {"dense": dense}, [], clock.elapsed
        if int8:
            fast, kernels, _ = convert_within_error(costs, DEFAULT_MAX_ERROR)
            unrounded = [c.costs.weight for c in kernels.choices if c.entry.precision != "int8"]
            if verifier.verify("dense int8", fast, sparsity_of(weights)).holds:
                models["dense int8"] = fast
        # Room for the last candidate's check, which takes about as long, and for timing them all.
        checking = profiling + clock.elapsed - start if int8 else clock.elapsed
        clock.limit -= checking + min(0.2 * seconds, 15 + checking)
        search = Search(costs, weights, masked, unrounded, Levels(pattern), verifier, clock)
        with suppress(OutOfTime):
            search.run(batches, 1.0 if isinstance(by, Metric) and not by.is_discrete else 0.6)
        best = verifier.fastest_of(models | {trial.name: trial.fast for trial in search.held})

    if winner := next((trial for trial in search.held if trial.name == best.name), None):
        fast, sparse = winner.fast, winner.sparse
    else:
        fast, sparse = models[best.name], _paddle.untraced_copy(unwrapped(model), deep_copy)
        sparse.eval()
    notes = [f"the score is {scorer.basis}, and may drop by {max_drop:g}", verifier.timing_note]
    if not search.has_gradients:
        notes.append("the model gives no gradients, so less of it could be pruned within the drop")
    for problem in _problems(search, scorer, max_drop, bool(winner and winner.is_pruned)):
        warn(problem)
        notes.append(problem)
    return Compression(fast, sparse, tuple(verifier.candidates), best, tuple(notes))


def _checked_limits(max_drop: object, minutes: object, is_share: bool) -> tuple[float, float]:
    """Return the allowed drop, and the time limit in seconds."""
    drop, limit = checked_number(max_drop, "max_drop"), checked_number(minutes, "minutes")
    if not 0 <= drop < (1 if is_share else inf):
        advice = "from 0 to below 1, as 0.01 is for one point" if is_share else "at least 0"
        raise ValueError(f"max_drop must be {advice}; got {max_drop!r}")
    if not 0 < limit < inf:
        raise ValueError(f"minutes must be a finite number above 0, got {minutes!r}")
    return drop, 60 * limit


def _problems(search: Search, scorer: Scorer, max_drop: float, is_sparse: bool) -> Iterator[str]:
    if not is_sparse:
        if search.ran_out:
            yield "the time ran out before a sparse model held, so the result is not pruned"
        else:
            yield "sparsity adds nothing within this drop, so the result is not pruned"
    if scorer.decisions and 0 < max_drop * scorer.decisions < _FEWEST_CHANGES:
        yield (
            f"only {scorer.decisions} predictions were compared, too few to show a drop of "
            f"{max_drop:g} reliably; give more data or more minutes"
        )
