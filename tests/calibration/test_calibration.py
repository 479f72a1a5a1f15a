import copy
import gc
import io
import sys
import threading

import numpy as np
import paddle
import pytest
from helpers import (
    MLP,
    ReadsChildWeight,
    assert_stored_zeros,
    batch,
    mask_of,
    nm_reference,
    small_cnn,
    small_transformer,
    snapshot,
    values,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle import nn

import sparse_layers as sl
from sparse_layers._utils import progress
from sparse_layers.calibration import calibrating, moments

METHODS = ["wanda", "sparsegpt", "admm", "kfac"]


def correlated(*shape, axis=-1, seed=0):
    """Inputs whose channels differ in size and can stand in for each other, as real ones do."""
    rng = np.random.default_rng(seed)
    width = shape[axis]
    mixing = rng.normal(size=(width, width)) * 0.7 ** np.arange(width)[:, None] + 0.05 * np.eye(
        width
    )
    mixed = np.moveaxis(rng.normal(size=shape), axis, -1) @ mixing + 0.3
    return np.ascontiguousarray(np.moveaxis(mixed, -1, axis), "float32")


def change(model, dense, x):
    model.eval(), dense.eval()
    new, old = (values(side(paddle.to_tensor(x))) for side in (model, dense))
    return np.linalg.norm(new - old) / np.linalg.norm(old)


def pruned(model, *arguments, **options):
    return sl.sparsify(copy.deepcopy(model), *arguments, **options)


def notes(model):
    return [layer.calibration_note for layer in sl.report(model).layers]


def test_wanda_matches_its_formula():
    layer, x = nn.Linear(16, 8), correlated(200, 16)
    scores = np.abs(values(layer.weight)) * np.linalg.norm(x, axis=0)[:, None]

    grouped, by_row = (
        pruned(layer, p, data=[x[:70], x[70:]], method="wanda") for p in ("2:4", 0.75)
    )

    np.testing.assert_array_equal(mask_of(grouped), nm_reference(scores))
    np.testing.assert_array_equal(mask_of(by_row), nm_reference(scores, 4, 16))
    np.testing.assert_array_equal(values(grouped.weight), values(layer.weight) * mask_of(grouped))


def test_sparsegpt_matches_the_optimal_brain_surgeon_column_by_column():
    layer = nn.Linear(150, 3)
    x = np.random.normal(size=(400, 150)).cumsum(axis=1).astype("float32") / 10
    weight, hessian = values(layer.weight).T.astype("float64"), x.T.astype("float64") @ x
    hessian += 0.01 * np.diag(hessian).mean() * np.eye(150)
    inverses = [np.linalg.inv(hessian[j:, j:])[0] for j in range(150)]
    for j in range(150):
        if j % 4 == 0:
            mask = nm_reference(
                weight[:, j : j + 4] ** 2 / [i[0] for i in inverses[j : j + 4]], axis=1
            )
        weight[:, j:] -= np.outer(weight[:, j] * ~mask[:, j % 4], inverses[j] / inverses[j][0])

    sl.sparsify(layer, data=[x], method="sparsegpt")

    np.testing.assert_allclose(values(layer.weight).T, weight, atol=2e-3)


def test_admm_comes_close_to_least_squares_on_its_mask():
    dense = nn.Linear(16, 6)
    x = (np.random.normal(size=(2000, 16)) @ (np.eye(16) + 0.2) + 2).astype("float32")
    target = values(dense(paddle.to_tensor(x)))

    layer = pruned(dense, data=[x])

    columns = [np.c_[x[:, kept], np.ones(len(x))] for kept in mask_of(layer).T]
    best = sum(np.linalg.lstsq(a, y, rcond=None)[1][0] for a, y in zip(columns, target.T))
    reached = np.square(values(layer(paddle.to_tensor(x))) - target).sum()
    assert best * 0.999 < reached < best * 1.01


@st.composite
def convolutions(draw):
    rank, transposed, last = draw(st.integers(1, 3)), draw(st.booleans()), draw(st.booleans())
    groups, inputs, stride = (
        draw(st.integers(1, 2)),
        draw(st.integers(4, 9)),
        draw(st.integers(1, 2)),
    )
    options = {"padding": draw(st.integers(0, 1)), "dilation": draw(st.integers(1, 2))}
    if not transposed and options["padding"]:
        options["padding_mode"] = draw(st.sampled_from(["zeros", "reflect"]))
    axes = ["L", "HW", "DHW"][rank - 1]
    layer = getattr(nn, f"Conv{rank}D{'Transpose' * transposed}")(
        *(groups * inputs, groups * 4, draw(st.integers(1, 2)), stride),
        groups=groups,
        bias_attr=draw(st.sampled_from([None, False])),
        data_format=f"N{axes}C" if last else f"NC{axes}",
        **options,
    )
    sides = [[40], [8, 7], [5, 4, 5]][rank - 1]
    shape = [6, *sides, groups * inputs] if last else [6, groups * inputs, *sides]
    return layer, correlated(*shape, axis=-1 if last else 1)


@pytest.mark.slow
@given(
    convolutions(),
    st.sampled_from(METHODS),
    st.sampled_from(["2:4", "1:3", 0.7, sl.Block(0.5, (2, 3)), sl.NM(2, 4, transposable=True)]),
)
@settings(max_examples=80)
def test_any_convolution_gets_its_pattern_and_the_error_that_is_reported(case, method, pattern):
    dense, x = case

    layer = pruned(dense, pattern, data=[x[:2], x[2:]], method=method)

    (entry,) = sl.report(layer).layers
    assert entry.valid
    assert entry.reconstruction_error == pytest.approx(change(layer, dense, x), abs=2e-3)
    if not isinstance(pattern, sl.Block) and "transposable" not in str(pattern):
        assert mask_of(layer).sum() == mask_of(pruned(dense, pattern)).sum()
    if pattern == "2:4":
        by_input = mask_of(layer).swapaxes(0, 0 if "Transpose" in type(layer).__name__ else 1)
        assert (by_input[:4].sum(axis=0) == 2).all()


@pytest.mark.parametrize("pattern", ["2:4", sl.Unstructured(0.6, allocation="global")], ids=str)
@pytest.mark.parametrize(("build", "axis"), [(small_cnn, 1), (small_transformer, -1)])
def test_the_default_is_best_on_data_that_it_has_not_seen(build, axis, pattern):
    dense, x = build()
    data, unseen = np.split(correlated(400, *x.shape[1:], axis=axis), 2)
    before = snapshot(dense)

    best, second = (
        pruned(dense, pattern, data=np.split(data, 4), method=m) for m in (None, "sparsegpt")
    )

    assert snapshot(dense) == before
    assert best.training
    assert sl.report(best).ok
    for key, tensor in dense.state_dict().items():
        if key.endswith(("_mean", "_variance")):
            np.testing.assert_array_equal(values(best.state_dict()[key]), values(tensor))
    errors = [change(model, dense, unseen) for model in (best, second, pruned(dense, pattern))]
    assert errors == sorted(errors)


class Backwards(nn.Layer):
    """Runs its layers against their order, and keeps state in an attribute as it goes."""

    passes = []  # noqa: RUF012

    def __init__(self, depth=2):
        super().__init__()
        self.layers = nn.LayerList([nn.Linear(8, 8) for _ in range(depth)])

    def forward(self, x, scale=None):
        Backwards.passes.append(1)
        self.skip = x
        for layer in self.layers[::-1]:
            x = paddle.tanh(layer(x)) + self.skip
        return x if scale is None else x * scale


def test_a_layer_sees_the_pruned_layers_that_ran_before_it():
    dense, x = Backwards(), correlated(60, 8)

    model = pruned(dense, data=np.split(x, 3), method="wanda")

    seen = np.tanh(x @ values(model.layers[1].weight)) + x
    new, old = (seen @ values(side.layers[0].weight) for side in (model, dense))
    expected = np.linalg.norm(new - old) / np.linalg.norm(old)
    assert sl.report(model).layers[0].reconstruction_error == pytest.approx(expected, rel=1e-4)


def test_one_pass_and_one_hessian_serve_any_depth_and_replay_gives_the_same(monkeypatch):
    dense, data, alive = Backwards(depth=6), np.split(correlated(60, 8), 3), []
    finish = moments.Moments.finish

    def counted(self):
        alive.append(
            sum(isinstance(found, moments.Moments) for found in gc.get_referrers(type(self)))
        )
        finish(self)

    Backwards.passes.clear()
    with monkeypatch.context() as patch:
        patch.setattr(moments.Moments, "finish", counted)
        paused = pruned(dense, data=data)
    assert (len(Backwards.passes), alive) == (1 + 2 * 3, [1] * 6)

    monkeypatch.setenv("SPARSE_LAYERS_CALIBRATION_GB", "0")
    assert snapshot(pruned(dense, data=data))[0] == snapshot(paused)[0]
    assert len(Backwards.passes) == 7 + 1 + 2 * 3 * 6


def refilled(x):
    buffer = paddle.zeros([20, 8])
    for part in np.split(x, 3):
        buffer.set_value(part)
        yield buffer


@pytest.mark.parametrize(
    "form",
    [
        refilled,
        lambda x: [part.astype("float64") for part in np.split(x, 3)],
        lambda x: ((part, None) for part in np.split(x, 3)),
        lambda x: [{"scale": None, "x": part} for part in np.split(x, 3)],
        lambda x: paddle.io.DataLoader(
            paddle.io.TensorDataset([paddle.to_tensor(x)]), batch_size=20
        ),
    ],
)
def test_any_form_of_data_gives_the_same_model(form):
    dense, x = Backwards(), correlated(60, 8)

    assert (
        snapshot(pruned(dense, data=form(x)))[0] == snapshot(pruned(dense, data=np.split(x, 3)))[0]
    )


class Routed(nn.Layer):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.idle, self.cell = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        x, state = self.left(x) if len(x) % 2 else self.right(x), paddle.zeros_like(x)
        for _ in range(3):
            state = paddle.tanh(self.cell(state) + x)
        return state


def test_branches_repeated_calls_and_a_layer_that_never_runs():
    dense, x = Routed(), correlated(201, 8)

    model = pruned(dense, data=[x[:100], x[100:]])

    assert notes(model) == [
        None,
        None,
        "pruned by magnitude: the layer was not called on the data",
        None,
    ]
    np.testing.assert_array_equal(mask_of(model.idle), nm_reference(values(dense.idle.weight)))
    assert change(model, dense, x) < change(pruned(dense), dense, x) / 2


@pytest.mark.parametrize("method", METHODS)
def test_dead_inputs_and_too_few_samples_are_reported(method):
    x = correlated(6, 8)
    x[:, :3], x[:, 3] = 0, x[:, 3] / 10

    few = pruned(nn.Linear(8, 8), data=[x], method=method)
    dead = pruned(nn.Linear(8, 8), data=[0 * x], method=method)
    unseen = pruned(ReadsChildWeight(), data=[x], method=method)

    assert notes(few) == ["dead inputs: 3; singular statistics: 6 samples of 8 inputs"]
    assert mask_of(few)[3].all()
    assert notes(dead) == ["pruned by magnitude: the layer's inputs are all dead"]
    assert "not called" in notes(unseen)[0]
    assert "not called" in str(sl.report(unseen))
    assert all(sl.report(model).ok for model in (few, dead, unseen))


def test_a_weight_that_fits_already_is_left_as_it_is():
    model = sl.sparsify(MLP())
    before = snapshot(model)

    assert snapshot(sl.sparsify(model, data=[batch()])) == before


@pytest.mark.parametrize(
    ("data", "error", "match"),
    [
        (lambda x: [x, x * np.nan], ValueError, "batch 1 of data holds NaN"),
        (lambda x: [x, x * np.inf], ValueError, 'NaN or infinity at the input of layer "body"'),
        (lambda x: [(x, np.arange(6))], ValueError, "batch 0 of data: .* without labels"),
        (
            lambda x: [x, x[:, :5]],
            ValueError,
            r"batch 1 of data: the model failed on float32\[6, 5\]",
        ),
        (lambda x: iter([]), ValueError, "no batches"),
        (lambda x: x, TypeError, r"write data=\[batch\]"),
        (lambda x: 3, TypeError, "iterable of batches"),
    ],
)
def test_bad_data_leaves_the_model_as_it_was(data, error, match):
    model, threads = MLP(), threading.active_count()
    before = snapshot(model)

    with pytest.raises(error, match=match):
        sl.sparsify(model, data=data(correlated(6, 8)))

    assert (snapshot(model), threading.active_count()) == (before, threads)


def test_ctrl_c_leaves_the_model_as_it_was(monkeypatch):
    model, threads, calls = MLP(), threading.active_count(), []
    before = snapshot(model)

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(calibrating, "kept_magnitude", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sl.sparsify(model, data=[batch()] * 3)

    assert (snapshot(model), threading.active_count()) == (before, threads)


def test_a_method_and_data_must_go_together():
    with pytest.raises(ValueError, match='method="wanda" needs data='):
        sl.sparsify(MLP(), method="wanda")
    with pytest.warns(UserWarning, match="does not use data"):
        assert_stored_zeros(sl.sparsify(MLP(), method="magnitude", data=[batch()]))


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_on_a_terminal_alone(terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "_PATIENCE", 0)

    sl.sparsify(MLP(), data=[batch()])

    assert ("1/2 weights" in screen.getvalue()) == terminal == bool(screen.getvalue())


class Shuffling(MLP):
    def forward(self, x):
        return self.head(self.body(x)[paddle.randperm(len(x))])


def test_rows_that_no_longer_belong_together_are_not_fitted_to_each_other():
    dense, x = Shuffling(), paddle.to_tensor(correlated(400, 8))

    model = pruned(dense, data=[x])

    assert "no longer match" in notes(model)[1]
    new, old = (values(side.head(side.body(x))) for side in (model, dense))
    assert np.linalg.norm(new - old) < 0.3 * np.linalg.norm(old)


def test_a_traced_model_with_tied_weights_and_master_copies():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    model[2].weight = model[0].weight
    dense, x = copy.deepcopy(model), correlated(200, 8)
    paddle.jit.to_static(model, full_graph=True)(paddle.to_tensor(x))
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())
    optimizer._master_weights[model[0].weight.name] = master = model[0].weight.detach().clone()

    sl.sparsify(model, data=[x], optimizer=optimizer)

    assert change(model, dense, x) < change(pruned(dense), dense, x)
    np.testing.assert_array_equal(values(master), values(model[2].weight))


@pytest.mark.parametrize("pattern", ["2:4", sl.Block(0.5, (1, 4))], ids=str)
@pytest.mark.parametrize("method", METHODS)
def test_calibration_keeps_the_zeros_that_a_weight_has(method, pattern):
    dense = nn.Sequential(nn.Conv2D(8, 16, 2), nn.Tanh(), nn.Conv2D(16, 16, 1))
    x = correlated(40, 8, 4, 4, axis=1)
    sl.finalize(sl.sparsify(dense, 0.6))

    model = pruned(dense, pattern, data=[x], method=method)

    assert sl.report(model).ok
    for index in (0, 2):
        assert not values(model[index].weight)[values(dense[index].weight) == 0].any()
    if method != "wanda":  # which adjusts no weight
        assert change(model, dense, x) < change(pruned(dense, pattern), dense, x)
