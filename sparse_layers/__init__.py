"""Weight sparsity for PaddlePaddle, with masks that cannot be lost."""

import warnings as _warnings
from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec

if _find_spec("paddle") is None:
    raise ModuleNotFoundError(
        "sparse_layers needs PaddlePaddle 2.6.2 or later. Run `pip install paddlepaddle`, or "
        "install the paddlepaddle-gpu build for your CUDA version (one of the two, never both).",
        name="paddle",
    )
else:
    # Paddle warns on import if ccache is missing, and nothing here uses ccache. `catch_warnings`
    # would also undo the filters that NumPy and others add while they are imported.
    _warnings.filterwarnings("ignore", "No ccache found", module=r"paddle\.utils\.cpp_extension\.")
    _ours = _warnings.filters[0]
    try:
        _import_module("paddle")
    finally:
        _warnings.filters.remove(_ours)  # type: ignore[attr-defined]

from . import asp
from ._utils.warnings import SparsityWarning
from .channels.shrinking import shrink
from .compression.compress import compress
from .compression.distillation.distill import distill
from .compression.sensitivity import sensitivity
from .config import from_config
from .deploy.checkpoints import load, save
from .deploy.compare import compare
from .deploy.exporting import export
from .deploy.kernels.accelerate import accelerate
from .deploy.kernels.building import load_kernels
from .deploy.kernels.building import load_kernels_if_built as _load_kernels_if_built
from .graph.loading import load_program
from .layers import SparseConv2D, SparseLinear
from .model.layer_types import register_layer
from .model.masking import finalize
from .optimizer.decorating import decorate
from .patterns import NM, Block, Channels, Unstructured
from .permutation.permuting import permute_channels
from .permutation.search import find_permutation
from .pruning import sparsify
from .reporting import Report, report
from .schedules import SRSTE, Gradual, RigL

# Paddle opens a program whose operators it lacks, and fails later with no word of the cause.
_load_kernels_if_built()

__version__ = "0.1.0"

__all__ = [
    "NM",
    "SRSTE",
    "Block",
    "Channels",
    "Gradual",
    "Report",
    "RigL",
    "SparseConv2D",
    "SparseLinear",
    "SparsityWarning",
    "Unstructured",
    "accelerate",
    "asp",
    "compare",
    "compress",
    "decorate",
    "distill",
    "export",
    "finalize",
    "find_permutation",
    "from_config",
    "load",
    "load_kernels",
    "load_program",
    "permute_channels",
    "register_layer",
    "report",
    "save",
    "sensitivity",
    "shrink",
    "sparsify",
]
