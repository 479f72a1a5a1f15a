"""`compress`: the fastest model that can be found within a drop in score."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from math import inf
from typing import Any

from paddle import nn

from .. import _paddle
from .._utils import files
from .._utils.arguments import checked_flag, checked_number
from .._utils.copying import deep_copy
from .._utils.progress import Clock, OutOfTime
from .._utils.warnings import SparsityWarning, warn
from ..calibration.output_layers import output_weights
from ..data.batches import read_batches
from ..data.padding import TokenMask
from ..deploy.kernels.accelerate import check_on_cpu, is_int8
from ..deploy.kernels.building import load_kernels
from ..deploy.kernels.convert import DEFAULT_MAX_ERROR, convert_within_error
from ..deploy.kernels.profile import profile
from ..deploy.serving import Exports
from ..evaluation.tasks.reading import metric_name
from ..model.copies import inference_copy, matching_weights, unwrapped
from ..model.plan import make_plan
from ..model.selectors import Selectors
from ..model.weights import list_layers, list_weights
from ..patterns import Block, Unstructured
from ..reporting import report
from .candidates import Candidate, Compression
from .costs import Levels
from .scoring import FunctionScorer, ScoreFunction, TaskScorer
from .search import Search, sparsity_of
from .verification import Verifier

_FEWEST_BATCHES = 3


def compress(
    model: nn.Layer,
    data: Iterable[Any],
    *,
    metric: str | ScoreFunction = "auto",
    max_drop: float = 0.01,
    precision: str = "int8",
    minutes: float = 30,
    example: Any = None,
    include: Selectors | None = None,
    exclude: Selectors = (),
    token_mask: TokenMask = None,
    seen_classes_only: bool = False,
) -> Compression:
    """Find the fastest model that loses at most `max_drop` against this one, which is unchanged.

    It measures what each layer's sparsity costs the outputs and saves in time. Then it prunes and
    accelerates a few candidates. The result is judged as an exported program, on samples that have
    not shaped it, and holds only if a 90% upper bound on its drop does.

    Args:
        model: A float32 model on the CPU.
        data: Batches of real inputs without labels, as for `sparsify`, of every kind that you will
            serve. A classifier needs about 600 samples for `max_drop=0.01`, and gains from more.
        metric: `"auto"` reads the task from the outputs. Or name it: `"classifier"`,
            `"multilabel"`, `"tagger"`, `"recogniser"`, `"segmenter"`, `"detector"`, `"map"`,
            `"embedding"` (or `"cosine"`) or `"regression"`. `"argmax"` is plain agreement with the
            dense model. With labels, give a function from a model to a score, where higher is
            better.
        max_drop: The share of the task's units that may be lost, such as samples, lines or boxes.
            For a function, how far its score may fall.
        precision: `"int8"` with blocks of four zeros, or `"float32"` with unstructured zeros.
        minutes: The time limit. Scoring and timing the dense models cannot be cut short.
        example: The input to be fast on, in the size that you will serve. By default, the first
            batch.
        include: Prune only these layers. Others may still be quantised. An output layer is pruned
            only if a selector picks no other.
        exclude: Do not prune these.
        token_mask: Which tokens are real, as for `sparsify`.
        seen_classes_only: Prune although `data` misses most of the classes, which may then be lost.

    Returns:
        A result with `fast` (accelerated), `model` (sparse and trainable) and `plot(path)`. It
        prints every candidate. If sparsity adds nothing, it warns, and holds the best of the rest.

    Raises:
        TypeError: For an argument of the wrong kind.
        ValueError: For a bad argument, too little data, outputs that could serve several tasks, or
            a model that fails on the data or has nothing to prune.
        RuntimeError: If the kernels cannot be built.

    Example:
        >>> result = compress(model, batches, max_drop=0.01)
        >>> export(result.fast, "out/fast", input_spec)
    """
    by, int8 = metric if callable(metric) else metric_name(metric), is_int8(precision)
    max_drop, seconds = _checked_limits(max_drop, minutes, is_share=isinstance(by, str))
    seen_classes_only = checked_flag(seen_classes_only, "seen_classes_only")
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
        with inference_copy(model) as dense:  # the user's metric never sees the search's own copy
            if isinstance(by, str):
                scorer: TaskScorer | FunctionScorer = TaskScorer(by, dense, batches, max_drop)
            else:
                scorer = FunctionScorer(by, batches, max_drop)
        clock.note(str(scorer))
        plan.spare(output_weights(model, plan.weights(), batches[0]), "an output layer")
        start, costs = clock.elapsed, profile(model, example, int8)
        profiling = clock.elapsed - start
        weights = matching_weights(costs.model, model, plan.weights())
        masked = matching_weights(costs.model, model, had_masks)
        exports = Exports(stack.enter_context(files.scratch_folder()), example, batches)
        verifier = Verifier(scorer, max_drop, exports, clock)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore", SparsityWarning)  # a trial's score is better evidence

        verifier.add("dense", dense, sparsity_of(weights))
        models, unrounded, start = {"dense": dense}, [], clock.elapsed
        if int8:
            fast, kernels, _ = convert_within_error(costs, DEFAULT_MAX_ERROR)
            unrounded = [c.costs.weight for c in kernels.choices if c.entry.precision != "int8"]
            if verifier.add("dense int8", fast, sparsity_of(weights), is_fitted=False) <= max_drop:
                models["dense int8"] = fast
        # Room for the last candidate's two checks, which take about as long, and for timing all.
        checking = profiling + clock.elapsed - start if int8 else clock.elapsed
        clock.limit -= 1.5 * checking + min(0.2 * seconds, 15 + checking)
        missed = None if seen_classes_only else scorer.missed_classes()
        search = Search(
            costs, weights, masked, unrounded, Levels(pattern), verifier, clock, not missed
        )
        if not missed or (int8 and "dense int8" not in models):
            with suppress(OutOfTime):
                search.run(scorer.to_fit, scorer.exponent)
        best = verifier.fastest_of([*models, *(trial.name for trial in search.held)])

    if winner := next((trial for trial in search.held if trial.name == best.name), None):
        fast, sparse = winner.fast, winner.sparse
    else:
        fast, sparse = models[best.name], _paddle.untraced_copy(unwrapped(model), deep_copy)
        sparse.eval()
    replace(verifier.serving, output_error=report(fast).output_error).leave_on(fast)
    notes = [scorer, verifier.drops[best.name], verifier.serving.serving, *exports.notes()]
    if not search.has_gradients:
        notes.append("the model gives no gradients, so less of it could be pruned within the drop")
    if not (winner and winner.is_pruned):
        warn(problem := "; ".join(_why_not_pruned(search, missed, best)))
        notes.append(problem)
    lines = tuple(map(str, filter(None, notes)))
    return Compression(fast, sparse, tuple(verifier.candidates), best, lines)


def _checked_limits(max_drop: object, minutes: object, is_share: bool) -> tuple[float, float]:
    """Return the allowed drop, and the time limit in seconds."""
    drop, limit = checked_number(max_drop, "max_drop"), checked_number(minutes, "minutes")
    if not (0 < drop < 1 if is_share else 0 <= drop < inf):
        advice = "above 0 and below 1, as 0.01 is for one point" if is_share else "at least 0"
        raise ValueError(f"max_drop must be {advice}; got {max_drop!r}")
    if not 0 < limit < inf:
        raise ValueError(f"minutes must be a finite number above 0, got {minutes!r}")
    return drop, 60 * limit


def _why_not_pruned(
    search: Search, missed: tuple[int, int] | None, best: Candidate
) -> Iterator[str]:
    candidates, max_drop = search.verifier.candidates, search.verifier.max_drop
    if missed:
        yield (
            f"the data reaches about {missed[0]} of the {missed[1]} classes, and pruning on it "
            "could ruin the others, so the result is not pruned. Add data that shows most classes, "
            "or pass seen_classes_only=True (--seen-classes-only) if you need no others"
        )
    elif search.ran_out:
        yield "the time ran out before a sparse model held, so the result is not pruned"
    else:
        yield "sparsity adds nothing within this drop, so the result is not pruned"
    if best is candidates[0]:
        yield "nothing that holds is clearly faster than the dense model"
    if close := [
        c.name for c in candidates if c.bound and 1 - c.score < max_drop / 2 < c.bound / 2
    ]:
        yield f"with more data, {close[0]} might be shown to hold"
