"""Tracing by `to_static` and `jit.save`: its state, its programs and their caches."""

from __future__ import annotations

import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import paddle
from paddle import Tensor, nn

from .instances import search_heap
from .layers import tensors_of
from .operators import Value, framework, is_value, key_of, value_of
from .private import PrivateModule, is_instance_of
from .tensors import local_copies

core = PrivateModule("paddle.base.core", "masking weights")
dygraph = PrivateModule("paddle.base.dygraph.base", "masking weights")
_CACHES = "dropping the programs that to_static has cached"
translator = PrivateModule("paddle.jit.dy2static.program_translator", _CACHES)
sot_executor = PrivateModule("paddle.jit.sot.opcode_translator.executor.executor_cache", _CACHES)
sot_compiler = PrivateModule("paddle.jit.sot.symbolic.compile_cache", _CACHES)

F = TypeVar("F", bound=Callable[..., Any])


def is_tracing() -> bool:
    """Whether `to_static` or `jit.save` is recording a program in this thread."""
    return dygraph.in_to_static_mode() and not paddle.in_dynamic_mode()


def is_saving() -> bool:
    """Whether `jit.save` is recording a program. Paddle has no such flag, so check the stack."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    callers = ((frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in frames)
    return is_tracing() and ("paddle.jit.api", "save") in callers


def is_new_to_trace(thing: object) -> bool:
    """Record `thing` as seen in the program being traced, and return whether it was new there."""
    seen = vars(paddle.static.default_main_program()).setdefault("_sparse_layers_met", set())
    is_new = id(thing) not in seen
    seen.add(id(thing))
    return is_new


@contextmanager
def cleaning_up_failed_trace() -> Iterator[None]:
    """Call `forget_failed_traces` if the `with` block raises."""
    try:
        yield
    except BaseException:
        forget_failed_traces()
        raise


def forget_failed_traces() -> None:
    """Clear Paddle's global tracing tables.

    They keep a failed trace's parameters under the id of its program. A later program that gets
    the same id inherits them, and then crashes or cannot be saved.
    """
    # PIR's recorder has moved between Paddle releases.
    paths = (f"paddle.jit.{name}.parameter_recorder" for name in ("dy2static", "pir_dy2static"))
    module = next(filter(None, map(sys.modules.get, paths)), None)
    old_ir = translator.ProgramTranslator.get_instance()
    recorders = [
        *(getattr(module, f"_global_{n}", None) for n in ("parameter_recorder", "inplace_map")),
        *(getattr(old_ir, name, None) for name in ("_params_recorder", "_inplace_map")),
    ]
    for recorder in recorders:
        for table in getattr(recorder, "__dict__", {}).values():
            if isinstance(table, dict):
                table.clear()


class _Caller(nn.Layer):
    """A layer that only calls a model, since Paddle does not trace the outermost layer's hooks."""

    def __init__(self, model: nn.Layer) -> None:
        super().__init__()
        self.model = model

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.model(*args, **kwargs)


def traced_program(
    model: nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, list[Value], dict[Hashable, Any]]:
    """Return the program of a call, its outputs, and the model's tensors by their values' keys."""
    caller = _Caller(model)
    caller.training = model.training
    with cleaning_up_failed_trace():
        traced = paddle.jit.to_static(caller, full_graph=True).forward.get_concrete_program(
            args, kwargs
        )[0]
    program = traced.main_program
    results = [value_of(v) for v in paddle.utils.flatten(traced.outputs) if is_value(v)]
    if isinstance(program, framework.Program):
        return program, results, {tensor.name: tensor for tensor in traced.parameters}
    return program, results, {key_of(value): tensor for tensor, value in zip(*traced.parameters)}


def graph_value(tensor: Tensor) -> Any:
    """Return the graph value of `tensor` in the program being traced. The raw tensor segfaults."""
    return dygraph._convert_into_variable(tensor)


def hidden_from_sot(function: F) -> F:
    """Make `function` run as plain Python under Paddle's SOT tracer, which cannot trace `alias`."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        callback = core.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            core.set_eval_frame(callback)

    return cast(F, wrapper)


def untraced_copy(model: nn.Layer, deep_copy: Callable[[Any, dict[int, Any]], Any]) -> nn.Layer:
    """Return a deep copy of `model` that runs eagerly, even if `to_static` converted the model.

    A plain `deepcopy` shares the original's cached programs on Paddle 3, and undoes the original's
    tracing on 2.6.
    """
    attributes = (v for layer in model.sublayers(include_self=True) for v in vars(layer).values())
    left_out: dict[int, Any] = {
        id(value): None for value in attributes if is_instance_of(value, "StaticFunction")
    }
    # Paddle cannot save a program whose parameters are distributed.
    copied = deep_copy(model, left_out | local_copies(tensors_of(model)))
    # Paddle gives copies longer names, which would make a saved program larger.
    for tensor, source in zip(tensors_of(copied), tensors_of(model)):
        tensor.name = source.name
    for layer in copied.sublayers(include_self=True):
        _ = layer.forward  # a `forward` decorated in its class is registered on first access
        for name, original in layer._original_funcs.items():
            function = getattr(original, "__func__", original)
            vars(layer).pop(name, None)
            if function is not inspect.getattr_static(layer, name, None):
                vars(layer)[name] = function.__get__(layer)
        layer._original_funcs.clear()
    return copied


def forget_traces(weights: Iterable[Tensor], layers: Iterable[nn.Layer]) -> None:
    """Drop cached `to_static` programs that use `weights`, so that the next call traces again.

    `layers` are the layers around the weights, whose caches are found even after `gc.freeze()`.
    """
    ids = {id(weight) for weight in weights}
    methods = (method for layer in layers for method in (layer.forward, *vars(layer).values()))
    own = [method._program_cache for method in methods if is_instance_of(method, "StaticFunction")]
    # A model has no reference to a traced parent or function that calls it.
    for cache in (*own, *search_heap(translator.ProgramCache)):
        if any(
            id(tensor) in ids
            for program in cache.concrete_programs()
            for tensor in _program_tensors(program)
        ):
            cache.clear()
    # SOT keeps one cache for the process, and its guards look at neither hooks nor buffers.
    sot_executor.OpcodeExecutorCache().clear()
    sot_compiler.CompileSIRCache().clear()


def _program_tensors(program: Any) -> list[Tensor]:
    """Return the eager parameters and buffers that a cached `to_static` program uses."""
    # PIR gives (tensors, graph values); the old IR gives the tensors.
    found = program.parameters
    return found[0] if isinstance(found, tuple) else found


def declare_size(value: Any, axis: int, size: int) -> None:
    """Record the size of one axis of a traced value, if Paddle could not infer it."""
    if value.shape[axis] == -1:
        shape = list(value.shape)
        shape[axis] = size
        getattr(value, "desc", value).set_shape(shape)  # the old IR keeps shapes in `desc`
