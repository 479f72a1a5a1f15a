"""`shrink`: a copy of a model without the channels that cannot reach its outputs."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import paddle
from paddle import nn

from .. import _paddle
from .._utils.arrays import Array
from .._utils.tensors import to_array
from .._utils.warnings import warn
from ..data.examples import arguments_of, is_tensor_or_array
from ..evaluation.running import call
from ..graph.graph import Graph
from ..graph.layers.assembling import as_layer
from ..graph.layers.constants import Constant, constants_of
from ..graph.layers.loaded import LoadedProgram, Source
from ..model.copies import inference_copy, unwrapped
from ..model.layer_types import FROM_JIT_LOAD, has_packed_layers
from ..model.masking import check_before_shipping
from ..model.weights import list_layers, list_weights
from ..tracing.examples import feed_for, positional_names, specs_for, trace_example
from ..tracing.input_specs import InputSpecs
from ..tracing.probes import Feed, NoInput, made_up_feeds, probe_of, run_graph, with_outputs
from ..tracing.saving import graph_of
from .cutting import cut
from .dead import dead_units
from .signs import has_channel_masks, shows_dead_channels
from .sizes import Preview, kept_places, preview_of
from .units import Units

# Of the norm. A shorter sum rounds differently.
_TOLERANCES = {paddle.float16: 2e-2, paddle.bfloat16: 1e-1}
_TOLERANCE = 1e-3


def shrink(model: nn.Layer, input_spec: InputSpecs = None, *, example: Any = None) -> LoadedProgram:
    """Return a copy for inference without the channels that cannot reach the outputs.

    The copy gives the same results from smaller dense layers. Dead channels are found from the
    zeros, so the model needs no masks. It is checked against the model, which is not changed.

    Args:
        model: A model that `export` can save as a program that `load_program` opens.
        input_spec: As for `export`; sizes that it leaves open stay open. A model from
            `load_program` needs none.
        example: What the model is called with. Without `input_spec`, every size that no weight
            fixes stays open. Give one too if the model fails on made-up inputs.

    Returns:
        A layer like one from `load_program`, with the model's names for its layers and its batch
        norms folded in. Several outputs come as a list, or with `example` as the model gives them.

    Raises:
        TypeError: For an argument of the wrong kind.
        ValueError: If the model is short of its schedule's target, or cannot be traced and run.
        RuntimeError: If the copy's results would differ.

    Example:
        >>> small = shrink(sparsify(model, Channels(0.3), example=x), example=x)
    """
    check_before_shipping(list_weights(list_layers(model)))
    if _paddle.is_from_jit_load(model):
        raise ValueError(FROM_JIT_LOAD)
    if has_packed_layers(model):
        raise ValueError("a copy from accelerate has no weights to shrink; pass the original model")
    small, has_shrunk = _shrunk(model, input_spec, example, pdmodel=False)
    if not has_shrunk:
        warn("no channel is dead, so the copy is as large as the model; prune it with Channels")
    return small


def shrunk_for_shipping(
    model: nn.Layer, input_spec: InputSpecs = None, example: Any = None, pdmodel: bool = False
) -> LoadedProgram | None:
    """Return the shrunk model, or None if it shows no dead channels.

    Raises:
        ValueError: If a model with `Channels` masks cannot be shrunk. Any other gives a warning.
    """
    if has_packed_layers(model) or not shows_dead_channels(model):
        return None
    try:
        small, has_shrunk = _shrunk(model, input_spec, example, pdmodel)
    except (ValueError, RuntimeError) as error:
        remedy = "pass the copy from shrink(model, input_spec), or " * (input_spec is None)
        problem = "the model's dead channels could not be removed"
        if has_channel_masks(model):
            raise ValueError(f"{problem}; {remedy}pass shrink=False. The cause: {error}") from error
        warn(f"{problem}, so it keeps its full size, as with shrink=False. The cause: {error}")
        return None
    return small if has_shrunk else None


def preview(model: nn.Layer, example: Any) -> Preview:
    """Return what shrinking would leave of a model, for an input like `example`."""
    units = Units(trace_example(model, example))
    return preview_of(units, dead_units(units).removed)


def _shrunk(
    model: nn.Layer, input_spec: InputSpecs, example: Any, pdmodel: bool
) -> tuple[LoadedProgram, bool]:
    """Return the copy, and whether it has lost any channel."""
    is_loaded = isinstance(unwrapped(model), LoadedProgram)
    if input_spec is None and not is_loaded:
        if example is None:
            raise TypeError("shrink traces the model, so it needs input_spec or example=")
        *wider, input_spec = _open_specs(model, example)
        for specs in wider:
            with suppress(ValueError):
                return _shrunk(model, specs, example, pdmodel)
    with inference_copy(model) as copy, _paddle.without_tf32():
        outputs = None if example is None else call(copy, example)
        graph = graph_of(copy, input_spec, pdmodel)
        try:
            feed = None if example is None else feed_for(graph, model, example)
            units = Units(probe_of(graph, feed))
        except NoInput as error:
            raise ValueError(f"pass a real input as shrink's example=, since {error}") from error
        removal = dead_units(units)
        smaller = cut(units, removal)
        _check_same_results(units, removal.removed, smaller)
        small = as_layer(smaller)
    small.eval()
    small.source = unwrapped(model).source if is_loaded else _source(model, small, example)
    if example is not None:
        small.return_like(outputs)
    return small, bool(removal.removed.any())


def _open_specs(model: nn.Layer, example: Any) -> list[InputSpecs]:
    """Return specs for an example that leave open every size that no stored tensor fixes.

    Others follow that also fix what a computed constant does, for a model that needs them to trace.
    """
    args, kwargs = arguments_of(example)
    if not all(each is None or is_tensor_or_array(each) for each in (*args, *kwargs.values())):
        raise ValueError("an example with other arguments than tensors needs an input_spec too")
    units = Units(trace_example(model, example))
    stored, constants = units.probe.graph.stored.keys(), units.probe.constants.keys()
    first, second = (
        specs_for(model, example, partial(_is_open, units, keys))
        for keys in (stored & constants, constants)
    )
    return [first] if repr(first) == repr(second) else [first, second]


def _is_open(units: Units, keys: Iterable[Hashable], name: str, axis: int) -> bool:
    return not units.is_sized_by(keys, (name, axis))


def _source(model: nn.Layer, small: LoadedProgram, example: Any) -> Source:
    arguments, names = positional_names(model), {spec.name for spec in small.inputs}
    if not names <= set(arguments):
        return Source()
    args, kwargs = ((), {}) if example is None else arguments_of(example)
    given = {**dict(zip(arguments, args)), **kwargs}
    unused = (k for k in given if k not in names and is_tensor_or_array(given[k]))
    return Source(tuple(arguments), tuple(unused))


def _check_same_results(units: Units, removed: Array, smaller: Graph) -> None:
    """Raise RuntimeError unless each whole value that comes from a cut one is as it was.

    All later values then are too. The outputs would be a worse test, since rounding can reorder
    detections. If the graph has open sizes, it is checked at a second size.
    """

    def is_cut(value: Any) -> bool:
        return bool(kept_places(units, value.key, removed))

    source = units.probe
    borders = {
        value.key: op.kind
        for op in units.ties
        for value in op.outputs
        if any(map(is_cut, op.operands()))
        and not is_cut(value)
        and value.key not in source.integers
    }
    if not borders:
        return
    old, new = (with_outputs(graph, list(borders)) for graph in (source.graph, smaller))
    new_constants = constants_of(new)
    for feed, expected in islice(_runs(old, source.constants, source.feed), 2):
        try:
            actual = _outputs(new, new_constants, feed)
        except ValueError as error:
            raise RuntimeError(f"the shrunk model does not run. {error}") from error
        for key, kind in borders.items():
            if not _are_close(actual[key], expected[key]):
                raise RuntimeError(f'the shrunk model would give other results, after a "{kind}"')


def _runs(
    graph: Graph, constants: Mapping[Hashable, Constant], first: Feed
) -> Iterator[tuple[Feed, dict[Hashable, Any]]]:
    """Yield a graph's outputs on one input, and on made-up ones of other sizes that it takes."""
    yield first, _outputs(graph, constants, first)
    for feed in made_up_feeds(graph):
        if any(feed[name].shape != first[name].shape for name in feed):
            try:
                yield feed, _outputs(graph, constants, feed)
            except ValueError:
                continue


def _outputs(
    graph: Graph, constants: Mapping[Hashable, Constant], feed: Feed
) -> dict[Hashable, Any]:
    wanted = {value.key for value in graph.outputs}
    return {key: tensor for key, tensor in run_graph(graph, constants, feed) if key in wanted}


def _are_close(actual: paddle.Tensor, expected: paddle.Tensor) -> bool:
    new, old = (to_array(each).astype(np.float64) for each in (actual, expected))
    if new.shape != old.shape:
        return False
    change, size = (np.linalg.norm(each[np.isfinite(old)]) for each in (new - old, old))
    return bool(change <= _TOLERANCES.get(expected.dtype, _TOLERANCE) * size + 1e-12)
