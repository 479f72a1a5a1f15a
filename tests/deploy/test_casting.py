"""`load(..., cast=True)` between float types."""

import itertools

import numpy as np
import paddle
import pytest
from helpers import MLP, mask_of, snapshot, values
from hypothesis import given
from hypothesis import strategies as st

import sparse_layers as sl
from sparse_layers._utils.arrays import FLOAT_TYPES, cast_floats

PRECISION = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-24, "float64": 0}


def model_in(dtype):
    model = MLP()
    model.to(dtype=dtype)
    return model


@pytest.mark.parametrize(("stored", "wanted"), list(itertools.permutations(FLOAT_TYPES, 2)))
def test_values_are_rounded_and_masks_are_kept(tmp_path, stored, wanted):
    source, path = sl.sparsify(model_in(stored), exclude="head"), tmp_path / "net.safetensors"
    sl.save(source, path)
    with pytest.raises(ValueError, match="cast=True"):
        sl.load(model_in(wanted), path)

    model = sl.load(model_in(wanted), path, cast=True)

    np.testing.assert_array_equal(mask_of(model.body), mask_of(source.body))
    for own, original in zip(model.parameters(), source.parameters()):
        assert own.dtype == getattr(paddle, wanted)
        np.testing.assert_allclose(values(own), values(original), PRECISION[wanted], atol=1e-7)


def test_a_value_that_would_overflow_leaves_the_model_alone(tmp_path):
    source, model = sl.sparsify(MLP()), model_in("float16")
    source.head.bias.set_value(np.full(4, 1e6, "float32"))
    sl.save(source, tmp_path / "net.safetensors")
    before = snapshot(model)

    with pytest.raises(ValueError, match=r'"head\.bias" holds values too large for float16'):
        sl.load(model, tmp_path / "net.safetensors", cast=True)

    assert snapshot(model) == before


@given(st.floats(-(2.0**100), 2.0**100, width=32))
def test_bfloat16_is_the_nearest_value(value):
    (bits,) = cast_floats(np.array([value], "float32"), "bfloat16").astype("int64")

    around = (np.array([bits, max(bits - 1, bits & 0x8000), bits + 1], "uint32") << 16).view("f4")
    distances = np.abs(around.astype("float64") - value)
    assert distances[0] == distances.min()
