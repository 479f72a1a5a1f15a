"""A graph from a file or a live model can be rewritten, run as a layer and saved."""

import pickle
from dataclasses import replace

import numpy as np
import paddle
import pytest
from architectures import noise
from helpers import conv_reference, needs_paddle_3, values
from hypothesis import given
from hypothesis import strategies as st
from paddle import nn
from paddle.static import InputSpec
from program_helpers import assert_same, called, exported, served

import sparse_layers as sl
from sparse_layers._paddle.operators import Operator, Value
from sparse_layers.graph.files import find_program
from sparse_layers.graph.graph import Graph
from sparse_layers.graph.layers.assembling import as_layer
from sparse_layers.graph.reading import load_graph
from sparse_layers.tracing.saving import graph_of

SPECS, X = [InputSpec([None, 3, 5, 5], name="x")], noise(2, 3, 5, 5)


class Heads(nn.Layer):
    """Three heads of four channels, whose sizes are constants in the program."""

    def __init__(self):
        super().__init__()
        self.widen = nn.Conv2D(3, 12, 1, bias_attr=False)
        self.each = nn.Conv2D(12, 12, 3, groups=12, bias_attr=False)

    def forward(self, x):
        heads = self.each(self.widen(x)).reshape([-1, 3, 4, 9]).transpose([0, 1, 3, 2])
        return heads.flatten(2) * 2


def heads_reference(model, heads, order=(0, 1, 3, 2), factor=2):
    wide = conv_reference(X, values(model.widen.weight))
    kernels = values(model.each.weight)
    each = [conv_reference(wide[:, [c]], kernels[[c]]) for c in range(4 * heads)]
    split = np.concatenate(each, 1).reshape(2, heads, 4, 9).transpose(order)
    return (split.reshape(2, heads, -1) * factor).astype("float32")


@pytest.fixture(params=["live model", "file", "pdmodel"])
def model_and_graph(request, tmp_path):
    model = Heads()
    if request.param == "live model":
        return model, graph_of(model, SPECS)
    folder = exported(model, SPECS, tmp_path / "source", pdmodel=request.param == "pdmodel")
    return model, load_graph(find_program(folder))


def with_attributes(graph, kind, **attributes):
    op = next(op for op in graph.operators if op.kind.endswith(kind))
    return graph.rewritten(operators={op: [replace(op, attributes=op.attributes | attributes)]})


def test_a_head_is_cut_by_changing_tensors_shapes_and_constants(model_and_graph, tmp_path):
    model, whole = model_and_graph
    computed = [op.outputs[0] for op in whole.operators if len(op.outputs[0].shape) > 2]
    shapes = {v.key: Value(v.key, (-1, v.shape[1] * 2 // 3, *v.shape[2:])) for v in computed}

    graph = whole.rewritten(tensors={k: a[:8] for k, a in whole.tensors.items()}, values=shapes)
    graph = with_attributes(graph, "depthwise_conv2d", groups=8)
    layer = as_layer(with_attributes(graph, "reshape", shape=[-1, 2, 4, 9]))
    sl.export(layer, tmp_path / "cut" / "net")

    assert sorted(p.shape for p in layer.parameters()) == [[8, 1, 3, 3], [8, 3, 1, 1]]
    assert_same(called(layer, [X]), [heads_reference(model, 2)])
    assert_same(served(tmp_path / "cut", {"x": X}), [heads_reference(model, 2)])
    assert_same(called(as_layer(whole), [X]), [heads_reference(model, 3)])


def test_an_attribute_has_one_name_in_both_irs(model_and_graph):
    model, graph = model_and_graph

    graph = with_attributes(
        with_attributes(graph, "transpose", perm=[0, 1, 2, 3]), "scale", scale=5.0
    )

    assert_same(called(as_layer(graph), [X]), [heads_reference(model, 3, (0, 1, 2, 3), 5)])


@needs_paddle_3  # an earlier Paddle cannot pickle a parameter
def test_the_layer_of_a_graph_can_be_pickled(model_and_graph):
    model, graph = model_and_graph

    layer = pickle.loads(pickle.dumps(as_layer(graph)))

    assert_same(called(layer, [X]), [heads_reference(model, 3)])


class Doubled(nn.Layer):
    def forward(self, x):
        y = nn.functional.relu(x)
        return y + y + paddle.full([5], 3.0, "float32")


@pytest.mark.parametrize("pdmodel", [False, True])
def test_a_filled_constant_and_one_of_two_equal_operands_can_be_changed(tmp_path, pdmodel):
    graph = load_graph(find_program(exported(Doubled(), SPECS, tmp_path, pdmodel)))
    relu, add = (next(op for op in graph.operators if op.kind == kind) for kind in ("relu", "add"))

    changed = replace(add, inputs={**add.inputs, "y": relu.inputs["x"]})
    graph = with_attributes(graph.rewritten(operators={add: [changed]}), "full", value=7.0)

    assert_same(called(as_layer(graph), [X]), [np.maximum(X, 0) + X + 7])


@given(st.lists(st.lists(st.integers(0, 99), min_size=1, max_size=3), min_size=1), st.integers(0))
def test_pruning_keeps_exactly_what_the_output_depends_on(reads, end):
    sources = {n + 1: [r % (n + 1) for r in own] for n, own in enumerate(reads)}
    operators = [
        Operator("add", {"x": list(map(Value, own))}, [Value(key)], {})
        for key, own in sources.items()
    ]
    end %= len(reads) + 1
    links = np.eye(len(reads) + 1, dtype=bool)
    for key, own in sources.items():
        links[key, own] = True

    graph = Graph(operators, outputs=[Value(end)]).pruned()

    reached = np.flatnonzero(np.linalg.matrix_power(links, len(reads))[end])
    assert [op.outputs[0].key for op in graph.operators] == [key for key in reached if key]
