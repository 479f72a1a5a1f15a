"""Reading the weights of a program, with the axes that its operators reduce over."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ..._utils.arrays import Array, dtype_of, is_quantised, is_weight, support_of
from ...graph.graph import Graph
from ...graph.weights import weights_of
from ...model.layer_types import why_convolution_dense
from ...patterns.layout import Layout
from ..kernels import packing
from .stored import StoredWeight


def stored_weights(graph: Graph) -> list[StoredWeight]:
    """List the weights of a saved program's graph in order of use."""
    keys = {key: stored.name for key, stored in graph.stored.items()}
    tensors, found = graph.tensors, []
    weights = weights_of(graph, {name: array.shape for name, array in tensors.items()})
    read = (value.key for operator in graph.operators for value in operator.operands())
    for name in dict.fromkeys(
        [*(k for k in read if isinstance(k, str) and k in weights), *weights]
    ):
        array, weight, names = tensors[name], weights[name], (keys.get(name, name), name)
        load, is_matrix = partial(tensors.__getitem__, name), sum(n > 1 for n in array.shape) > 1
        if packed := kernel_weight(names, array):
            found.append(packed)
        elif weight.uses and (is_weight(array) or (weight.layouts and array.size)):
            stored = StoredWeight.of(names, load, weight.layouts, weight.why_dense_by_default())
            found.append(_with_mask(stored, tensors[weight.mask]) if weight.mask else stored)
        elif is_matrix and is_quantised(array):
            why = "it is quantised for an operator that inspect does not know"
            sizes = array.shape, dtype_of(array), array.nbytes
            found.append(StoredWeight.unreadable(names, *sizes, why))
        elif is_matrix and is_weight(array):
            reason = "no product or convolution reads it directly"
            found.append(StoredWeight.of(names, load, (), reason))
    return found


def kernel_weight(names: tuple[str, ...], array: Array) -> StoredWeight | None:
    """Unpack the weight in `array` if `accelerate` packed it, and otherwise return None."""
    if not packing.is_packed(array):
        return None
    matrices, groups = packing.unpack(array)
    support = matrices != 0
    stacked, outputs, inputs = support.shape
    shape = (groups * outputs, inputs, stacked // groups)
    layout = Layout(shape, (1, stacked, outputs, inputs), (0, 1, 2, 3), (stacked, outputs, inputs))
    note = "packed for the sparse CPU kernels"
    if is_quantised(matrices):  # some of whose zeros come from rounding
        note += f", which skip {packing.share_of_zero_quads(matrices):.0%}"
    spared = why_convolution_dense(layout, groups) if stacked > 1 else None
    return StoredWeight(
        names, shape, dtype_of(matrices), array.nbytes, lambda: support, (layout,), spared, note
    )


def _with_mask(weight: StoredWeight, mask: Array) -> StoredWeight:
    """Return a copy of `weight` whose non-zeros and size include its run-time mask."""

    def support() -> Array:
        return weight.support() & support_of(mask)

    note = "masked at run time; export removes the mask"
    return replace(weight, bytes=weight.bytes + mask.nbytes, support=support, note=note)
