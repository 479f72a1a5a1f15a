"""`sparse-layers compare REFERENCE CANDIDATE --data PATH`."""

from __future__ import annotations

import argparse
from typing import Any

from .._utils import files
from ..data.files import open_data
from ..deploy.compare import compare
from ..deploy.serving import opened
from .console import add_data, parse_number, show


def add_parser(commands: Any) -> argparse.ArgumentParser:
    about = "Measure what one exported model loses and gains against another."
    parser = commands.add_parser("compare", help=about, description=about)
    for name, which in (("reference", "the dense model"), ("candidate", "the other model")):
        about = f"{which}: its folder, its prefix, or one of its files"
        parser.add_argument(name, metavar=name.upper(), type=files.as_path, help=about)
    add_data(parser, required=True)
    parser.add_argument(
        "--max-drop",
        metavar="D",
        type=parse_number,
        help="exit with code 1 unless the bound on the drop is within this share",
    )
    return parser


def run(options: argparse.Namespace) -> int:
    if (limit := options.max_drop) is not None and not 0 <= limit < 1:
        raise ValueError(f"--max-drop must be below 1, as 0.01 is for one point; got {limit:g}")
    reference = opened(options.reference)
    with open_data(options.data, reference.inputs, reference.program) as data:
        batches, example = data.small_batches(), data.example(options.batch_size)
        found = compare(
            reference, options.candidate, batches, metric=options.metric, example=example
        )
    show(str(found))
    if limit is None:
        return 0
    if found.bound <= limit:
        show(f"a drop within {limit:.2%} holds")
        return 0
    advice = "; more data may show that it does" if found.drop < limit else ""
    show(f"a drop within {limit:.2%} does not hold{advice}")
    return 1
