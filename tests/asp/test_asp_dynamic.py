"""ASP's API on eager models."""

import copy
import gc
import weakref

import numpy as np
import paddle
import pytest
from helpers import (
    MLP,
    ROOT,
    assert_stored_zeros,
    batch,
    loss_of,
    mask_of,
    momentum,
    nm_reference,
    run_python,
    snapshot,
    tiles_of,
    train,
    values,
    warm_momentum,
)
from paddle import nn

import sparse_layers as sl
from sparse_layers import asp

pytestmark = [
    pytest.mark.usefixtures("fresh_asp"),
    pytest.mark.filterwarnings("error::UserWarning:test_asp"),
]


class Projection(nn.Layer):
    def __init__(self):
        super().__init__()
        self.matrix = self.create_parameter([8, 8])
        self.offset = self.create_parameter([1, 8], is_bias=True)
        self.inner = nn.Linear(8, 4)

    def forward(self, x):
        return self.inner(x @ self.matrix + self.offset)


def keep_first_rows(weight, m, n, mask_algo, name):
    mask = np.zeros_like(weight)
    mask[:2] = 1
    return 3 * weight * mask, mask


def test_masks_are_returned_by_generated_name_and_hold_in_training():
    model = MLP()
    optimizer = warm_momentum(model)
    expected = {s.weight.name: nm_reference(values(s.weight)) for s in model.children()}

    assert asp.decorate(asp.decorate(optimizer)) is optimizer
    masks = asp.prune_model(model)
    train(model, optimizer)

    assert list(masks) == ["linear_0.w_0", "linear_1.w_0"]
    for layer in model.children():
        name = layer.weight.name
        np.testing.assert_array_equal(masks[name], expected[name].astype("float32"), strict=True)
        assert ((values(layer.weight) != 0) == expected[name]).all()
    assert sl.report(model).ok


@pytest.mark.parametrize(("n", "m"), [(1, 4), (2, 4), (3, 4), (1, 2), (3, 8), (5, 8)])
@pytest.mark.parametrize("algorithm", ["mask_1d", "mask_2d_greedy", "mask_2d_best"])
def test_every_n_and_m_works_with_asps_meaning_of_n(algorithm, n, m):
    layer = nn.Linear(16, 24)

    asp.prune_model(layer, n, m, algorithm)

    tiles = tiles_of(values(layer.weight) != 0, m)
    assert (tiles.sum(axis=1) == (m - n if algorithm == "mask_1d" else n)).all()
    assert algorithm == "mask_1d" or (tiles.sum(axis=2) == n).all()
    assert sl.report(copy.deepcopy(layer)).ok


def test_only_linears_and_conv2ds_are_pruned_and_small_ones_get_ones():
    model = nn.LayerList(
        [nn.Conv2D(3, 8, 3), nn.Conv2D(8, 8, 3), nn.Conv1D(8, 8, 3), nn.Embedding(8, 8)]
    )

    masks = asp.prune_model(model)

    assert {k: v.mean() for k, v in masks.items()} == {"conv2d_0.w_0": 1, "conv2d_1.w_0": 0.5}
    assert "add_supported_layer" in sl.report(model).layers[2].reason
    assert [values(layer.weight).all() for layer in model] == [True, False, True, True]


def test_subclasses_and_custom_parameter_names_are_pruned():
    class Wide(nn.Linear):
        pass

    model = nn.Sequential(Wide(8, 8), nn.Linear(8, 8, weight_attr=paddle.ParamAttr("mine")))

    assert list(asp.prune_model(model)) == ["wide_0.w_0", "mine"]
    assert_stored_zeros(model)


@pytest.mark.parametrize("reparametrise", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_a_reparametrised_linear_is_pruned(reparametrise):
    layer = reparametrise(nn.Linear(8, 8))
    optimizer = asp.decorate(warm_momentum(layer))

    asp.prune_model(layer)
    train(layer, optimizer)

    effective = values(layer(paddle.eye(8)) - layer.bias)
    assert ((effective != 0).reshape(2, 4, 8).sum(axis=1) == 2).all()


def test_layers_that_quantization_has_wrapped_are_pruned():
    model = MLP()
    paddle.quantization.ImperativeQuantAware().quantize(model)
    optimizer = asp.decorate(warm_momentum(model))

    assert len(asp.prune_model(model)) == 2
    train(model, optimizer)

    assert_stored_zeros(model)


def test_bfloat16_weights_keep_their_values_through_a_step():
    layer = nn.Linear(8, 4, bias_attr=False)
    layer.to(dtype="bfloat16")
    optimizer = asp.decorate(paddle.optimizer.SGD(0.25, parameters=layer.parameters()))
    before = values(layer.weight)

    (mask,) = asp.prune_model(layer).values()
    layer.weight.astype("float32").sum().backward()
    optimizer.step()

    assert (mask == nm_reference(before)).all()
    np.testing.assert_allclose(values(layer.weight), (before - 0.25) * mask, atol=0.01)


def test_minimize_works_in_a_loop_under_either_keyword():
    model = MLP()
    optimizer = asp.decorate(warm_momentum(model))
    asp.prune_model(model)
    head = values(model.head.weight)

    for keyword in ["parameter_list", "parameters"] * 3:
        (loss := loss_of(model)).backward()
        _, updated = optimizer.minimize(loss, **{keyword: model.body.parameters()})
        optimizer.clear_grad()

    assert len(updated) == 2
    assert (values(model.head.weight) == head).all()
    assert_stored_zeros(model)


def test_model_fit_works():
    model = MLP()
    trainer = paddle.Model(model)
    trainer.prepare(asp.decorate(warm_momentum(model)), nn.MSELoss())
    asp.prune_model(model)

    trainer.fit(paddle.io.TensorDataset([batch(), paddle.ones([6, 4])]), verbose=0)

    assert_stored_zeros(model)


def test_parameter_groups_work():
    model = MLP()
    groups = [{"params": s.parameters(), "weight_decay": 0.1} for s in model.children()]
    optimizer = asp.decorate(paddle.optimizer.AdamW(0.01, parameters=groups))
    train(model, optimizer)

    asp.prune_model(model)
    train(model, optimizer)

    assert_stored_zeros(model)


def test_lbfgs_works():
    model = MLP()
    optimizer = asp.decorate(paddle.optimizer.LBFGS(max_iter=4, parameters=model.parameters()))
    asp.prune_model(model)
    before = float(loss_of(model))

    def closure():
        optimizer.clear_grad()
        (loss := loss_of(model)).backward()
        return loss

    optimizer.step(closure)

    assert float(loss_of(model)) < before
    assert_stored_zeros(model)


def test_pruning_may_come_before_decorate():
    model = MLP()
    optimizer = warm_momentum(model)

    asp.prune_model(model)
    train(model, asp.decorate(optimizer))

    assert_stored_zeros(model)


def test_a_deep_copy_stays_sparse():
    model = MLP()
    asp.decorate(momentum(model))
    asp.prune_model(model)

    twin = copy.deepcopy(model)
    train(twin, asp.decorate(momentum(twin)))

    assert_stored_zeros(twin)


def test_two_models_with_the_same_generated_names_are_independent():
    def pruned():
        with paddle.utils.unique_name.guard():
            model = MLP()
        return model, asp.decorate(warm_momentum(model)), asp.prune_model(model)

    pairs = [pruned(), pruned()]
    other = asp.prune_model(nn.Conv2D(4, 4, 1))

    assert list(other) == ["conv2d_0.w_0"]
    assert (pairs[0][2]["linear_0.w_0"] != pairs[1][2]["linear_0.w_0"]).any()
    for model, optimizer, masks in pairs:
        train(model, optimizer)
        assert ((values(model.body.weight) != 0) == masks["linear_0.w_0"]).all()


def test_a_deleted_model_is_freed():
    model = Projection()
    asp.add_supported_layer(model)
    optimizer = asp.decorate(momentum(model))
    asp.prune_model(model)
    train(model, optimizer)
    weight = weakref.ref(model.matrix)

    del model, optimizer
    gc.collect()

    assert weight() is None


def test_without_a_mask_the_zeros_are_written_and_free_to_change():
    model = MLP()
    keys, optimizer = list(model.state_dict()), asp.decorate(momentum(model))

    masks = asp.prune_model(model, with_mask=False)

    assert ((values(model.body.weight) != 0) == masks["linear_0.w_0"]).all()
    assert masks["linear_0.w_0"].mean() == 0.5
    assert list(model.state_dict()) == keys
    train(model, optimizer)
    assert values(model.body.weight).all()


@pytest.mark.parametrize(
    "names", ["linear_1", ["linear_1"], ("linear_1.w_0",), "1", "1.weight", iter(["[1]"])]
)
def test_an_exclusion_is_one_whole_name(names):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(12)))

    asp.set_excluded_layers(names)
    asp.prune_model(model)

    assert [i for i, layer in enumerate(model) if values(layer.weight).all()] == [1]


def test_exclusions_add_up_until_they_are_reset():
    model = nn.Sequential(MLP(), nn.Linear(4, 4, weight_attr="mine"), nn.Linear(4, 4))
    asp.set_excluded_layers([model[0].full_name()])
    asp.set_excluded_layers(["linear_2"])

    assert list(asp.prune_model(model)) == ["linear_3.w_0"]
    asp.reset_excluded_layers()
    assert len(asp.prune_model(model)) == 4


def test_an_exclusion_that_matches_nothing_is_refused():
    model = MLP()
    asp.set_excluded_layers(["linear_", "linear_0.b_0"])

    with pytest.raises(ValueError, match=r"\['linear_'\] match nothing"):
        asp.prune_model(model)
    assert values(model.body.weight).all()


def test_an_exclusion_may_belong_to_another_model():
    model, other = MLP(), nn.Sequential(("critic", nn.Linear(4, 4)))
    asp.set_excluded_layers(["critic", other.critic.full_name()])

    with pytest.warns(UserWarning, match="match another model") as caught:
        assert len(asp.prune_model(model)) == 2
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "name", [Projection, "instance", "projection", "projection_0", "projection_0.w_0"]
)
def test_an_added_layer_is_pruned_along_axis_0_and_its_bias_is_not(name):
    model = Projection()
    expected = nm_reference(values(model.matrix))

    asp.add_supported_layer(model if name == "instance" else name)
    masks = asp.prune_model(model)
    train(model, asp.decorate(momentum(model)))

    assert list(masks) == ["projection_0.w_0", "linear_0.w_0"]
    assert ((values(model.matrix) != 0) == expected).all()
    assert sl.report(model).ok


def test_an_added_convolution_is_pruned_along_its_inputs():
    layer = nn.Conv1D(8, 6, 3)
    expected = nm_reference(values(layer.weight), axis=1)

    asp.add_supported_layer(nn.Conv1D)
    asp.prune_model(layer)

    assert (mask_of(layer) == expected).all()


def test_a_pruning_function_sets_the_weight_and_the_mask_of_its_own_layer():
    model, calls = Projection(), []
    optimizer = asp.decorate(warm_momentum(model))
    before = values(model.matrix)
    asp.add_supported_layer(Projection, lambda *a: calls.append(a[1:]) or keep_first_rows(*a))

    masks = asp.prune_model(model, 1, 4, "mask_2d_best")

    assert calls == [(4, 1, asp.MaskAlgo.MASK_2D_BEST, "projection_0.w_0")]
    assert (values(model.matrix) == 3 * before * masks["projection_0.w_0"]).all()
    train(model, optimizer)
    assert values(model.matrix).any(axis=1).tolist() == [True] * 2 + [False] * 6
    assert sl.report(model).ok


def test_a_pruning_function_may_take_over_a_built_in_type_and_keep_everything():
    model = MLP()
    asp.add_supported_layer("linear", keep_first_rows)
    asp.add_supported_layer("linear_1", lambda weight, *_: (weight, np.ones_like(weight)))

    masks = asp.prune_model(model)

    assert [mask.mean() for mask in masks.values()] == [0.25, 1]
    assert sl.report(model).ok


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda w, *_: w, TypeError, r'"linear_1.w_0" must return \(weight, mask\)'),
        (lambda w, *_: (w.T, w), ValueError, r"weight of shape \[4, 16\]"),
        (lambda w, *_: (w, w * np.nan), ValueError, "mask that is not all finite"),
        (lambda w, *_: (w.fill(0), 1 / 0), ZeroDivisionError, "division"),
    ],
)
def test_a_bad_pruning_function_changes_nothing(function, error, message):
    model = MLP()
    before = snapshot(model)
    asp.add_supported_layer("linear_1", function)

    with pytest.raises(error, match=message):
        asp.prune_model(model)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: asp.prune_model(m, mask_algo="mask_3d"), ValueError, "mask_2d_best"),
        (lambda m: asp.prune_model(m, 4, 2), ValueError, "n=4, m=2"),
        (lambda m: asp.prune_model(m, 0, 4), ValueError, "prune nothing"),
        (lambda m: asp.prune_model(m, 4, 4), ValueError, "prune every weight"),
        (lambda m: asp.prune_model(m, 2, 32), ValueError, "(?s)prune nothing.*too short"),
        (lambda m: asp.prune_model(paddle.Model(m)), TypeError, "its .network"),
        (lambda m: asp.decorate(m), TypeError, "got MLP"),
        (lambda m: asp.decorate(paddle.optimizer.SGD), TypeError, "got a class"),
        (lambda m: asp.set_excluded_layers(["body", m.head]), TypeError, "strings, got Linear"),
        (lambda m: asp.set_excluded_layers(["body"], m), TypeError, "Program, got MLP"),
        (lambda m: asp.add_supported_layer(int), TypeError, "layer class or a name"),
        (lambda m: asp.add_supported_layer(m, "prune"), TypeError, "must be a function"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, error, message):
    model = MLP()
    before = snapshot(model)

    with pytest.raises(error, match=message):
        call(model)

    assert snapshot(model) == before
    assert len(asp.prune_model(model)) == 2


@pytest.mark.slow
def test_the_dynamic_example():
    printed = run_python(ROOT / "examples" / "asp_dynamic.py")

    assert printed.splitlines()[-4:] == [
        "conv2d_0.w_0: density 0.50, 2:4 True",
        "linear_0.w_0: density 1.00, 2:4 False",
        "linear_1.w_0: density 0.50, 2:4 True",
        "linear_2.w_0: density 0.50, 2:4 True",
    ]
