"""`compress`: the fastest model that can be found within a drop in score."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from math import inf
from typing import Any

from paddle import nn

from .. import _paddle
from .._utils import files
from .._utils.arguments import checked_number
from .._utils.copying import deep_copy
from .._utils.warnings import SparsityWarning, warn
from ..calibration.batches import read_batches
from ..calibration.padding import TokenMask
from ..calibration.splitting import hold_out, shuffled
from ..deploy.kernels import accelerate, load_kernels
from ..deploy.kernels.accelerating import check_on_cpu, is_int8
from ..model.copies import inference_copy, matching_weights, unwrapped
from ..model.examples import call
from ..model.plan import make_plan
from ..model.selectors import Selectors, selector_for
from ..model.weights import list_layers, list_weights
from ..patterns import Block, Unstructured
from ..permutation import permute_channels
from ..reporting import report
from .candidates import Compression
from .clock import Clock, OutOfTime
from .contest import Contest
from .judging import Judge, Metric, checked_metric
from .levels import Levels
from .search import Search, sparsity_of

_JUDGED_SHARE, _FOR_JUDGING = 0.25, 0.04  # of the data, and of the time for the dense model's pass
_FEWEST_BATCHES = 3
_FEWEST_CHANGES = 5  # that the allowed drop should stand for


def compress(
    model: nn.Layer,
    data: Iterable[Any],
    *,
    metric: Metric = "cosine",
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
    metric, int8 = checked_metric(metric), is_int8(precision)
    max_drop, seconds = _checked_limits(max_drop, minutes, is_share=not callable(metric))
    pattern = Block(0.5, (1, 4)) if int8 else Unstructured(0.5)
    plan = make_plan(layers := list_layers(model), pattern, include, exclude, ())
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
        batches, judged = (
            (shuffled(batches), []) if callable(metric) else hold_out(batches, _JUDGED_SHARE)
        )
        # Only this first call is guarded, since a metric may well run the original too.
        with inference_copy(model) as dense:
            call(dense, example)
        copy = deep_copy(dense)
        weights = matching_weights(copy, model, plan.weights())
        masked = matching_weights(copy, model, (w for w in list_weights(layers) if w.binding))
        judge = Judge(metric, dense, clock.at_most(_FOR_JUDGING * seconds, judged))
        folder = stack.enter_context(files.scratch_folder())
        contest = Contest(judge, max_drop, example, folder, clock.progress)
        stack.enter_context(_without_own_warnings())

        contest.enter("dense", dense, sparsity_of(weights))
        models, entries, judging = {"dense": dense}, {}, clock.elapsed
        if int8:
            fast = accelerate(dense, example, precision="int8", tune=False)
            entries = {(entry.name, entry.weight): entry for entry in report(fast).layers}
            if contest.enter("dense int8", fast, sparsity_of(weights)).holds:
                models["dense int8"] = fast
            judging = clock.elapsed - judging
        # Room for the last candidate's check, and for timing all of them.
        clock.limit -= judging + min(0.2 * seconds, 15 + judging)
        search = Search(copy, weights, masked, entries, Levels(pattern), contest, clock)
        with suppress(OutOfTime):
            clock.tick(0, "reordering channels")
            if isinstance(pattern, Block) and not masked:
                with suppress(ValueError, RuntimeError):  # it needs a model that can be traced
                    permute_channels(copy, example, {selector_for(w): pattern for w in weights})
            search.run(batches, 1.0 if metric == "cosine" else 0.6)
        best = contest.finish(models | {trial.name: trial.fast for trial in search.held})

    if winner := next((trial for trial in search.held if trial.name == best.name), None):
        fast, sparse = winner.fast, winner.sparse
    else:
        fast, sparse = models[best.name], _paddle.untraced_copy(unwrapped(model), deep_copy)
        sparse.eval()
    notes = [f"the score is {judge.basis}, and may drop by {max_drop:g}", contest.timing_note]
    if not search.has_gradients:
        notes.append("the model gives no gradients, so less of it could be pruned within the drop")
    for problem in _problems(search, judge, max_drop, bool(winner and winner.is_pruned)):
        warn(problem)
        notes.append(problem)
    return Compression(fast, sparse, tuple(contest.candidates), best, tuple(notes))


def _checked_limits(max_drop: object, minutes: object, is_share: bool) -> tuple[float, float]:
    """Return the allowed drop, and the time limit in seconds."""
    drop, limit = checked_number(max_drop, "max_drop"), checked_number(minutes, "minutes")
    if not 0 <= drop < (1 if is_share else inf):
        advice = "from 0 to below 1, as 0.01 is for one point" if is_share else "at least 0"
        raise ValueError(f"max_drop must be {advice}; got {max_drop!r}")
    if not 0 < limit < inf:
        raise ValueError(f"minutes must be a finite number above 0, got {minutes!r}")
    return drop, 60 * limit


def _problems(search: Search, judge: Judge, max_drop: float, is_sparse: bool) -> Iterator[str]:
    if not is_sparse:
        if search.ran_out:
            yield "the time ran out before a sparse model held, so the result is not pruned"
        else:
            yield "sparsity adds nothing within this drop, so the result is not pruned"
    if judge.decisions and 0 < max_drop * judge.decisions < _FEWEST_CHANGES:
        yield (
            f"only {judge.decisions} predictions were compared, too few to show a drop of "
            f"{max_drop:g} reliably; give more data or more minutes"
        )


@contextmanager
def _without_own_warnings() -> Iterator[None]:
    """Silence what `accelerate` says of a candidate, since the judge has better evidence."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SparsityWarning)
        yield
