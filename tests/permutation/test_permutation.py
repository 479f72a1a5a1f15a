import copy
from contextlib import nullcontext
from itertools import permutations

import numpy as np
import paddle
import pytest
from helpers import (
    MLP,
    assert_matches,
    batch,
    loss_of,
    nm_reference,
    small_transformer,
    snapshot,
    train,
    values,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle import nn
from paddle.nn import functional as F

import sparse_layers as sl
from sparse_layers.graph.meanings import MEANINGS, Family, Meaning
from sparse_layers.permutation import search


@pytest.fixture(autouse=True)
def _short_search(monkeypatch, request):
    if "benchmark" not in request.node.name:
        monkeypatch.setattr(search, "_MOST_STEPS", 60)


def kept(matrix, n=2, m=4):
    return (np.abs(matrix) * nm_reference(matrix, n, m, axis=1)).sum()


@given(st.integers(1, 9), st.integers(1, 300), st.sampled_from([(2, 4), (1, 4), (4, 8), (2, 3)]))
@settings(max_examples=30)
def test_an_order_is_a_repeatable_permutation_that_never_loses(rows, columns, nm):
    matrix = np.random.default_rng(columns).normal(size=(rows, columns))

    order = sl.find_permutation(matrix, sl.NM(*nm), seed=3)

    assert sorted(order) == list(range(columns))
    assert kept(matrix[:, order], *nm) >= kept(matrix, *nm)
    assert list(sl.find_permutation(paddle.to_tensor(matrix), sl.NM(*nm), seed=3)) == list(order)


def test_a_small_matrix_with_a_short_group_gets_the_best_order():
    matrix = np.random.rand(12, 7)

    best = max(kept(matrix[:, order]) for order in permutations(range(7)))

    assert kept(matrix[:, sl.find_permutation(matrix)]) == pytest.approx(best)


def test_nvidias_benchmark():
    matrix = np.random.RandomState(1).rand(128, 64)

    reached = kept(matrix[:, sl.find_permutation(matrix)])

    assert (reached - 2852.377) / (3042.332 - 2852.377) >= 0.385


def test_bad_arguments_are_named():
    for matrix in (np.ones(8), np.full((4, 8), np.nan)):
        with pytest.raises(ValueError, match="finite numbers"):
            sl.find_permutation(matrix)
    with pytest.raises(ValueError, match="plain N:M"):
        sl.permute_channels(MLP(), batch(), 0.5)
    with pytest.raises(ValueError, match="goes before sparsify"):
        sl.permute_channels(sl.sparsify(MLP()), batch())


def permuted(model, shape):
    """Check that the function holds on another input, and return the reasons by layer."""
    for name, tensor in model.state_dict().items():
        if len(tensor.shape) == 1:
            low = 0.5 if name.endswith(("_variance", "weight", "scale")) else -0.5
            tensor.set_value(np.random.uniform(low, low + 1, tensor.shape).astype("float32"))
    original, parameters = copy.deepcopy(model), model.parameters()

    summary = sl.permute_channels(model, paddle.randn(shape))

    assert model.training
    assert all(now is then for now, then in zip(model.parameters(), parameters))
    model.eval(), original.eval()
    x = paddle.randn(shape)
    assert_matches(model(x), original(x))
    after = {entry.name: entry.kept_magnitude for entry in sl.report(sl.sparsify(model)).layers}
    assert all(layer.after == pytest.approx(after[layer.name], 1e-4) for layer in summary.layers)
    assert (summary.after > summary.before) == any(not layer.reason for layer in summary.layers)
    return {layer.name: layer.reason for layer in summary.layers}


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        paddle.vision.models.resnet18,
        lambda: paddle.vision.models.mobilenet_v2(scale=0.5, num_classes=10),
        lambda: paddle.vision.models.mobilenet_v3_small(scale=0.5, num_classes=10),
    ],
    ids=["resnet18", "mobilenet_v2", "mobilenet_v3"],
)
def test_every_layer_of_a_vision_model_is_reached(build, monkeypatch):
    monkeypatch.setattr(search, "_STRIPE", 16)
    monkeypatch.setattr(search, "_PASSES", 1)

    assert set(permuted(build(), [1, 3, 32, 32]).values()) <= {None, "no order keeps more"}


def test_a_transformers_stream_is_permuted_only_if_it_is_inside_the_model():
    bare = permuted(small_transformer()[0], [2, 5, 16])
    wrapped = nn.Sequential(nn.Linear(4, 16), small_transformer()[0], nn.Linear(16, 8))

    inside = permuted(wrapped, [2, 5, 4])

    assert [name for name in bare if not bare[name]] == ["layers.0.linear2", "layers.1.linear2"]
    assert {name.rpartition(".")[2] for name in inside if inside[name]} == {"0", "out_proj"}


class Between(nn.Layer):
    def __init__(self, middle, data_format="NCHW", **parts):
        super().__init__()
        self.a, self.b = (nn.Conv2D(16, 16, 1, data_format=data_format) for _ in "ab")
        self.parts, self.middle = nn.LayerDict(parts), middle

    def forward(self, x):
        return self.b(self.middle(self.a(x), *self.parts.values()))


def through(x, layer):
    return layer(x)


def with_channels_last(x, layer):
    return layer(x.transpose([0, 2, 3, 1])).transpose([0, 3, 1, 2])


def gated(x):
    return x * F.sigmoid(x.mean(axis=[2, 3], keepdim=True)) + x.max(axis=1, keepdim=True)


def sliced(x):
    return paddle.concat([x[:, 8:], x[:, :8]], axis=1)


def shuffled(x):
    return x.reshape([1, 2, 8, 16, 16]).transpose([0, 2, 1, 3, 4]).reshape(x.shape)


def ramped(x):
    return x * paddle.arange(16, dtype="float32").reshape([16, 1, 1])


def swapped(x):
    return x.transpose([0, 2, 1, 3])


def summed_up(x):
    return x.cumsum(axis=1)


def ignoring(x, layer):
    return x


def mixing_in_training(x, layer):
    return x + x[:, :1] if layer.training else x


class Listed(nn.Layer):
    def __init__(self):
        super().__init__()
        self.hidden = [paddle.rand([16, 1, 1])]

    def forward(self, x):
        return x * self.hidden[0]


def branching(x):
    if x.sum() > 1e9:
        x = x.cumsum(axis=1)
    return x


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: Between(through, p=nn.PReLU(16)), None),
        (lambda: Between(through, p=nn.InstanceNorm2D(16)), None),
        (lambda: Between(through, p=nn.Upsample(scale_factor=2)), None),
        (lambda: Between(through, p=nn.Conv2DTranspose(16, 16, 2)), None),
        (lambda: Between(through, "NHWC", p=nn.BatchNorm2D(16, data_format="NHWC")), None),
        (lambda: Between(with_channels_last, p=nn.LayerNorm(16)), None),
        (lambda: Between(gated), None),
        (lambda: Between(through, p=nn.GroupNorm(4, 16)), "group_norm"),
        (lambda: Between(through, p=nn.Conv2D(16, 16, 1, groups=2)), "conv2d"),
        (lambda: Between(through, p=nn.LayerNorm([16, 16, 16])), "layer_norm"),
        (lambda: Between(sliced), "concat"),
        (lambda: Between(shuffled), "reshape"),
        (lambda: Between(ramped), "order matters"),
        (lambda: Between(swapped), "conv2d"),
        (lambda: Between(summed_up), "cumsum"),
        (lambda: Between(mixing_in_training, p=nn.ReLU()), "slice"),
        (lambda: Between(through, p=Listed()), "neither a parameter nor a buffer"),
        (lambda: Between(ignoring, p=nn.Linear(64, 2)), "parts.p.weight did not run"),
        (lambda: Between(branching), "order matters"),
        (lambda: Between(ignoring, p=nn.Linear(16, 2)), "parts.p.weight did not run"),
    ],
)
def test_channels_are_followed_or_left_alone_with_the_reason(build, reason):
    reasons = permuted(build(), [1, 16, 16, 16])

    assert "model's input" in reasons["a"]
    assert reason in reasons["b"] if reason else reasons["b"] is None


def test_a_rule_that_is_wrong_is_caught_on_the_example(monkeypatch):
    model = nn.Sequential(nn.Linear(8, 16), Summing(), nn.Linear(16, 8))
    monkeypatch.setitem(MEANINGS, "cumsum", Meaning(Family.ELEMENTWISE))
    before = snapshot(model)

    with pytest.raises(RuntimeError, match="nothing was changed"):
        sl.permute_channels(model, batch())

    assert snapshot(model) == before


class Summing(nn.Layer):
    def forward(self, x):
        return summed_up(x)


def test_the_summary_prints_and_the_seed_repeats():
    first = MLP()
    second = copy.deepcopy(first)

    lines = str(sl.permute_channels(first, batch(), seed=1)).splitlines()
    sl.permute_channels(second, batch().numpy(), seed=1)

    assert lines[1].endswith("left alone: they come from the model's input")
    assert lines[2].endswith("permuted")
    assert lines[3].startswith("1 of 2 weights permuted")
    np.testing.assert_array_equal(values(first.head.weight), values(second.head.weight))


def test_for_blocks_the_channels_that_can_go_together_are_grouped():
    model, x = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 8)), paddle.randn([256, 16])
    model[0].weight.set_value(model[0].weight * paddle.to_tensor([1.0, 1e-3] * 16))
    before = model(x).numpy()

    summary = sl.permute_channels(model, x, {"1": sl.Block(0.5, (1, 4))})

    np.testing.assert_allclose(model(x).numpy(), before, atol=1e-4)
    assert summary.after > summary.before
    assert np.abs(model[0].weight.numpy()[:, 16:]).max() < 0.01


def test_a_matrixs_columns_are_sorted_by_size_for_blocks():
    matrix = np.tile([9.0, 1.0, 8.0, 2.0], (3, 1))

    assert sl.find_permutation(matrix, "50% blocks of 1x2").tolist() == [0, 2, 3, 1]


@pytest.mark.parametrize(("change", "is_caught"), [(5e-4, False), (2e-3, True)])
def test_a_change_of_over_a_thousandth_of_the_largest_output_is_caught(change, is_caught):
    class Peeking(nn.Sequential):
        def forward(self, x):
            return self[2](self[1](self[0](x))) * (1 + self.error())

        @paddle.jit.not_to_static
        def error(self):
            is_eager = paddle.in_dynamic_mode()
            return change * (is_eager and not np.array_equal(values(self[0].weight), weight))

    model = Peeking(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))
    weight = values(model[0].weight)

    with pytest.raises(RuntimeError, match="nothing was changed") if is_caught else nullcontext():
        sl.permute_channels(model, batch())

    assert np.array_equal(values(model[0].weight), weight) == is_caught


def test_rounding_that_a_model_amplifies_is_not_taken_for_a_change():
    """A sum in another order moves PP-OCRv4's probabilities by 2e-4, so 1e-4 would refuse it."""

    class Amplifying(nn.Sequential):
        def forward(self, x):
            return paddle.tanh(self[2](self[1](self[0](x)))) + 4096 - 4096  # in steps of 0.0005

    model = Amplifying(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 256))

    summary = sl.permute_channels(model, paddle.randn([256, 32]))

    assert summary.after > summary.before


def adam(parameters):
    return paddle.optimizer.Adam(0.05, parameters=parameters)


def warm_run(kind, is_resumed):
    """A run with gradients that wait for their update, under an optimizer that is not decorated."""
    paddle.seed(0)
    with paddle.utils.unique_name.guard():
        model = MLP()
        optimizer = kind(model.parameters())
        train(model, optimizer)
    if is_resumed:
        state, optimizer = optimizer.state_dict(), kind(model.parameters())
        optimizer.set_state_dict(state)
    loss_of(model).backward()
    return model, optimizer


@pytest.mark.parametrize(
    ("kind", "is_resumed"),
    [
        (adam, False),
        (adam, True),
        (lambda own: paddle.optimizer.RMSProp(0.05, momentum=0.9, parameters=own), False),
        (lambda own: paddle.incubate.LookAhead(adam(own)), False),
    ],
)
def test_training_goes_on_as_it_would_have(kind, is_resumed):
    (model, optimizer), (twin, its_optimizer) = (warm_run(kind, is_resumed) for _ in range(2))

    summary = sl.permute_channels(model, batch())

    assert summary.after > summary.before
    for run in ((model, optimizer), (twin, its_optimizer)):
        with paddle.utils.unique_name.guard():
            train(*run)
    assert_matches(model(batch()), twin(batch()))


def test_an_optimizer_whose_state_cannot_follow_is_refused():
    model = MLP()
    optimizer = paddle.optimizer.LBFGS(parameters=model.parameters(), max_iter=2)
    optimizer.step(lambda: (loss := loss_of(model), loss.backward())[0])

    with pytest.raises(ValueError, match="LBFGS cannot be reordered"):
        sl.permute_channels(model, batch())


def test_a_model_that_will_train_must_trace_in_train_mode():
    class NeedsLabels(MLP):
        def forward(self, x, labels=None):
            y = MLP.forward(self, x)
            return y - labels.mean() if self.training else y

    model = NeedsLabels()

    with pytest.raises(ValueError, match=r"train mode.*model\.eval\(\)"):
        sl.permute_channels(model, batch())
    model.eval()
    summary = sl.permute_channels(model, batch())
    assert summary.after > summary.before
