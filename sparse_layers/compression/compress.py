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
from .._paddle import threads
from .._utils import files
from .._utils.arguments import as_keyword, checked_flag, checked_number
from .._utils.copying import deep_copy
from .._utils.extras import require
from .._utils.progress import Clock, OutOfTime
from .._utils.warnings import SparsityWarning, warn
from ..calibration.output_layers import output_weights
from ..channels.shrinking import shrunk_for_shipping
from ..data.batches import read_batches
from ..data.padding import TokenMask
from ..deploy import onnx_models
from ..deploy.kernels.accelerate import check_on_cpu, is_int8
from ..deploy.kernels.building import load_kernels
from ..deploy.kernels.convert import DEFAULT_MAX_ERROR, Conversion, convert, convert_within_error
from ..deploy.kernels.plan import plan_kernels
from ..deploy.kernels.profile import Profile, profile
from ..deploy.serving import Exports
from ..evaluation.tasks.reading import metric_name
from ..model.copies import inference_copy, namesakes, unwrapped
from ..model.layer_types import has_packed_layers
from ..model.plan import make_plan
from ..model.selectors import Selectors
from ..model.weights import list_layers
from ..patterns import Block, Unstructured
from ..reporting import report
from .candidates import Candidate, Compression
from .costs import Levels
from .measuring import Scope
from .parts import parts_of, sparsity_of
from .scoring import FunctionScorer, ScoreFunction, TaskScorer
from .search import Search
from .verification import Verifier

_FEWEST_BATCHES, _MEASURED = 3, (0.5, 0.8)
_NEXT_STEPS = {
    "kernels": "next: export(result.fast, PREFIX, input_spec), and call "
    "sparse_layers.load_kernels() before a predictor opens that",
    "paddle": "next: export(result.fast, PREFIX, input_spec); it has standard operators only",
    "onnx": 'next: export(result.fast, "NAME.onnx", input_spec); times are from ONNX Runtime',
}


def compress(
    model: nn.Layer,
    data: Iterable[Any],
    *,
    metric: str | ScoreFunction = "auto",
    max_drop: float = 0.01,
    precision: str = "int8",
    portable: bool | str = False,
    shrink: bool = True,
    minutes: float = 15,
    example: Any = None,
    include: Selectors | None = None,
    exclude: Selectors = (),
    token_mask: TokenMask = None,
    seen_classes_only: bool = False,
) -> Compression:
    """Find the fastest model that loses at most `max_drop` against this one, which is unchanged.

    It measures what channels, blocks and int8 cost the outputs and save in time, layer by layer.
    Then it tries a few candidates. The result is judged as an exported program, on samples that
    have not shaped it, and holds only if a 90% upper bound on its drop does.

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
        portable: Only cut channels, for a float32 result of standard operators that needs no
            compiler. With `True` it is judged and timed in Paddle's predictor, and with `"onnx"`
            in ONNX Runtime.
        shrink: Whether channels may be cut. If any are, `fast` is a layer like one from `shrink`,
            and not of the model's class.
        minutes: The time limit. Scoring and timing the dense models cannot be cut short.
        example: The input to be fast on, in the size that you will serve. By default, the first
            batch.
        include: Prune only these layers. Others may still be quantised. An output layer is pruned
            only if a selector picks no other.
        exclude: Do not prune these.
        token_mask: Which tokens are real, as for `sparsify`.
        seen_classes_only: Prune although `data` misses most of the classes, which may then be lost.

    Returns:
        A result with `fast` (to export), `model` (trainable) and `plot(path)`. It prints every
        candidate. If pruning adds nothing, it warns, and holds the best of the rest.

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
    shrink, runtime = checked_flag(shrink, "shrink"), _checked_runtime(portable, shrink)
    pattern = Block(0.5, (1, 4)) if int8 else Unstructured(0.5)
    plan = make_plan(list_layers(model), pattern, include, exclude, ())
    check_on_cpu(model)
    threads.choose_fast_products()
    if runtime == "kernels":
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
        source = (shrink and shrunk_for_shipping(model, example=example)) or model
        start, costs = clock.elapsed, profile(source, example, int8 and runtime == "kernels")
        profiling = clock.elapsed - start
        folder = stack.enter_context(files.scratch_folder())
        exports = Exports(folder, example, batches, as_onnx=runtime == "onnx")
        verifier = Verifier(scorer, max_drop, exports, clock)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore", SparsityWarning)  # a trial's score is better evidence

        own = namesakes(costs.model, [*plan.weights(), *plan.dense])
        weights = [own[weight] for weight in plan.weights() if weight in own]
        verifier.add("dense", dense, sparsity := sparsity_of(costs.model, weights))
        models, unrounded = {"dense": dense if source is model else source}, []
        verifier.ships_as("dense", models["dense"])
        start, int8_drop = clock.elapsed, inf
        for name, (fast, kernels, _) in _unpruned(costs):
            left = {
                id(c.costs.weight.tensor) for c in kernels.choices if c.entry.precision != "int8"
            }
            unrounded = [weight for weight in own.values() if id(weight.tensor) in left]
            start = clock.elapsed
            if (int8_drop := verifier.add(name, fast, sparsity, is_fitted=False)) <= max_drop:
                models[name] = fast
                break
        # Room for the last candidate's two checks, which take about as long, and for timing all.
        checking = profiling + clock.elapsed - start if costs.is_int8 else clock.elapsed / 2
        clock.limit -= 2 * checking + min(0.2 * seconds, 15 + checking / 2)
        missed = None if seen_classes_only else scorer.missed_classes()
        scope = Scope(
            costs,
            weights,
            others=[own[weight] for weight in plan.dense if weight in own],
            whole=[own[weight] for weight in plan.excluded if weight in own],
            masked=[own[weight] for weight in own if weight.binding and source is model],
            levels=Levels(pattern, _MEASURED) if runtime == "kernels" else None,
            may_cut=shrink,
            may_prune=not missed,
        )
        search = Search(scope, unrounded, int8_drop, verifier, clock)
        if not missed or (costs.is_int8 and "dense int8" not in models):
            with suppress(OutOfTime):
                search.run(scorer)
        best = verifier.fastest_of([*models, *(trial.name for trial in search.held)])

    if winner := next((trial for trial in search.held if trial.name == best.name), None):
        fast, sparse = winner.fast, winner.sparse
    else:
        fast, sparse = models[best.name], _paddle.untraced_copy(unwrapped(model), deep_copy)
        sparse.eval()
    replace(verifier.serving, output_error=report(fast).output_error).leave_on(fast)
    notes = [scorer, verifier.drops[best.name], verifier.serving.serving, *exports.notes()]
    if not search.found.has_gradients:
        notes.append("the model gives no gradients, so less of it could be pruned within the drop")
    if search.found.why_uncut:
        notes.append(f"no channel could be cut: {search.found.why_uncut}")
    if not (winner and winner.setting.is_pruned):
        warn(problem := "; ".join(_why_not_pruned(search, missed, best)))
        notes.append(problem)
    elif search.ran_out:
        notes.append("the time ran out before the search had settled; more minutes may gain more")
    lines, parts = tuple(map(str, filter(None, notes))), parts_of(dense, fast)
    next_step = _NEXT_STEPS[
        "paddle" if runtime == "kernels" and not has_packed_layers(fast) else runtime
    ]
    return Compression(fast, sparse, tuple(verifier.candidates), best, lines, parts, next_step)


def _unpruned(costs: Profile) -> Iterator[tuple[str, Conversion]]:
    """Yield the model on the kernels, with ever fewer layers in int8."""
    if not costs.is_int8:
        return
    yield "dense int8", (whole := convert(costs, plan_kernels(costs, inf, ())))
    partly = convert_within_error(costs, DEFAULT_MAX_ERROR)
    if 0 < len(partly.plan.int8_choices) < len(whole.plan.int8_choices):
        yield "partly int8", partly
    if not (exact := plan_kernels(costs, inf, (own.weight for own in costs.layers))).is_dense:
        yield "float32 kernels", convert(costs, exact)  # for its depthwise convolutions


def _checked_runtime(portable: object, shrink: object) -> str:
    """Return where the result will run: "kernels", "paddle" or "onnx"."""
    if as_keyword(portable) == "onnx":
        onnx_models.check_installed()
        require("onnxruntime", "onnx")
        runtime = "onnx"
    elif isinstance(portable, str):
        raise ValueError(f'portable must be True, False or "onnx", got {portable!r}')
    else:
        runtime = "paddle" if checked_flag(portable, "portable") else "kernels"
    if runtime != "kernels" and not shrink:
        raise ValueError("a portable result gains only from cutting channels; leave out shrink")
    return runtime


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
    elif not search.scope.levels:
        within = "" if search.found.why_uncut else " within this drop"
        yield f"no channel can be cut{within}, so the result is not pruned"
    else:
        yield "sparsity adds nothing within this drop, so the result is not pruned"
    if best is candidates[0]:
        yield "nothing that holds is clearly faster than the dense model"
    if close := [
        c.name for c in candidates if c.bound and 1 - c.score < max_drop / 2 < c.bound / 2
    ]:
        yield f"with more data, {close[0]} might be shown to hold"
