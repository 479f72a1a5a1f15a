"""`sparse-layers compress SOURCE TARGET --data FILE`."""

from __future__ import annotations

import argparse
from dataclasses import replace
from typing import Any

from .._utils.arguments import as_keyword
from ..compression.compress import compress
from ..data.files import open_data
from ..deploy.model_folders import OnnxFile, Replacement
from ..evaluation.running import call
from ..graph.loading import load_program
from ..model.layer_types import has_packed_layers
from ..reporting import plots
from .console import NEEDS_KERNELS, add_data, add_folders, announce, parse_number, show


def add_parser(commands: Any) -> argparse.ArgumentParser:
    about = "Find the fastest model within a drop in accuracy, and write a folder or ONNX."
    parser = commands.add_parser("compress", help=about, description=about)
    add_folders(parser, "a new folder, or a new file that ends in .onnx, which implies --portable")
    add_data(parser, required=True)
    parser.add_argument(
        "--max-drop",
        metavar="D",
        type=parse_number,
        default=0.01,
        help="the share of samples, lines or boxes that may be lost (default: 0.01)",
    )
    parser.add_argument(
        "--seen-classes-only",
        action="store_true",
        help="prune although the data misses most classes, which may then be lost",
    )
    parser.add_argument(
        "--portable",
        action="store_true",
        help="only cut channels, for a model of standard operators that needs no compiler",
    )
    parser.add_argument("--precision", type=as_keyword, choices=("int8", "float32"), default="int8")
    parser.add_argument(
        "--minutes", metavar="N", type=parse_number, default=15, help="the time limit (default: 15)"
    )
    parser.add_argument("--plot", metavar="PICTURE", help="draw to a .png, .svg or .pdf file")
    return parser


def run(options: argparse.Namespace) -> int:
    replacement: Replacement | OnnxFile
    if is_onnx := options.target.suffix.lower() == ".onnx":
        replacement = OnnxFile(options.source, options.target)
    else:
        replacement = Replacement(options.source, options.target, announce)
    plot = None if options.plot is None else plots.checked_target(options.plot)
    if plot:
        replacement.check_beside(plot)
    announce(f"loading {replacement.program}")
    model = load_program(replacement.program)
    with open_data(options.data, model.inputs, replacement.program) as data:
        example = data.example(options.batch_size)
        result = compress(
            model,
            data.small_batches(),
            metric=options.metric,
            max_drop=options.max_drop,
            precision=options.precision,
            portable="onnx" if is_onnx else options.portable,
            minutes=options.minutes,
            example=example,
            include=options.include,
            exclude=options.exclude or (),
            seen_classes_only=options.seen_classes_only,
        )
        announce(f"writing {options.target}")
        with replacement.writing(result.fast) as written:
            call(written, example)  # raises if the files cannot be served
    next_step = f'next: serve "{options.target}" in place of "{options.source}"'
    if is_onnx:
        next_step = f'next: open "{options.target}" in ONNX Runtime, which gave these times'
    elif has_packed_layers(result.fast):
        next_step += f", and {NEEDS_KERNELS}"
    show(str(replace(result, next_step=next_step)))
    if plot:
        result.plot(plot)
    return 0
