import numpy as np
import paddle
import pytest
from helpers import (
    assert_close,
    assert_stored_zeros,
    batch,
    mask_of,
    momentum,
    nm_reference,
    snapshot,
    sparse_layers_in,
    train,
    values,
    write_behind_masks,
)
from paddle import nn

import sparse_layers as sl


def reasons(model):
    return {(entry.name, entry.weight): entry.reason for entry in sl.report(model).layers}


def assert_forward_is_masked(model, *inputs):
    expected = values(model(*inputs))
    write_behind_masks(model)
    assert_close(model(*inputs), expected)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_convolutions_group_along_input_channels(dims, transposed, channels_last, groups):
    cls = getattr(nn, f"Conv{dims}D" + "Transpose" * transposed)
    space = ["L", "HW", "DHW"][dims - 1]
    data_format = f"N{space}C" if channels_last else f"NC{space}"
    # Six inputs in each group, so that a group of four must not run on into the next.
    layer = cls(6 * groups, 10, 2, groups=groups, data_format=data_format)
    dense = values(layer.weight)

    sl.sparsify(layer)

    if transposed:
        expected = np.concatenate([nm_reference(part, axis=0) for part in np.split(dense, groups)])
    else:
        expected = nm_reference(dense, axis=1)
    np.testing.assert_array_equal(values(layer.weight), dense * expected)
    sides = [4] * dims
    shape = [2, *sides, 6 * groups] if channels_last else [2, 6 * groups, *sides]
    assert_forward_is_masked(layer, paddle.randn(shape))


def test_transposable_tiles_stay_within_a_convolution_group():
    layer = sl.sparsify(nn.Conv2D(8, 12, 1, groups=2), sl.NM(2, 4, transposable=True))

    for group in mask_of(layer).reshape(2, 6, 4):
        assert group[:4].sum(axis=0).tolist() == [2, 2, 2, 2]


def test_subclasses_and_custom_parameter_names_are_pruned():
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    layer = sl.sparsify(Scaled(8, 4, weight_attr=paddle.ParamAttr(name="my_own_name")))

    assert type(layer) is Scaled
    assert_stored_zeros(layer)
    assert_forward_is_masked(layer, batch())


def test_every_projection_of_a_transformer_is_pruned():
    model = sl.sparsify(nn.Transformer(8, 2, 1, 1, 16, dropout=0))
    x = paddle.randn([2, 3, 8])

    assert len(sparse_layers_in(model)) == 6 + 10
    assert_stored_zeros(model)
    assert_forward_is_masked(model, x, x)


@pytest.mark.parametrize("transposed", [False, True])
def test_fused_linear_follows_its_storage_order(transposed):
    layer = paddle.incubate.nn.FusedLinear(8, 12, transpose_weight=transposed)
    expected = nm_reference(values(layer.weight), axis=int(transposed))

    np.testing.assert_array_equal(mask_of(sl.sparsify(layer)), expected)


@pytest.mark.skipif(not hasattr(getattr(paddle, "compat", None), "nn"), reason="new in Paddle 3.3")
def test_torch_style_linear_follows_its_storage_order():
    layer = paddle.compat.nn.Linear(8, 12)
    expected = nm_reference(values(layer.weight), axis=1)

    np.testing.assert_array_equal(mask_of(sl.sparsify(layer)), expected)


def test_each_weight_left_dense_has_its_reason():
    model = nn.LayerDict(
        {
            "fc": nn.Linear(8, 8),
            "short": nn.Linear(3, 8),
            "stem": nn.Conv2D(3, 8, 3),
            "depthwise": nn.Conv2D(8, 8, 3, groups=8),
            "table": nn.Embedding(8, 8),
            "rnn": nn.LSTM(8, 8),
            "normed": nn.utils.weight_norm(nn.Linear(8, 8)),
            "spectral": nn.utils.spectral_norm(nn.Linear(8, 8)),
            "bilinear": nn.Bilinear(4, 4, 4),
        }
    )

    found = reasons(sl.sparsify(model))

    assert found["fc", "weight"] is None
    assert "3 is too short for 2:4" in found["short", "weight"]
    assert "too short" in found["stem", "weight"]
    assert "too short" in found["depthwise", "weight"]
    assert "embedding" in found["table", "weight"]
    assert "recurrent" in found["rnn", "weight_hh_l0"]
    assert "weight_norm" in found["normed", "weight_v"]
    assert "spectral_norm" in found["spectral", "weight_orig"]
    assert "register_layer" in found["bilinear", "weight"]
    assert len(found) == sum(p.ndim > 1 for p in model.parameters())
    assert sparse_layers_in(model) == [model["fc"]]


def spared_by_default():
    model = nn.LayerDict(
        {
            "fc": nn.Linear(8, 8),
            "stem": nn.Conv2D(3, 8, 3),
            "depthwise": nn.Conv2D(8, 8, 3, groups=8),
            "table": nn.Embedding(8, 8),
            "head": nn.Linear(8, 8),
        }
    )
    model["head"].weight = model["table"].weight
    return model


def test_fragile_layers_are_spared_by_default():
    model = sl.sparsify(spared_by_default(), 0.5)

    found = reasons(model)
    assert "fewer than 4 input channels" in found["stem", "weight"]
    assert "depthwise" in found["depthwise", "weight"]
    assert "tied to an embedding" in found["head", "weight"]
    assert sparse_layers_in(model) == [model["fc"]]


def test_force_prunes_fragile_layers_and_masks_a_tied_lookup():
    model = sl.sparsify(spared_by_default(), 0.5, force=[nn.Conv2D, "head"])

    assert len(sparse_layers_in(model)) == 5
    assert_stored_zeros(model)
    assert_forward_is_masked(model["table"], paddle.arange(8))


def shared_pair():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    model[2].weight = model[0].weight
    return model


def test_a_shared_weight_has_one_mask_and_one_report_entry():
    model = shared_pair()
    train(model, sl.decorate(momentum(sl.sparsify(model))))

    assert model[0].weight_mask is model[2].weight_mask
    assert [entry.shared_with for entry in sl.report(model).layers] == [("2.weight",)]
    assert_stored_zeros(model)
    assert_forward_is_masked(model[2], batch())


def test_excluding_one_owner_spares_a_shared_weight():
    model = nn.Sequential(shared_pair(), nn.Linear(8, 8))

    assert sparse_layers_in(sl.sparsify(model, exclude="0.2")) == [model[1]]


def test_a_shared_weight_stays_masked_until_its_last_owner_is_finalized():
    model = sl.sparsify(shared_pair())

    sl.finalize(model[0])
    train(model, momentum(model))
    assert_stored_zeros(model[2])

    sl.finalize(model[2])
    train(model, momentum(model))
    assert values(model[2].weight).all()


def test_a_weight_shared_along_two_axes_takes_only_unstructured_patterns():
    model = nn.Sequential(nn.Conv2D(8, 8, 3), nn.Conv2DTranspose(8, 8, 3))
    model[1].weight = model[0].weight

    with pytest.raises(ValueError, match="different axes"):
        sl.sparsify(model)
    assert_stored_zeros(sl.sparsify(model, 0.5))


def test_integer_and_lazy_weights_are_reported():
    with paddle.LazyGuard():
        lazy = nn.Linear(8, 8)
    quantized = nn.Linear(8, 8)
    quantized.to(dtype="int8")

    found = reasons(sl.sparsify(nn.Sequential(lazy, quantized, nn.Linear(8, 8))))

    assert "not initialised" in found["0", "weight"]
    assert "floating-point" in found["1", "weight"]


def new_gate_class():
    class Gate(nn.Layer):
        def __init__(self):
            super().__init__()
            self.weight = self.create_parameter([12, 8])
            self.experts = self.create_parameter([2, 12, 4])

        def forward(self, x):
            return paddle.matmul(paddle.matmul(x, self.weight, transpose_y=True), self.experts)

    return Gate


def test_a_registered_type_and_its_subclasses_are_pruned_along_their_axes():
    gate = new_gate_class()
    sl.register_layer(gate, weights={"weight": -1, "experts": 1})
    layer = type("Child", (gate,), {})()
    weight, experts = values(layer.weight), values(layer.experts)

    sl.sparsify(layer)

    np.testing.assert_array_equal(mask_of(layer), nm_reference(weight, axis=1))
    np.testing.assert_array_equal(values(layer.experts_mask), nm_reference(experts, axis=1))
    assert_forward_is_masked(layer, batch())


def test_a_recurrent_cell_works_once_registered():
    class Cell(nn.GRUCell):
        pass

    sl.register_layer(Cell, weights={"weight_ih": 1, "weight_hh": 1})
    model = sl.sparsify(nn.RNN(Cell(8, 4)))
    optimizer = sl.decorate(momentum(model))

    model(paddle.randn([2, 3, 8]))[0].sum().backward()
    optimizer.step()

    assert (values(model.cell.weight_hh) != 0).sum(axis=1).tolist() == [2] * 12


@pytest.mark.parametrize(
    ("weights", "message"),
    [({"wieght": 0}, 'no parameter "wieght"'), ({"weight": 2}, "axis 2 does not exist")],
)
def test_a_wrong_registration_names_the_layer_and_changes_nothing(weights, message):
    gate = new_gate_class()
    sl.register_layer(gate, weights=weights)
    model = nn.Sequential(nn.Linear(8, 8), gate())
    before = snapshot(model)

    with pytest.raises(ValueError, match=f'layer "1" .*{message}'):
        sl.sparsify(model)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("cls", "weights", "message"),
    [
        (dict, {"weight": 0}, "subclass of paddle.nn.Layer"),
        (nn.Bilinear, ["weight"], "map names to axes"),
        (nn.Bilinear, {"weight": "first"}, "whole number"),
        (nn.Bilinear, {}, "must name parameters"),
        (nn.Bilinear, {"child.weight": 0}, "Bilinear itself"),
    ],
)
def test_register_layer_refuses_bad_arguments(cls, weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sl.register_layer(cls, weights)


def test_a_weight_with_row_gradients_stays_dense_even_if_forced():
    model = nn.Sequential(nn.Embedding(8, 8, sparse=True), nn.Linear(8, 8))
    model[1].weight = model[0].weight

    with pytest.raises(ValueError, match="sparse=True"):
        sl.sparsify(model, force="*")
