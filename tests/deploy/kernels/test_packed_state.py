"""Casting a copy from `accelerate`, and loading a state dict into it."""

import copy

import numpy as np
import paddle
import pytest
from helpers import assert_matches, batch, snapshot, values
from paddle import nn

import sparse_layers as sl

pytestmark = pytest.mark.usefixtures("kernels_win")


def pruned(seed=0, sparsity=0.5, width=32):
    paddle.seed(seed)
    layers = nn.LayerNorm(8), nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 8, bias_attr=False)
    return sl.sparsify(nn.Sequential(*layers), sl.Block(sparsity, (1, 4)))


def accelerated(*args, precision="int8", **options):
    return sl.accelerate(pruned(*args, **options), batch(), precision=precision)


@pytest.mark.parametrize("wrap", [lambda fast: fast, nn.Sequential, copy.deepcopy])
@pytest.mark.parametrize(
    ("cast", "dtype"), [("to", "float32"), ("to", "float64"), ("astype", "float32")]
)
def test_a_cast_copy_computes_the_same_in_its_new_type(cast, dtype, wrap):
    fast = wrap(accelerated(precision="float32"))

    getattr(fast, cast)(dtype=dtype).to(device="cpu")

    output = fast(batch().astype(dtype))
    assert values(output).dtype == dtype
    assert_matches(output, pruned()(batch()))
    assert sl.report(fast).ok


def test_a_cast_to_half_precision_and_back_keeps_the_weights():
    fast = accelerated()
    expected = values(fast(batch()))

    fast.to(dtype="float16").to(device="cpu").to(dtype="float32")

    assert_matches(fast(batch()), expected)


@pytest.mark.parametrize("wrap", [lambda fast: fast, nn.Sequential, paddle.jit.to_static])
def test_another_copys_state_is_loaded_whatever_its_zeros(wrap, tmp_path):
    fast, other = wrap(accelerated()), wrap(accelerated(1, 0.75, precision="float32"))
    fast(batch())
    paddle.save(other.state_dict(), str(tmp_path / "other.pdparams"))

    missing, unexpected = fast.set_state_dict(paddle.load(str(tmp_path / "other.pdparams")))

    assert missing == unexpected == []
    assert_matches(fast(batch()), pruned(1, 0.75)(batch()))
    found = sl.report(fast)
    assert {(layer.sparsity, layer.precision) for layer in found.layers} == {(0.75, "float32")}
    assert found.output_error is None


def damaged():
    state = {key: values(value) for key, value in accelerated(1).state_dict().items()}
    state["3.weight_packed"][-9] ^= 1
    return state


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        (lambda: pruned(1).state_dict(), '"1.weight" is dense'),
        (lambda: accelerated(1, width=16).state_dict(), "another shape"),
        (lambda: {"0.weight_packed": np.zeros(8, "uint8")}, "the layer here is dense"),
        (damaged, '"3.weight_packed" is damaged'),
    ],
)
def test_a_state_that_cannot_be_loaded_whole_is_refused(state, cause):
    fast = accelerated()
    before = snapshot(fast)

    with pytest.raises(ValueError, match=f"(?s)call accelerate again.*{cause}"):
        fast.set_state_dict(state())

    assert snapshot(fast) == before


def test_a_state_by_generated_names_is_loaded_whole_or_refused():
    fast = accelerated()

    def by_name(model):
        return {tensor.name: tensor for tensor in model.state_dict().values()}

    assert fast.set_state_dict(by_name(fast), use_structured_name=False) == ([], [])
    with pytest.raises(ValueError, match="generated name"):
        fast.set_state_dict(by_name(pruned(1)), use_structured_name=False)


def test_paddles_model_class_loads_what_it_saved(tmp_path):
    fast = accelerated()
    expected = values(fast(batch()))

    paddle.Model(fast).save(str(tmp_path / "net"))
    paddle.Model(fast).load(str(tmp_path / "net"), reset_optimizer=True)

    assert_matches(fast(batch()), expected)
