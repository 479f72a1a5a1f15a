"""`to_static`, `jit.save` and the predictor."""

import copy
from functools import partial

import numpy as np
import paddle
import pytest
from helpers import (
    MLP,
    ReadsChildWeight,
    assert_close,
    assert_stored_zeros,
    batch,
    loss_of,
    mask_of,
    mlp_reference,
    momentum,
    needs_paddle_3,
    run_python,
    train,
    values,
    warm_momentum,
    write_behind_masks,
)
from paddle import nn
from paddle.jit import to_static
from paddle.static import InputSpec

import sparse_layers as sl

SPEC = [InputSpec([None, 8], "float32", "x")]
both_modes = pytest.mark.parametrize("full_graph", [True, False], ids=["AST", "SOT"])


class Branching(nn.Layer):
    def __init__(self):
        super().__init__()
        self.left = nn.Linear(8, 8)
        self.right = nn.Linear(8, 8)

    def forward(self, x):
        if x.sum() > 0:  # noqa: SIM108
            y = self.left(x)
        else:
            y = self.right(x)
        turns = paddle.zeros([], "int64")
        while turns < paddle.shape(x)[0].astype("int64"):
            y = paddle.tanh(self.left(y))
            turns += 1
        return self.right(y)


class Subclass(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.register_buffer("gain", paddle.full([1], 0.5))

    def forward(self, x):
        return paddle.matmul(x, self.weight) * self.gain + self.bias


def saved_and_loaded(model, folder, spec=SPEC):
    paddle.jit.save(model, str(folder / "net"), input_spec=spec)
    return paddle.jit.load(str(folder / "net"))


MODELS = {
    "mlp": MLP,
    "bare": lambda: nn.Linear(8, 4),
    "subclass": lambda: nn.Sequential(Subclass(8, 8), Subclass(8, 4)),
    "sparse layer": lambda: nn.Sequential(sl.SparseLinear(8, 4)),
    "transformer": lambda: nn.Sequential(
        nn.Unflatten(1, [1, 8]), nn.TransformerEncoderLayer(8, 2, 8, dropout=0)
    ),
}


@both_modes
@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_traced_training_follows_eager_training(make, full_graph):
    eager = sl.sparsify(make())
    traced = to_static(copy.deepcopy(eager), full_graph=full_graph)
    optimizers = [momentum(model) for model in (eager, traced)]

    for _ in range(3):
        write_behind_masks(traced)
        assert_close(traced(batch()), values(eager(batch())))
        for model, optimizer in zip((eager, traced), optimizers):
            train(model, sl.decorate(optimizer), steps=1)
        assert_stored_zeros(traced)


@both_modes
def test_traced_gradients_are_masked(full_graph):
    model = to_static(sl.sparsify(MLP()), full_graph=full_graph)

    loss_of(model).backward()

    np.testing.assert_array_equal(values(model.body.weight.grad) != 0, mask_of(model.body))


@both_modes
def test_traced_inference_sees_new_weights_and_new_masks(full_graph):
    model = to_static(sl.sparsify(MLP()), full_graph=full_graph)
    model.eval()
    for source in (MLP(), sl.sparsify(MLP(), "3:4"), MLP()):
        model.set_state_dict(source.state_dict())
        write_behind_masks(model)
        expected = mlp_reference(model, batch())

        with paddle.no_grad():
            assert_close(model(batch()), expected)


@both_modes
@pytest.mark.parametrize("target", ["model", "parent", "function"])
def test_sparsify_and_finalize_retrace_what_was_traced(target, full_graph):
    model = MLP()

    def function(x, net):
        return net(x)

    outer = {"model": model, "parent": nn.Sequential(model), "function": function}[target]
    traced = to_static(outer, full_graph=full_graph)
    if target == "function":
        traced = partial(traced, net=model)
    traced(batch())

    write_behind_masks(sl.sparsify(model))
    expected = mlp_reference(model, batch())
    assert_close(traced(batch()), expected)

    train(sl.finalize(model), momentum(model), steps=1)
    dense = MLP()
    dense.set_state_dict(model.state_dict())
    assert_close(traced(batch()), values(dense(batch())))


def test_a_forward_decorated_in_its_class_is_retraced():
    class Decorated(MLP):
        @to_static(full_graph=True)
        def forward(self, x):
            return self.head(paddle.tanh(self.body(x)))

    model = Decorated()
    model(batch())

    write_behind_masks(sl.sparsify(model))

    assert_close(model(batch()), mlp_reference(model, batch()))


def test_other_models_keep_their_traces():
    other = to_static(MLP(), full_graph=True)
    other(batch())

    sl.sparsify(MLP())

    assert other.forward.get_traced_count() == 1


@both_modes
def test_a_traced_parent_that_reads_a_childs_weight_keeps_the_zeros(full_graph):
    model = to_static(sl.sparsify(ReadsChildWeight()), full_graph=full_graph)

    train(model, momentum(model))

    assert_stored_zeros(model)
    assert_close(model(batch()), mlp_reference(model, batch()))


def test_a_whole_training_step_can_run_under_sot():
    model = MLP()
    optimizer = warm_momentum(model)
    sl.sparsify(model, optimizer=optimizer)

    @to_static(full_graph=False)
    def step(x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    for _ in range(3):
        before = values(model.body.weight)
        step(batch())
        assert_stored_zeros(model)
        assert (values(model.body.weight) != before).any()


@pytest.mark.slow
def test_a_failed_trace_leaves_the_eager_model_whole(tmp_path):
    # In its own process: Paddle keeps a failed trace's parameters and can leak them into the next.
    script = """
import paddle, pytest, sparse_layers as sl
from helpers import MLP, assert_close, batch, mlp_reference
def fail(layer, inputs):
    raise ValueError(f"while holding {layer.weight.shape}")
model = sl.sparsify(MLP())
weight, hook = model.head.weight, model.head.register_forward_pre_hook(fail)
with pytest.raises(ValueError, match="while holding"):
    paddle.jit.save(model, "./net", input_spec=[batch()])
hook.remove()
assert_close(model(batch()), mlp_reference(model, batch()))
print(model.head.weight is weight)
"""
    assert run_python("-c", script, cwd=tmp_path).splitlines()[-1] == "True"


@pytest.mark.parametrize("make", [*MODELS.values(), ReadsChildWeight], ids=[*MODELS, "parent"])
def test_a_saved_program_carries_the_masking_for_any_batch_size(make, tmp_path):
    model = sl.sparsify(make())
    expected = {rows: values(model(batch(rows))) for rows in (1, 5)}
    write_behind_masks(model)

    loaded = saved_and_loaded(model, tmp_path)

    assert any((values(p) == 7).any() for p in loaded.parameters())
    for rows, output in expected.items():
        assert_close(loaded(batch(rows)), output)


@both_modes
def test_a_traced_model_can_be_saved(full_graph, tmp_path):
    model = to_static(MLP(), full_graph=full_graph)
    model(batch())
    write_behind_masks(sl.sparsify(model))

    assert_close(saved_and_loaded(model, tmp_path)(batch()), mlp_reference(model, batch()))


def test_a_cast_model_can_be_saved(tmp_path):
    model, x = sl.sparsify(MLP()), batch().astype("float64")
    model.to(dtype="float64")
    write_behind_masks(model)

    loaded = saved_and_loaded(model, tmp_path, [InputSpec([None, 8], "float64")])

    assert_close(loaded(x), mlp_reference(model, x))


def test_a_saved_program_masks_inside_branches_and_loops(tmp_path):
    model = sl.sparsify(Branching())
    model.eval()
    inputs = [batch(2).abs(), -batch(3).abs()]
    expected = [values(model(x)) for x in inputs]
    write_behind_masks(model)

    loaded = saved_and_loaded(model, tmp_path)

    for x, output in zip(inputs, expected):
        assert_close(loaded(x), output)


@needs_paddle_3
@pytest.mark.parametrize("make", [MLP, ReadsChildWeight])
def test_a_loaded_program_stays_sparse_when_fine_tuned(make, tmp_path):
    loaded = saved_and_loaded(sl.sparsify(make()), tmp_path)
    loaded.train()
    weights = [p for p in loaded.parameters() if p.ndim == 2 and p.dtype == paddle.float32]
    before = [values(weight) for weight in weights]

    train(loaded, paddle.optimizer.AdamW(0.01, parameters=loaded.parameters()))

    assert len(weights) == 2
    for weight, old in zip(weights, before):
        np.testing.assert_array_equal(values(weight) != old, old != 0)


@pytest.mark.slow
def test_a_saved_program_runs_where_the_library_was_never_imported(tmp_path):
    model = nn.Sequential(nn.Conv2D(4, 8, 3), nn.BatchNorm2D(8), nn.Flatten(), nn.Linear(32, 4))
    sl.sparsify(model).eval()
    x = paddle.randn([3, 4, 4, 4])
    np.savez(tmp_path / "data.npz", x=values(x), y=values(model(x)))
    write_behind_masks(model)
    paddle.jit.save(model, str(tmp_path / "net"), input_spec=[InputSpec([None, 4, 4, 4])])
    script = """
import os, sys, numpy as np, paddle
from paddle import inference
data = np.load("data.npz")
x = paddle.to_tensor(data["x"])
program = "net.json" if os.path.exists("net.json") else "net.pdmodel"
predictor = inference.create_predictor(inference.Config(program, "net.pdiparams"))
for y in (paddle.jit.load("./net")(x), predictor.run([x])[0]):
    np.testing.assert_allclose(y.numpy(), data["y"], atol=1e-5)
print("sparse_layers" in sys.modules)
"""

    assert run_python("-c", script, cwd=tmp_path).splitlines()[-1] == "False"


def test_static_mode_is_refused():
    model = MLP()
    paddle.enable_static()
    try:
        with pytest.raises(RuntimeError, match="eager models"):
            sl.sparsify(model)
    finally:
        paddle.disable_static()
