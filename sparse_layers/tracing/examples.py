"""Tracing a model on an example of its arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from itertools import chain, count
from typing import Any

import paddle
from paddle import nn, static

from .. import _paddle
from ..data.examples import arguments_of, as_tensors
from ..evaluation.running import call
from ..graph.graph import Graph
from ..graph.layers.loaded import LoadedProgram
from ..model.copies import inference_copy, unwrapped
from .input_specs import InputSpecs, named
from .probes import Feed, NoInput, Probe, probe_of
from .saving import graph_of


def trace_example(model: nn.Layer, example: Any) -> Probe:
    """Return a model's graph, run on `example`. That may hold `InputSpec`s in place of tensors.

    A model from `load_program` needs no example.

    Raises:
        ValueError: If the model fails on the example, or cannot be traced and run as a program.
    """
    is_loaded = isinstance(unwrapped(model), LoadedProgram)
    if example is None and not is_loaded:
        raise ValueError(
            "Channels finds the layers that share channels by tracing the model; pass example=, "
            "an input that the model is called with"
        )
    if has_values := is_real(example):
        with inference_copy(model) as copy:
            call(copy, example)  # whose error is plainer than the trace's
    try:
        graph = graph_of(model, None if is_loaded and has_values else specs_for(model, example))
        return probe_of(graph, feed_for(graph, model, example) if has_values else None)
    except NoInput as error:
        raise ValueError(f"give a real input as example=, since {error}") from error
    except ValueError as error:
        raise ValueError(
            f"channels can be removed only from a model that exports as a plain program: {error}"
        ) from error


def is_real(example: Any) -> bool:
    """Whether there is an example, and it holds values and no `InputSpec`."""
    leaves = paddle.utils.flatten(example)
    return example is not None and not any(isinstance(leaf, static.InputSpec) for leaf in leaves)


def specs_for(
    model: nn.Layer, example: Any, is_open: Callable[[str, int], bool] = lambda name, axis: False
) -> InputSpecs:
    """Return an example as named specs. `is_open` says which axes of which may have any size."""

    def opened(leaf: Any) -> Any:
        if not isinstance(leaf, static.InputSpec):
            return leaf
        shape = [-1 if is_open(leaf.name, axis) else size for axis, size in enumerate(leaf.shape)]
        return static.InputSpec(shape, leaf.dtype, leaf.name)

    return None if example is None else paddle.utils.map_structure(opened, _named(model, example))


def feed_for(graph: Graph, model: nn.Layer, example: Any) -> Feed:
    """Return an example's tensors by the names of a graph's inputs."""
    args, kwargs = arguments_of(as_tensors(example, model))
    leaves = zip(*map(paddle.utils.flatten, (_named(model, example), kwargs or list(args))))
    tensors = {spec.name: leaf for spec, leaf in leaves if _paddle.is_eager(leaf)}
    names = [spec.name for spec in graph.inputs]
    if tensors.keys() >= set(names):
        return {name: tensors[name] for name in names}
    if len(tensors) != len(names):
        raise ValueError(f"the example has {list(tensors)}, and the model takes {names}")
    return dict(zip(names, tensors.values()))


def positional_names(model: nn.Layer) -> list[str]:
    parameters = inspect.signature(unwrapped(model).forward).parameters.values()
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


def _named(model: nn.Layer, example: Any) -> Any:
    """Return an example's list or dict of arguments, with a named spec for each tensor."""
    given = as_tensors(example, model)
    own = positional_names(model)
    if isinstance(given, Mapping):  # in forward's order, so that a call by position fits too
        return named({**{name: given[name] for name in own if name in given}, **given}, "")
    return list(map(named, arguments_of(given)[0], chain(own, map("input_{}".format, count()))))
