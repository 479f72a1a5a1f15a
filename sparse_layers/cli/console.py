"""What the commands share: their arguments, and printing results, progress and warnings."""

from __future__ import annotations

import argparse
import sys

from .._utils import files
from .._utils.arguments import parsed_number
from .._utils.tables import printable
from ..evaluation.tasks.reading import METRICS, metric_name
from ..patterns import Pattern, as_pattern

NEEDS_KERNELS = "call sparse_layers.load_kernels() before a predictor opens this model"


def add_folders(parser: argparse.ArgumentParser, target: str = "a new folder") -> None:
    about = "an exported model: its folder, its prefix, or one of its files"
    parser.add_argument("source", metavar="SOURCE", type=files.as_path, help=about)
    parser.add_argument("target", metavar="TARGET", type=files.as_path, help=target)
    for flag, verb in (("--include", "prune only"), ("--exclude", "do not prune")):
        about = f"{verb} these layers, named as by inspect; may be repeated"
        parser.add_argument(flag, action="append", type=_layer_glob, metavar="GLOB", help=about)


def add_data(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument(
        "--data",
        metavar="PATH",
        type=files.as_path,
        action="append",
        required=required,
        help="real inputs, preprocessed, with samples along the first axis: a .npy file, a .npz "
        "with an array for each input by name, a file from record, or a folder of those; or a "
        "folder of pictures, for a model with an inference.yml; may be repeated",
    )
    parser.add_argument(
        "--metric",
        type=_parse_metric,
        metavar="TASK",
        default="auto",
        help=f"what counts as a loss: {', '.join(METRICS)}; auto, the default, reads the outputs",
    )
    parser.add_argument(
        "--batch-size",
        metavar="N",
        type=int,
        default=1,
        help="the batch size that you will serve, which is timed (default: 1)",
    )


def _layer_glob(text: str) -> str:
    """Return a layer's name for its weight's, which is what `inspect` prints."""
    return text.strip().removesuffix(".w_0")


def _parse_metric(text: str) -> str:
    try:
        return metric_name(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def parse_pattern(text: str) -> Pattern:
    """Parse the value of a flag, such as "2:4", "90%" or "50% blocks of 1x4"."""
    try:
        return as_pattern(text.removesuffix(" unstructured"))  # as `inspect` prints it
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).partition(", or use")[0]) from None


def parse_number(text: str) -> float:
    """Parse the value of a flag, such as "0.01" or "1%"."""
    if (number := parsed_number(text)) is None:
        raise argparse.ArgumentTypeError(f'"{text}" is not a number such as 0.01')
    return number


def show(text: str) -> None:
    """Print a result, with escapes for what the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def announce(text: str) -> None:
    """Print a line of progress, a warning or an error."""
    lines = "\n  ".join(printable(line.strip()) for line in text.split("\n"))
    print(f"sparse-layers: {lines}", file=sys.stderr, flush=True)
