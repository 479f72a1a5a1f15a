"""`export`: a saved program or an ONNX model that holds the zeros and no masks."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import chain, count
from pathlib import Path
from typing import Any

import paddle
from paddle import nn, static

from .. import _paddle
from .._paddle import editing, old_ir, runnable, saved
from .._utils import files
from .._utils.arguments import checked_flag
from .._utils.copying import deep_copy
from ..graph.files import prefix_of, program_file, with_suffix
from ..graph.graph import Graph
from ..graph.layers.loaded import LoadedProgram
from ..graph.reading import load_graph, parse_graph, trace_graph
from ..model.copies import inference_copy
from ..model.layer_types import FROM_JIT_LOAD, PACKED, has_packed_layers
from ..model.weights import list_layers
from . import onnx_models
from .input_specs import bind_specs, named


def export(
    model: nn.Layer,
    path: files.PathLike,
    input_spec: Sequence[Any] | Mapping[str, Any] | None = None,
    *,
    pdmodel: bool = False,
) -> None:
    """Save `model` for inference, with its masks folded into the weights. `model` is unchanged.

    Args:
        model: A sparse model, with masks or finalized, or a copy from `accelerate`. The export runs
            in eval mode.
        path: A prefix such as `"out/net"` for Paddle's own files, as `paddle.jit.save` takes it,
            or a name that ends in `.onnx`. Missing folders are made.
        input_spec: An `InputSpec` or an example tensor for each argument of `forward`, in a list or
            in a dict by name. A spec that is named after an argument goes to that argument. An
            input that the outputs do not depend on is left out of the program. A model from
            `load_program` needs none.
        pdmodel: Whether Paddle 3 writes a `.pdmodel` file in place of its `.json`, as some clients
            require. That works for a model that `load_program` read from a `.pdmodel`, and for
            few others. Paddle 2.6 always writes one.

    Raises:
        TypeError: For an argument of the wrong kind.
        ValueError: For ONNX from `accelerate`'s copy, a model that is short of its schedule's
            target, or one that Paddle cannot trace.
        ModuleNotFoundError: For ONNX, without the extra `onnx`.
        RuntimeError: If `paddle2onnx` cannot convert the program.
        OSError: If the files cannot be written. Existing files are then unchanged.

    Example:
        >>> export(model, "out/net.onnx", [InputSpec([None, 3, 224, 224])])
    """
    list_layers(model)  # refuses what is no layer
    if _paddle.is_from_jit_load(model):
        raise ValueError(FROM_JIT_LOAD)
    pdmodel = checked_flag(pdmodel, "pdmodel")
    target = files.as_target(path)
    as_onnx = target.suffix.lower() == ".onnx"
    prefix = prefix_of(target)
    if as_onnx and has_packed_layers(model):
        raise ValueError(
            "a copy from accelerate needs its kernels, which ONNX does not have; export it as a "
            "Paddle program, or export the original model"
        )
    if as_onnx and pdmodel:
        raise ValueError(f'pdmodel=True asks for Paddle\'s own files, and "{path}" names ONNX')
    if as_onnx:
        onnx_models.check_installed()
    with ExitStack() as stack:
        plain = stack.enter_context(inference_copy(model, for_shipping=True))
        if is_loaded := isinstance(plain, LoadedProgram):
            input_spec = plain.specs_for_export(input_spec, pdmodel or saved.records_keys())
        if pdmodel:
            stack.enter_context(old_ir.tracing_old_ir())
        _rename_to_state_keys(plain, all_tensors=as_onnx or is_loaded)
        layer, specs = bind_specs(plain, input_spec)
        weights_file = target if as_onnx else with_suffix(prefix, saved.PARAMS)
        folder = stack.enter_context(files.staging(weights_file))
        draft = folder / "net"
        _save_program(layer, draft, specs)
        if as_onnx:
            files.publish({onnx_models.convert(draft): target})
        else:
            suffixes = {file: file.name.removeprefix(draft.name) for file in folder.iterdir()}
            files.publish({file: with_suffix(prefix, end) for file, end in suffixes.items()})


def graph_of(model: nn.Layer, input_spec: Sequence[Any] | Mapping[str, Any] | None = None) -> Graph:
    """Return the graph that `export` would save for a model, which can be rewritten and run."""
    with files.scratch_folder() as folder:
        export(model, folder / "net", input_spec)
        graph = load_graph(program_file(folder / "net"))
        # Copies, since a large file's arrays are mapped from the disk.
        return graph.rewritten(tensors={key: a.copy() for key, a in graph.tensors.items()})


def _rename_to_state_keys(model: nn.Layer, all_tensors: bool) -> None:
    """Rename the model's tensors to their state-dict keys, so the export shows their layers.

    Without `all_tensors`, only weights are renamed, and none in the old IR, which records the keys.
    """
    if all_tensors or not saved.records_keys():
        for key, tensor in reversed(model.state_dict().items()):
            # Only weights, so that the longer names add fewer bytes than `drop_origins` removes.
            if all_tensors or len(tensor.shape) > 1 or key.endswith(PACKED):
                tensor.name = key


def _save_program(model: nn.Layer, prefix: Path, specs: list[Any]) -> None:
    """Save the model with `paddle.jit.save`, drop the operators' origins, and check the files.

    Raises ValueError if tracing fails, and OSError if a file is incomplete.
    """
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
