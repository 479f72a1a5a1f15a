"""`export`: a saved program or an ONNX model that holds the zeros and no masks."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import paddle
from paddle import nn

from .. import _paddle
from .._paddle import saved
from .._utils import files
from ..model.copies import inference_copy
from ..model.examples import as_tensors
from ..model.weights import list_layers
from . import onnx_models
from .kernels.layers import Packed


def export(model: nn.Layer, path: files.PathLike, input_spec: Sequence[Any]) -> None:
    """Save `model` for inference, with its masks folded into the weights. `model` is unchanged.

    Args:
        model: A sparse model, with masks or finalized. The export runs in eval mode.
        path: A prefix such as `"out/net"` for Paddle's own files, as `paddle.jit.save` takes it,
            or a name that ends in `.onnx`. Missing folders are made.
        input_spec: A list with an `InputSpec` or an example tensor for each argument of `forward`.

    Raises:
        TypeError: For an argument of the wrong kind.
        ValueError: For a copy from `accelerate`, or a model that Paddle cannot trace.
        ModuleNotFoundError: For ONNX, without the extra `onnx`.
        RuntimeError: If `paddle2onnx` cannot convert the program.
        OSError: If the files cannot be written. Existing files are then unchanged.

    Example:
        >>> export(model, "out/net.onnx", [InputSpec([None, 3, 224, 224])])
    """
    if any(isinstance(named.layer, Packed) for named in list_layers(model)):
        raise ValueError(
            "a copy from accelerate needs its kernels, so save it with paddle.jit.save, or export "
            "the original model"
        )
    if isinstance(model, paddle.jit.TranslatedLayer):
        raise ValueError("export takes a model, and this is a program from paddle.jit.load")
    target = files.as_target(path)
    as_onnx = target.suffix.lower() == ".onnx"
    prefix, specs = saved.prefix_of(target), _as_list(input_spec, model)
    if as_onnx:
        onnx_models.check_installed()
    plain = inference_copy(model)
    _rename_to_state_keys(plain, all_tensors=as_onnx)
    with files.staging(target if as_onnx else saved.with_suffix(prefix, saved.PARAMS)) as folder:
        draft = folder / "net"
        _save_program(plain, draft, specs)
        if as_onnx:
            files.publish({onnx_models.convert(draft): target})
        else:
            suffixes = {file: file.name.removeprefix(draft.name) for file in folder.iterdir()}
            files.publish({file: saved.with_suffix(prefix, end) for file, end in suffixes.items()})


def _as_list(input_spec: object, model: nn.Layer) -> list[Any]:
    """Return `input_spec` as a list, with arrays converted to tensors."""
    if isinstance(input_spec, paddle.static.InputSpec) or _paddle.is_eager(input_spec):
        return [input_spec]
    if not isinstance(input_spec, (list, tuple)):
        raise TypeError(
            "input_spec must be a list with an InputSpec or a tensor for each argument, got "
            + type(input_spec).__name__
        )
    return as_tensors(list(input_spec), model)


def _rename_to_state_keys(model: nn.Layer, all_tensors: bool) -> None:
    """Rename the model's tensors to their state-dict keys, so the export shows their layers.

    Without `all_tensors`, only weights are renamed, and none in the old IR, which records the keys.
    """
    if all_tensors or not saved.records_keys():
        for key, tensor in reversed(model.state_dict().items()):
            # Only weights, so that the longer names add fewer bytes than `drop_origins` removes.
            if all_tensors or len(tensor.shape) > 1:
                tensor.name = key


def _save_program(model: nn.Layer, prefix: Path, specs: list[Any]) -> None:
    """Save the model with `paddle.jit.save`, drop the operators' origins, and check the files.

    Raises ValueError if tracing fails, and OSError if a file is incomplete.
    """
    try:
        with _paddle.cleaning_up_failed_trace():
            paddle.jit.save(model, str(prefix), input_spec=specs)
    except OSError:
        raise
    except Exception as error:
        half = any(p.dtype == paddle.float16 and p.place.is_cpu_place() for p in model.parameters())
        cause = "a float16 model on the CPU; export float32" if half else "it with this input_spec"
        raise ValueError(
            f"Paddle could not trace {cause}.\n{type(error).__name__}: {str(error).strip()}"
        ) from error
    # Paddle's writers do not notice a full disk.
    try:
        saved.drop_origins(prefix)
    except ValueError:
        raise OSError("the program was not written whole; is the disk full?") from None
    if saved.is_cut_short(saved.with_suffix(prefix, saved.PARAMS)):
        raise OSError("the weights were not written whole; is the disk full?")
