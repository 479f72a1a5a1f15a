"""`load_program`: an exported inference program as an ordinary layer."""

from __future__ import annotations

import paddle

from .._paddle import graphs, saved
from .._utils import files
from . import screening
from .assembling import CannotRun, assemble
from .constants import stored_constants
from .files import find_program, records_beside
from .loaded import LoadedProgram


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
            it is quantised, or has control flow or operators that are unsafe or cannot run.

    Example:
        >>> model = sparsify(load_program("rec_infer"), Block(0.5, (1, 4)), data=batches)
    """
    if not paddle.in_dynamic_mode():
        raise RuntimeError("load_program makes an eager model; call paddle.disable_static() first")
    file = find_program(files.as_path(path))
    program = saved.read(file)
    screening.check_operators(file, program)
    records = records_beside(file)
    try:
        graph = graphs.read(file)
    except (ValueError, RuntimeError, LookupError, NotImplementedError) as error:
        raise ValueError(f'Paddle {paddle.__version__} cannot read "{file}": {error}') from error
    screening.check_graph(file, graph, program.tensors)
    try:
        constants = stored_constants(graph, program.tensors, records)
        return assemble(graph, constants, is_pir=file.suffix == saved.PIR)
    except CannotRun as error:
        reason = f"cannot run outside a program on Paddle {paddle.__version__}"
        raise screening.refusal(file, error.args, reason) from None
    except ValueError as error:
        raise ValueError(f'"{file}" was not loaded: {error}') from error
