"""`sparse-layers prune SOURCE TARGET`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._utils.arguments import as_keyword
from .._utils.arrays import Array
from .._utils.warnings import warn
from ..data import files as data_files
from ..data.batches import Batch, hold_out_evenly
from ..deploy.kernels.accelerate import accelerate
from ..deploy.kernels.building import load_kernels
from ..deploy.model_folders import Replacement
from ..evaluation.metrics import CENTRED_ERROR, Reference
from ..graph.graph import Input
from ..graph.loading import load_program
from ..model.layer_types import has_packed_layers
from ..patterns import EXISTING, NM, Block, is_existing
from ..pruning import sparsify
from ..reporting import report
from .console import NEEDS_KERNELS, add_data, add_folders, announce, parse_pattern, show

_LARGE_CHANGE = 0.25


def add_parser(commands: Any) -> argparse.ArgumentParser:
    about = "Prune an exported model, and write a folder that can stand in for it."
    parser = commands.add_parser("prune", help=about, description=about)
    add_folders(parser)
    parser.add_argument(
        "--pattern",
        type=lambda text: EXISTING if is_existing(text) else parse_pattern(text),
        help='2:4 (the default), a sparsity such as 0.8, existing, or "50%% blocks of 1x4" '
        "(the default with --accelerate int8, which skips no other zeros)",
    )
    add_data(parser, required=False)
    parser.add_argument(
        "--accelerate",
        type=as_keyword,
        choices=("float32", "int8"),
        help="run on the sparse CPU kernels; a client must then call load_kernels() first",
    )
    return parser


def run(options: argparse.Namespace) -> int:
    replacement = Replacement(options.source, options.target, announce)
    announce(f"loading {replacement.program}")
    model = load_program(replacement.program)
    batches, checked, example = None, list[Batch](), None
    if options.data:
        arrays = data_files.read_arrays(options.data, model.inputs)
        small = data_files.small_batches(arrays, model.inputs)
        batches, checked = hold_out_evenly(small, every=8, most=4)
        example = data_files.split(arrays, model.inputs, options.batch_size)[0].inputs
    if options.accelerate:
        example = example or _blank_example(model.inputs, options)
        load_kernels()
    model.eval()
    reference = Reference(model, checked, CENTRED_ERROR)

    pattern = options.pattern or (Block(0.5, (1, 4)) if options.accelerate == "int8" else NM(2, 4))
    announce(f"pruning to {pattern}" + (f", on {len(batches)} batches" if batches else ""))
    sparsify(model, pattern, include=options.include, exclude=options.exclude or (), data=batches)
    if options.accelerate:
        announce(f"choosing {options.accelerate} kernels")
        model = accelerate(model, example, precision=options.accelerate)

    announce(f"writing {options.target}")
    with replacement.writing(model) as prefix:
        change = reference.compare(prefix).loss if checked else None
    show(str(report(model)))
    if checked or pattern != EXISTING:
        _show_change(change, has_data=bool(checked))
    if has_packed_layers(model):
        show(NEEDS_KERNELS)
    return 0


def _blank_example(inputs: Sequence[Input], options: argparse.Namespace) -> dict[str, Array]:
    """Return inputs of ones, which are enough to time float32 kernels if their sizes are known."""
    if options.accelerate == "int8":
        raise ValueError("--accelerate int8 needs --data, to fit the rounding and check its error")
    if free := [name for name, shape, _ in inputs if -1 in shape[1:]]:
        raise ValueError(
            f"--accelerate needs --data, since the model leaves the sizes of {free} open"
        )
    size = data_files.checked_batch_size(options.batch_size)
    return {n: np.ones([size if s < 0 else s for s in shape], kind) for n, shape, kind in inputs}


def _show_change(change: float | None, has_data: bool) -> None:
    """Say how far the outputs moved, and warn if that is far or unknown."""
    if change is None:
        cause = "their shapes changed" if has_data else "that takes --data with several samples"
        warn(f"the change in the outputs was not measured: {cause}. Check the model's accuracy")
        return
    show(f"in the predictor, the outputs changed by up to {change:.1%} on held-out samples")
    if change > _LARGE_CHANGE:
        warn(
            f"the outputs changed by {change:.0%}. Check the model's accuracy; a lower sparsity, "
            "or --exclude for its first, last and narrow layers, loses less"
        )
