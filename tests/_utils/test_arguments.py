"""Values as people type them, or as YAML gives them, mean what the clean ones do."""

import copy

import numpy as np
import pytest
from helpers import (
    MLP,
    batch,
    snapshot,
)
from paddle import nn

import sparse_layers as sl


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("0.9", 0.9),
        (" 90% ", 0.9),
        ("90 %", 0.9),
        ("\uff19\uff10\uff05", 0.9),
        ("7e-1", 0.7),
        ("2\uff1a4", "2:4"),
        (" 1 : 4\n", "1:4"),
    ],
)
def test_a_typed_pattern_gives_the_same_model(typed, clean):
    model = MLP()
    assert snapshot(sl.sparsify(copy.deepcopy(model), typed)) == snapshot(sl.sparsify(model, clean))


def test_typed_arguments_give_equal_values():
    assert sl.Gradual(begin="0", end=0.75 * 1000, every="1e1") == sl.Gradual(
        begin=0, end=750, every=10
    )
    assert sl.Gradual(begin=0, end=0.07 * 100, every=np.float32(1)).end == 7
    assert repr(sl.SRSTE(until=100.0, decay="2e-4")) == "SRSTE(until=100, decay=0.0002)"
    assert sl.RigL(until="9", every=2, fraction="30%") == sl.RigL(until=9, every=2)
    assert sl.NM("2", 4.0, transposable="True") == sl.NM(2, 4, transposable=True)
    assert sl.Block("7%", ["1", 4.0]) == sl.Block(0.07, (1, 4))
    assert sl.Unstructured(0.5, allocation=" Global") == sl.Unstructured(0.5, allocation="global")


def test_typed_names_select_layers_and_methods():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))

    sl.sparsify(model, {0: "2:4", " 2 ": 0.75}, method="Wanda", data=[batch()])

    assert [layer.sparsity for layer in sl.report(model).layers] == [0.5, 0, 0.75]


@pytest.mark.parametrize(
    ("number", "text"), [(124, "2:4"), (64, "1:4"), (248, "4:8"), (992, "16:32")]
)
def test_yamls_base_60_is_explained(number, text):
    with pytest.raises(ValueError, match=f"YAML reads an unquoted {text} as {number}"):
        sl.sparsify(MLP(), number)


@pytest.mark.parametrize("end", [712.5, "712.5", "75%", "nan", float("inf"), "soon", True, None])
def test_a_step_that_is_not_whole_is_refused(end):
    with pytest.raises(TypeError, match="end must be a whole number"):
        sl.Gradual(begin=0, end=end, every=1)
