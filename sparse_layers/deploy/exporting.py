"""`export`: a saved program or an ONNX model that holds the zeros and no masks."""

from __future__ import annotations

from paddle import nn

from .. import _paddle
from .._paddle import saved
from .._utils import files
from .._utils.arguments import checked_flag
from ..channels.shrinking import shrunk_for_shipping
from ..graph.files import prefix_of, with_suffix
from ..model.layer_types import FROM_JIT_LOAD, has_packed_layers
from ..model.masking import check_before_shipping
from ..model.weights import list_layers, list_weights
from ..tracing.input_specs import InputSpecs
from ..tracing.saving import save_program
from . import onnx_models


def export(
    model: nn.Layer,
    path: files.PathLike,
    input_spec: InputSpecs = None,
    *,
    pdmodel: bool = False,
    shrink: bool = True,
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
        shrink: Whether to leave out dead channels, as `shrink` does, if the weights show any.

    Raises:
        TypeError: For an argument of the wrong kind.
        ValueError: For ONNX from `accelerate`'s copy, a model that is short of its schedule's
            target, or one that Paddle cannot trace, or one with `Channels` that cannot be shrunk.
        ModuleNotFoundError: For ONNX, without the extra `onnx`.
        RuntimeError: If `paddle2onnx` cannot convert the program.
        OSError: If the files cannot be written. Existing files are then unchanged.

    Example:
        >>> export(model, "out/net.onnx", [InputSpec([None, 3, 224, 224])])
    """
    weights = list_weights(list_layers(model))
    if _paddle.is_from_jit_load(model):
        raise ValueError(FROM_JIT_LOAD)
    pdmodel, shrink = checked_flag(pdmodel, "pdmodel"), checked_flag(shrink, "shrink")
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
    check_before_shipping(weights)
    with files.staging(target if as_onnx else with_suffix(prefix, saved.PARAMS)) as folder:
        draft = folder / "net"
        if shrink and (small := shrunk_for_shipping(model, input_spec, pdmodel=pdmodel)):
            model, input_spec = small, None
        save_program(model, draft, input_spec, pdmodel=pdmodel, keyed=as_onnx)
        if as_onnx:
            files.publish({onnx_models.convert(draft): target})
        else:
            suffixes = {file: file.name.removeprefix(draft.name) for file in folder.iterdir()}
            files.publish({file: with_suffix(prefix, end) for file, end in suffixes.items()})
