"""Saving a live model as an inference program, and reading that back as a graph."""

from __future__ import annotations

import inspect
from contextlib import ExitStack
from itertools import chain, count
from pathlib import Path
from typing import Any

import paddle
from paddle import nn, static

from .. import _paddle
from .._paddle import editing, old_ir, runnable, saved
from .._utils import files
from .._utils.copying import deep_copy
from ..graph.files import program_file
from ..graph.graph import Graph
from ..graph.layers.loaded import LoadedProgram
from ..graph.reading import load_graph, parse_graph, trace_graph
from ..model.copies import inference_copy, unwrapped
from ..model.layer_types import PACKED
from .input_specs import InputSpecs, bind_specs, named


def save_program(
    model: nn.Layer, prefix: Path, input_spec: InputSpecs, *, pdmodel: bool, keyed: bool
) -> None:
    """Save a copy of `model` in eval mode, with its zeros and without its masks.

    Args:
        pdmodel: Whether Paddle 3 writes the old IR.
        keyed: Whether every tensor is named by its key in the state dict.

    Raises:
        ValueError: If Paddle cannot trace the model.
        OSError: If a file is incomplete.
    """
    with ExitStack() as stack:
        plain = stack.enter_context(inference_copy(model))
        if is_loaded := isinstance(plain, LoadedProgram):
            input_spec = plain.specs_for_export(input_spec, pdmodel or saved.records_keys())
        if pdmodel:
            stack.enter_context(old_ir.tracing_old_ir())
        _rename_to_state_keys(plain, all_tensors=keyed or is_loaded)
        layer, specs = bind_specs(plain, input_spec)
        _save_whole(layer, prefix, specs)


def graph_of(model: nn.Layer, input_spec: InputSpecs = None, pdmodel: bool = False) -> Graph:
    """Return the graph that `export` would save for a model, which can be rewritten and run.

    Its stored tensors have their keys in the state dict as names. A model that was loaded from a
    `.pdmodel` stays in that IR.
    """
    pdmodel = pdmodel or is_from_pdmodel(model)
    with files.scratch_folder() as folder:
        save_program(model, folder / "net", input_spec, pdmodel=pdmodel, keyed=True)
        try:
            graph = load_graph(file := program_file(folder / "net"))
        except ValueError as error:
            raise ValueError(str(error).replace(f'"{file}"', "its program")) from None
        # Copies, since a large file's arrays are mapped from the disk.
        return graph.rewritten(tensors={key: a.copy() for key, a in graph.tensors.items()})


def is_from_pdmodel(model: nn.Layer) -> bool:
    """Whether a model is a loaded program of the old IR."""
    return isinstance(inner := unwrapped(model), LoadedProgram) and not inner.graph.is_pir


def _rename_to_state_keys(model: nn.Layer, all_tensors: bool) -> None:
    """Rename the model's tensors to their state-dict keys, so the export shows their layers.

    Without `all_tensors`, only weights are renamed, and none in the old IR, which records the keys.
    """
    if all_tensors or not saved.records_keys():
        for key, tensor in reversed(model.state_dict().items()):
            # Only weights, so that the longer names add fewer bytes than `drop_origins` removes.
            if all_tensors or len(tensor.shape) > 1 or key.endswith(PACKED):
                tensor.name = key


def _save_whole(model: nn.Layer, prefix: Path, specs: list[Any]) -> None:
    """Save the model with `paddle.jit.save`, drop the operators' origins, and check the files."""
    try:
        with _paddle.cleaning_up_failed_trace():
            _save_without_unused_inputs(model, prefix, specs)
    except OSError:
        raise
    except Exception as error:
        half = any(p.dtype == paddle.float16 and p.place.is_cpu_place() for p in model.parameters())
        cause = "a float16 model on the CPU; export float32" if half else "it with this input_spec"
        if saved.records_keys() and runnable.reads_pir():
            cause += ". Paddle 3 can trace only some of its functions into a .pdmodel"
        raise ValueError(
            f"Paddle could not trace {cause}.\n{type(error).__name__}: {str(error).strip()}"
        ) from error
    # Paddle's writers do not notice a full disk, and may stop between two tensors.
    try:
        parse_graph(file := program_file(prefix))
    except (ValueError, FileNotFoundError) as error:
        raise OSError("the program was not written whole; is the disk full?") from error
    editing.drop_origins(file)
    editing.narrow_floats(file, for_onnx_only=False)


def _save_without_unused_inputs(model: nn.Layer, prefix: Path, specs: list[Any]) -> None:
    """Call `paddle.jit.save`, leaving out any input that no output depends on."""
    try:
        with _paddle.cleaning_up_failed_trace():
            paddle.jit.save(model, str(prefix), input_spec=specs)
    except ValueError:
        # Paddle 3 refuses such an input. Finding it takes a trace, so that waits for a refusal.
        names = chain(inspect.signature(model.forward).parameters, map("input_{}".format, count()))
        specs = list(map(named, specs, names))
        given = [s.name for s in paddle.utils.flatten(specs) if isinstance(s, static.InputSpec)]
        spare = _paddle.untraced_copy(model, deep_copy)
        kept = list(filter(trace_graph(spare, tuple(specs), {}).pruned().reads, given))
        if kept == given:
            raise
        # `jit.save` takes that list only for a model that has been converted already.
        model = paddle.jit.to_static(model, input_spec=specs, full_graph=True)
        paddle.jit.save(model, str(prefix), input_spec=specs, input_names_after_prune=kept)
