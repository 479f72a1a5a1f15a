"""`load_program`: an exported inference program as an ordinary layer."""

from __future__ import annotations

import paddle

from .._paddle.operators import Unsupported
from .._utils import files
from . import screening
from .files import find_program
from .layers.assembling import as_layer
from .layers.loaded import LoadedProgram
from .reading import load_graph


def load_program(path: files.PathLike) -> LoadedProgram:
    """Open an exported inference model as a layer that can be pruned, trained and exported.

    Each product with a weight becomes an `nn.Conv2D`, `nn.Linear` and so on, named after the
    weight, with any batch norm and other affine steps after it folded in. The rest runs on Paddle's
    own operators. No code in the files is run.

    Args:
        path: The model's prefix, one of its files, or a folder that holds one model. Older
            layouts, such as `__model__` with `__params__`, open too. Only Paddle 3 reads `.json`.

    Returns:
        A layer on the current device. It takes the program's inputs in order or by name, and
        returns its output, or a list of several. Its `input_spec` describes the inputs.

    Raises:
        FileNotFoundError: If a file is missing, or the folder holds no model or several.
        ValueError: If a file is damaged or of another kind, the weights are not the program's, or
            it is quantised, or has loops or operators that are unsafe or cannot run.

    Example:
        >>> model = sparsify(load_program("rec_infer"), Block(0.5, (1, 4)), data=batches)
    """
    if not paddle.in_dynamic_mode():
        raise RuntimeError("load_program makes an eager model; call paddle.disable_static() first")
    file = find_program(files.as_path(path))
    graph = load_graph(file)
    try:
        return as_layer(graph)
    except Unsupported as error:
        reason = f"cannot run outside a program on Paddle {paddle.__version__}"
        raise screening.refusal(file, error.args, reason) from None
    except ValueError as error:
        raise ValueError(f'"{file}" was not loaded: {error}') from error
