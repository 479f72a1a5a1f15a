"""`sparse-layers inspect FILE`."""

from __future__ import annotations

import argparse
import json
from math import prod
from typing import Any

from .._utils import files
from .._utils.tables import format_table, with_prefix
from ..channels.shrinking import preview
from ..deploy.inspection.findings import Finding, examine
from ..deploy.inspection.opening import read_weights
from ..graph.loading import load_program
from ..patterns import Pattern
from ..reporting import plots
from .console import parse_pattern, show

_FAILED = 1
_LAYOUTS = {"in-out": False, "out-in": True}  # whether the outputs come first


def run(options: argparse.Namespace) -> int:
    """Print the findings, and return the exit code."""
    plot = None if options.plot is None else plots.checked_target(options.plot)
    kind, weights = read_weights(files.as_path(options.file), _LAYOUTS.get(options.linear_layout))
    findings = examine(weights, options.require, options.exclude)
    summary = _summarise(options.file, kind, findings, options.require)
    if options.shrunk:
        shrinking = preview(load_program(options.file), None)
        summary["shrinking"] = shrinking.to_dict()
    if plot:
        plots.draw([_plot_row(f) for f in findings], _totals_line(summary), plot)
    lines = [_format_summary(summary)]
    if options.shrunk:
        lines.append(str(shrinking))
    elif kind == "saved program" and any(str(f.pattern).endswith("channels") for f in findings):
        lines.append("--shrunk shows the model's size without its dead channels")
    show(json.dumps(summary, indent=2) if options.json else "\n".join(lines))
    return _FAILED if summary["ok"] is False else 0


def add_parser(commands: Any) -> argparse.ArgumentParser:
    about = "Show each weight's sparsity, pattern and size. No code in the file is run."
    inspect = commands.add_parser(
        "inspect",
        help=about,
        description=about,
        epilog="Exits with 1 if --require fails or has nothing to check, and with 2 on bad input.",
    )
    inspect.add_argument(
        "file",
        metavar="FILE",
        help="a packed checkpoint, ONNX model, state dict or its index, a saved program's prefix "
        "or file, or a folder with one model",
    )
    inspect.add_argument("--json", action="store_true", help="print JSON instead of a table")
    inspect.add_argument(
        "--require",
        type=parse_pattern,
        metavar="PATTERN",
        help="fail unless each weight is N:M (2:4) or at least so sparse (0.9 or 90%%)",
    )
    inspect.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="GLOB",
        help="a weight, layer or container that --require passes over; may be repeated",
    )
    inspect.add_argument(
        "--linear-layout",
        choices=_LAYOUTS,
        help="how a state dict stores Linear weights; by default out-in if its metadata says "
        "format: pt, and otherwise Paddle's in-out",
    )
    inspect.add_argument(
        "--shrunk",
        action="store_true",
        help="for a saved program, also show its channels, parameters and multiply-adds before "
        "and after shrinking; this runs its operators once, on a made-up input",
    )
    inspect.add_argument("--plot", metavar="PICTURE", help="draw to a .png, .svg or .pdf file")
    return inspect


def _summarise(
    file: str, kind: str, found: list[Finding], required: Pattern | None
) -> dict[str, Any]:
    """Return the summary of a file's findings, in the form that `--json` prints."""
    weights = [
        {
            "name": f.weight.names[0],
            "shape": list(f.weight.shape),
            "dtype": f.weight.dtype,
            "bytes": f.weight.bytes,
            "sparsity": f.sparsity,
            "pattern": f.pattern,
            "passes": f.passes,
            "note": f.note,
        }
        for f in found
    ]
    verdicts = [f.passes for f in found if f.passes is not None]
    sizes = [prod(f.weight.shape) for f in found]
    return {
        "file": file,
        "kind": kind,
        "sparsity": sum(f.sparsity * size for f, size in zip(found, sizes)) / (sum(sizes) or 1),
        "bytes": sum(f.weight.bytes for f in found),
        "required": str(required) if required else None,
        "checked": len(verdicts),
        "violations": verdicts.count(False),
        "ok": bool(verdicts) and all(verdicts) if required else None,
        "weights": weights,
    }


def _plot_row(finding: Finding) -> plots.Row:
    """Convert a finding to a row of the plot."""
    name, faulty = finding.weight.names[0], finding.passes is False
    return plots.Row(name, finding.sparsity, finding.pattern, faulty, finding.corner)


def _totals_line(summary: dict[str, Any]) -> str:
    """Return one line with the file's kind, weight count, size and sparsity."""
    count, size = len(summary["weights"]), with_prefix(summary["bytes"], "B")
    return f"{summary['kind']}: {count} weights in {size}, {summary['sparsity']:.1%} zeros"


def _format_summary(summary: dict[str, Any]) -> str:
    """Format a summary as a table, its totals, and the result of `--require`."""
    required, checked, violations = summary["required"], summary["checked"], summary["violations"]
    rows = [["weight", "shape", "dtype", "size", "sparsity", "pattern", "status"]]
    for w in summary["weights"]:
        verdict = required and {True: "ok", False: "VIOLATION", None: "not checked"}[w["passes"]]
        shape, size = "x".join(map(str, w["shape"])), with_prefix(w["bytes"], "B")
        pattern = w["pattern"] or ("-" if w["sparsity"] else "dense")
        status = ": ".join(filter(None, [verdict, w["note"]]))
        rows.append([w["name"], shape, w["dtype"], size, f"{w['sparsity']:.1%}", pattern, status])
    lines = [format_table(rows, right_aligned=(3, 4)), _totals_line(summary)]
    if violations:
        lines.append(f"FAILED: {violations} of {checked} checked weights are not {required}")
    elif required:
        passed = f"PASSED: all {checked} checked weights are {required}"
        if skipped := len(summary["weights"]) - checked:
            passed += f"; {skipped} not checked"
        lines.append(passed if checked else "FAILED: there was no weight to check")
    return "\n".join(lines)
