"""Building, loading and calling a custom operator."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import paddle

from .private import PrivateModule

_C_ops = PrivateModule("paddle._C_ops", "the sparse CPU kernels")
core = PrivateModule("paddle.base.core", "the sparse CPU kernels")
framework = PrivateModule("paddle.base.framework", "the sparse CPU kernels")
layer_helper = PrivateModule("paddle.base.layer_helper", "the sparse CPU kernels")

OPTIONAL = "@OPTIONAL"  # ends the name of an input that may be None
LIST = "@VECTOR"  # ends the name of an input that is a list
_VARIANT_FIELDS = ("cuda_version", "hip_version", "xpu_xre_version", "with_mkl", "cinn_version")


def build_identity() -> tuple[str, ...]:
    """Return what a compiled operator depends on: Paddle's version, variant and C++ ABI.

    Wheels of one commit differ in their device, math library and ABI. Paddle does not report the
    ABI, so its core library's size stands for that and for anything else that changes the build.
    """
    variant = [getattr(paddle.version, name, None) for name in _VARIANT_FIELDS]
    size = core_library().stat().st_size
    return tuple(map(str, (paddle.__version__, paddle.version.commit, *variant, size)))


def header_folders() -> list[Path]:
    """Return the include folders for compiling a custom operator against Paddle."""
    top = Path(paddle.sysconfig.get_include())
    return [top, top / "third_party"]


def core_library() -> Path:
    """Return the path of Paddle's shared library, which custom operators link against."""
    return Path(core.libpaddle.__file__)


def openmp_libraries() -> list[Path]:
    """Return the path of Paddle's bundled OpenMP runtime in a list, empty if there is none."""
    return list(Path(paddle.sysconfig.get_lib()).glob("libiomp5.so"))


def load_operators(library: Path) -> None:
    """Load a shared library, and register its custom operators with Paddle."""
    names = core.load_op_meta_info_and_register_op(str(library))
    # The old IR needs this update. Newer Paddle versions return the names and require them here.
    framework.OpProtoHolder.instance().update_op_proto(*([] if names is None else [names]))


@functools.cache
def _eager_runner() -> Any:
    """Return Paddle's function that runs a custom operator, which 2.6 keeps in another module."""
    try:
        return _C_ops._run_custom_op
    except ImportError:
        return core.eager._run_custom_op


def run(kind: str, inputs: Mapping[str, Any], attributes: Mapping[str, Any]) -> Any:
    """Run a custom operator, or record it in a static program, and return its one output, `Out`.

    `inputs` and `attributes` must be in the order in which the operator declares them.
    """
    if paddle.in_dynamic_mode() or framework.in_pir_mode():
        return _eager_runner()(kind, *inputs.values(), *attributes.values())[0]
    helper = layer_helper.LayerHelper(kind)
    output = helper.create_variable_for_type_inference("float32")
    given = {slot: value for slot, value in inputs.items() if value is not None}
    helper.append_op(type=kind, inputs=given, outputs={"Out": output}, attrs=dict(attributes))
    return output
