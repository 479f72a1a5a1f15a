"""`sparse-layers prune SOURCE TARGET`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from paddle import nn

from .._utils.arguments import as_keyword
from .._utils.arrays import Array
from .._utils.warnings import warn
from ..calibration.memory import within_memory
from ..channels.shrinking import preview
from ..channels.signs import shows_dead_channels
from ..data.batches import Batch, count_samples, hold_out_evenly, mixed, read_batches
from ..data.files import DataFiles, checked_batch_size, open_data
from ..deploy.kernels.accelerate import accelerate
from ..deploy.kernels.building import load_kernels
from ..deploy.model_folders import OnnxFile, Replacement
from ..evaluation.drops import Judge
from ..evaluation.metrics import CENTRED_ERROR, Reference
from ..evaluation.predictors import Predictor, Served
from ..graph.graph import Input
from ..graph.layers.loaded import LoadedProgram
from ..graph.loading import load_program
from ..methods import SOLVERS
from ..model.layer_types import has_packed_layers
from ..patterns import EXISTING, NM, Block, is_existing
from ..pruning import sparsify
from ..reporting import report
from .console import NEEDS_KERNELS, add_data, add_folders, announce, parse_pattern, show

_LARGE_CHANGE, _LARGE_DROP = 0.25, 0.05
_MEMORY = 2**29  # bytes, for the activations of a small model


def add_parser(commands: Any) -> argparse.ArgumentParser:
    about = "Prune an exported model, and write a folder that can stand in for it, or ONNX."
    parser = commands.add_parser("prune", help=about, description=about)
    add_folders(parser, "a new folder, or a new file that ends in .onnx")
    parser.add_argument(
        "--pattern",
        type=lambda text: EXISTING if is_existing(text) else parse_pattern(text),
        help='2:4 (the default), a sparsity such as 0.8, existing, "30%% channels" for a smaller '
        'standard model, or "50%% blocks of 1x4" '
        "(the default with --accelerate int8, which skips no other zeros)",
    )
    add_data(parser, required=False)
    parser.add_argument(
        "--method",
        type=as_keyword,
        choices=("magnitude", *SOLVERS),
        help="how the weights are chosen and refitted (default: admm, or magnitude without data)",
    )
    parser.add_argument(
        "--unchecked",
        action="store_true",
        help="write the model although there is no data to measure its loss on",
    )
    parser.add_argument(
        "--accelerate",
        type=as_keyword,
        choices=("float32", "int8"),
        help="run on the sparse CPU kernels; a client must then call load_kernels() first",
    )
    return parser


def run(options: argparse.Namespace) -> int:
    replacement: Replacement | OnnxFile
    if options.target.suffix.lower() == ".onnx" and not options.accelerate:
        replacement = OnnxFile(options.source, options.target)
    else:
        replacement = Replacement(options.source, options.target, announce)
    announce(f"loading {replacement.program}")
    model = load_program(replacement.program)
    model.eval()
    opened = open_data(options.data, model.inputs, replacement.program)
    with opened if options.data else nullcontext() as data:
        _prune(model, data, replacement, options)
    return 0


def _prune(
    model: LoadedProgram,
    data: DataFiles | None,
    replacement: Replacement | OnnxFile,
    options: argparse.Namespace,
) -> None:
    is_int8 = options.accelerate == "int8"
    pattern = options.pattern or (Block(0.5, (1, 4)) if is_int8 else NM(2, 4))
    example = data.example(options.batch_size) if data else None
    if options.accelerate:
        example = example or _blank_example(model.inputs, options)
        load_kernels()
    if not data and options.method in SOLVERS:
        raise ValueError(f"--method {options.method} needs --data")
    batches = read_batches(data.small_batches(), model, None) if data else []
    to_fit, held_out = hold_out_evenly(batches, every=8, most=128)
    is_lossy = pattern != EXISTING or is_int8
    if is_lossy and not held_out and not options.unchecked:
        raise ValueError(
            "pruning can ruin a model, and it takes --data with several samples to check that. "
            "Give real inputs, or pass --unchecked if you will evaluate or fine-tune it yourself"
        )
    source = Predictor(replacement.program)
    judge = _judge(options.metric, source, batches) if held_out else None

    fitted = None
    if data and options.method != "magnitude":
        fitted = list(within_memory(model, mixed(to_fit), _MEMORY))
    announce(f"pruning to {pattern}" + (f", on {count_samples(fitted)} samples" if fitted else ""))
    selectors = {"include": options.include, "exclude": options.exclude or ()}
    result: nn.Layer = sparsify(
        model, pattern, data=fitted, example=example, method=options.method, **selectors
    )
    sizes = [str(preview(model, example))] if shows_dead_channels(model) else []
    if options.accelerate:
        announce(f"choosing {options.accelerate} kernels")
        result = accelerate(result, example, precision=options.accelerate)

    announce(f"writing {options.target}")
    with replacement.writing(result) as written:
        lines = _losses(judge, source, written, held_out) if judge else []
    show("\n".join([str(replace(report(result), shrinking_note=None)), *sizes, *lines]))
    if is_lossy and not judge:
        warn("the loss was not measured. Check the model's accuracy")
    if has_packed_layers(result):
        show(NEEDS_KERNELS)


def _judge(metric: str, source: Predictor, batches: Sequence[Batch]) -> Judge:
    """Return the metric's judge. No limit hangs on it, so unclear outputs are read as numbers."""
    try:
        return Judge(metric, source, batches)
    except ValueError as error:
        if metric != "auto":
            raise
        with suppress(ValueError):
            judge = Judge("regression", source, batches)
            announce(str(error))
            return judge
        raise


def _losses(judge: Judge, source: Predictor, written: Served, batches: list[Batch]) -> list[str]:
    """Return lines on what the written model loses, and warn if that is much."""
    drop = judge.drop(written, batches)
    change = Reference(source, mixed(batches)[:4], CENTRED_ERROR).compare(written).loss
    lines = [str(judge), str(drop)]
    if change is not None:
        lines.append(f"as served, the outputs changed by up to {change:.1%} on held-out samples")
    if drop.estimate > _LARGE_DROP or (change or 0) > _LARGE_CHANGE:
        warn(
            f"the model loses {drop.estimate:.0%} of {drop.task.unit}, and its outputs changed by "
            f"{change or 0:.0%}. sparse-layers compress keeps to a drop that you name; a lower "
            "sparsity, or --exclude for the first, last and narrow layers, also loses less"
        )
    return lines


def _blank_example(inputs: Sequence[Input], options: argparse.Namespace) -> dict[str, Array]:
    """Return inputs of ones, which are enough to time float32 kernels if their sizes are known."""
    if options.accelerate == "int8":
        raise ValueError("--accelerate int8 needs --data, to fit the rounding and check its error")
    if free := [name for name, shape, _ in inputs if -1 in shape[1:]]:
        raise ValueError(
            f"--accelerate needs --data, since the model leaves the sizes of {free} open"
        )
    size = checked_batch_size(options.batch_size)
    return {n: np.ones([size if s < 0 else s for s in shape], kind) for n, shape, kind in inputs}
