"""Refusing a program that is unsafe to run, or that a loaded model could not reproduce."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from .._paddle import runnable
from .._paddle.operators import Operator
from .._utils.arrays import dtype_of
from .graph import Graph

# Operators that run code from the file, or that reach files, other processes or the network.
_UNSAFE = re.compile(
    r"py_?(func|layer)|(save|load)(_combine)?|read(_file)?|create_\w*reader|run_program"
    r"|\w+_engine|cinn_\w+|ap_\w+|(check_numerics|accuracy_check|checkpoint_notify)"
    r"|(c|p|partial|global)_(all\w*|broadcast|comm\w*|gen\w*|gather|recv\w*|reduce\w*|scatter|send\w*)"
    r"|send|recv|send_and_recv|recv_save|\w*barrier|all_(gather|reduce|to_all)|broadcast|comm_init_all"
    r"|reduce(_scatter)?|gen_\w+_id|listen_and_serv|(distributed_)?(pull|push)_\w+"
)
_CONTROL_FLOW = {"while", "conditional_block", "conditional_block_infer", "recurrent"}
_QUANTISING = re.compile(r"quant(?!ile)|weight_only|int8|fp8|moving_average_abs_max")
_OURS = "sparse_layers_"


def check_safe(file: Path, graph: Graph) -> None:
    """Raise ValueError for operators that must not run, in a loaded model or in a predictor."""
    if unsafe := {op.kind for op in graph.operators if _UNSAFE.fullmatch(op.kind)}:
        raise refusal(file, unsafe, "run code from the file, or use files or the network")


def needs_kernels(graph: Graph) -> bool:
    return any(op.kind.startswith(_OURS) for op in graph.operators)


def check_operators(file: Path, graph: Graph) -> None:
    """Raise ValueError for operators that must not reach Paddle's own parser."""
    kinds = {operator.kind for operator in graph.operators}
    check_safe(file, graph)
    if needs_kernels(graph):
        raise ValueError(f'"{file}" is accelerated already; load the model that it was made from')
    # Some of PaddleSlim's and oneDNN's int8 models mark ordinary operators instead.
    marked = {op.kind for op in graph.operators if _is_marked_int8(op)}
    if quantising := marked | set(filter(_QUANTISING.search, kinds)):
        raise ValueError(
            f'"{file}" is quantised already ({", ".join(sorted(quantising))}); start from the '
            "float model that it was made from, which compress and accelerate can put in int8"
        )
    if branches := kinds & _CONTROL_FLOW:
        raise refusal(
            file, branches, "are control flow, of which only the if of a .json file is supported"
        )
    if unknown := runnable.unknown_kinds(file):
        raise refusal(file, unknown, "are custom, or from another release of Paddle")


def check_graph(file: Path, graph: Graph) -> None:
    """Raise ValueError unless the graph is one for inference, and has its own tensors."""
    for name, array in graph.tensors.items():
        shape, dtype = graph.stored[name].shape, graph.stored[name].dtype
        is_sized = min(shape, default=0) >= 0 and array.size > 1
        if dtype != dtype_of(array) or (is_sized and shape != array.shape):
            raise ValueError(
                f'the weights beside "{file}" are those of another program: "{name}" should be '
                f"{dtype}{list(shape)}, and is {dtype_of(array)}{list(array.shape)}"
            )
    if not graph.outputs:
        raise ValueError(f'"{file}" has no outputs, so it is not an inference program')
    if any(op.kind == "batch_norm" and _is_training(op) for op in graph.operators):
        raise ValueError(f'"{file}" has a batch_norm in training mode; export it after eval()')
    if changed := sorted(str(key) for key, s in graph.stored.items() if s.is_changed):
        raise ValueError(
            f'"{file}" keeps state between runs in {", ".join(changed)}, which '
            "load_program does not support"
        )


def _is_marked_int8(operator: Operator) -> bool:
    found = operator.attributes
    types = found.get("mkldnn_data_type"), found.get("onednn_data_type")
    return bool(found.get("enable_int8") or found.get("quantization_type")) or "int8" in types


def refusal(file: Path, kinds: Iterable[str], reason: str) -> ValueError:
    """Return the error for a program with operators of these kinds."""
    names = ", ".join(sorted(set(kinds)))
    return ValueError(f'"{file}" was not loaded, since these operators {reason}: {names}')


def _is_training(norm: Operator) -> bool:
    return not (norm.attributes["is_test"] or norm.attributes["use_global_stats"])
