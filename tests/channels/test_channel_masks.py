"""`Channels` keeps the library's promises, and masks the layers of a group alike."""

import copy
import gc
import pickle
import weakref

import numpy as np
import paddle
import pytest
from architectures import conv_block, noise
from channel_helpers import kept_inputs, with_live_signal
from helpers import ROOT, assert_close, momentum, snapshot, train, values, write_behind_masks
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec
from program_helpers import assert_same, served

import sparse_layers as sl
from sparse_layers.integrations import SparsityCallback

X = noise(4, 3, 6, 6)
STORED = ROOT / "tests" / "stored" / "channels.safetensors"


class Residual(nn.Layer):
    """A stream of 32 channels that `inner` and `head` read, and 32 more that `outer` reads."""

    def __init__(self):
        super().__init__()
        self.stem, self.inner, self.outer = (
            conv_block(3, 32),
            conv_block(32, 32),
            conv_block(32, 32),
        )
        self.head = nn.Linear(32, 5)

    def forward(self, x):
        x = self.stem(x)
        return self.head((x + self.outer(self.inner(x))).mean(axis=[2, 3]))


def residual(seed=0):
    paddle.seed(seed)
    return with_live_signal(Residual(), [X])


def kept(model):
    """The inputs that each group keeps, once both readers of the stream are seen to agree."""
    assert np.array_equal(kept_inputs(model.inner[0]), kept_inputs(model.head))
    return kept_inputs(model.head).tolist(), kept_inputs(model.outer[0]).tolist()


def counts(model):
    return tuple(map(sum, kept(model)))


def outputs(model):
    model.eval()
    return values(model(paddle.to_tensor(X)))


def mlp(*widths):
    pairs = zip(widths, widths[1:])
    return nn.Sequential(*[s for pair in pairs for s in (nn.Linear(*pair), nn.ReLU())][:-1])


def test_channels_are_ranked_by_their_readers_columns_times_what_their_norm_gives():
    model = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1D(16), nn.ReLU(), nn.Linear(16, 3))
    generator = np.random.default_rng(0)
    scale, shift = generator.uniform(-1, 1, (2, 16)).astype("float32")
    model[1].set_state_dict({**model[1].state_dict(), "weight": scale, "bias": shift})
    channels = np.maximum(generator.normal(size=(100_000, 1)) * scale + shift, 0)
    importance = np.linalg.norm(values(model[3].weight), axis=1) * np.linalg.norm(channels, axis=0)

    sl.sparsify(model, sl.Channels(0.5), example=noise(2, 4))

    assert np.array_equal(kept_inputs(model[3]), importance > np.median(importance))
    assert [key for key in model.state_dict() if key.endswith("_mask")] == ["3.weight_mask"]


def test_a_users_scores_decide_alone_and_may_be_negative():
    model = mlp(4, 16, 3)

    def last_first(weight):
        return np.arange(16.0).repeat(3).reshape(16, 3) - 100

    sl.sparsify(model, sl.Channels(0.5), example=noise(2, 4), method=last_first)

    assert kept_inputs(model[2]).tolist() == [False] * 8 + [True] * 8


@pytest.mark.parametrize(
    ("width", "sparsity", "multiple", "expected"),
    [(64, 0.3, 8, 48), (64, 0.3, 1, 45), (60, 0.5, 16, 32), (20, 0.95, 8, 8), (100, 0.1, 32, 96)],
)
def test_what_is_kept_is_the_nearest_multiple(width, sparsity, multiple, expected):
    model = mlp(4, width, 3)

    sl.sparsify(model, sl.Channels(sparsity, multiple=multiple), example=InputSpec([None, 4]))

    assert kept_inputs(model[2]).sum() == expected


def test_global_allocation_saves_the_multiply_adds_where_the_weights_are_small():
    model = mlp(64, 64, 64, 64)
    model[4].weight.set_value(values(model[4].weight) * np.float32([[1]] * 16 + [[0.01]] * 48))

    sl.sparsify(model, "25% global channels", example=noise(2, 64))

    assert (kept_inputs(model[2]).sum(), kept_inputs(model[4]).sum()) == (64, 32)
    assert kept_inputs(model[4])[:16].all()


@pytest.mark.parametrize("allocation", ["uniform", "global"])
def test_gradual_pruning_resumes_from_a_checkpoint_and_ends_at_its_target(allocation):
    def started():
        model, pattern = residual(), sl.Channels(0.5, allocation=allocation)
        optimizer, schedule = momentum(model), sl.Gradual(begin=1, end=7, every=1)
        return sl.sparsify(
            model, pattern, example=X, optimizer=optimizer, schedule=schedule
        ), optimizer

    x = paddle.to_tensor(X)
    with paddle.utils.unique_name.guard():
        model, optimizer = started()
        assert counts(model) == (32, 32)
        train(model, optimizer, 3, x)
    midway, states = kept(model), copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    with pytest.raises(ValueError, match="has not reached its target"):
        sl.shrink(model, example=X)
    with paddle.utils.unique_name.guard():
        resumed, its_optimizer = started()
        resumed.set_state_dict(states[0])
        its_optimizer.set_state_dict(states[1])
        assert sl.report(resumed).ok
        train(resumed, its_optimizer, 6, x)

    train(model, optimizer, 6, x)

    assert sum(counts(model)) <= min(40, sum(map(sum, midway)) - 8) < 56
    assert allocation == "global" or counts(model) == (16, 16)
    assert np.all(np.array(kept(model)) <= np.array(midway))
    assert kept(resumed) == kept(model)
    assert sl.report(resumed).ok
    assert_close(outputs(sl.shrink(resumed, example=X)), outputs(model))


@pytest.mark.parametrize("schedule", [sl.SRSTE(until=5), sl.RigL(until=5, every=1)], ids=repr)
def test_a_schedule_that_regrows_single_weights_is_refused(schedule):
    model = residual()
    before = snapshot(model)

    with pytest.raises(ValueError, match="cannot prune whole channels; use Gradual"):
        sl.sparsify(model, sl.Channels(0.5), example=X, schedule=schedule)

    assert snapshot(model) == before


def test_traced_and_saved_programs_are_masked(tmp_path):
    model = sl.sparsify(residual(), sl.Channels(0.5), example=X)
    expected = outputs(model)
    write_behind_masks(model)

    paddle.jit.save(model, str(tmp_path / "net"), [InputSpec([None, 3, 6, 6], name="x")])

    assert_same(served(tmp_path, {"x": X}), [expected])
    assert_close(paddle.jit.to_static(model, full_graph=True)(paddle.to_tensor(X)), expected)


@pytest.mark.parametrize(
    "duplicate", [lambda model: model, copy.deepcopy], ids=["itself", "a deep copy"]
)
def test_a_dense_checkpoint_is_ranked_again_as_a_whole(duplicate):
    model = duplicate(sl.sparsify(residual(0), sl.Channels(0.5), example=X))
    expected = sl.sparsify(residual(1), sl.Channels(0.5), example=X)
    assert kept(model) != kept(expected)

    model.set_state_dict(residual(1).state_dict())

    assert kept(model) == kept(expected)
    assert sl.report(model).ok


def test_a_checkpoints_own_channels_win():
    model, other = (
        sl.sparsify(residual(i), sl.Channels(s), example=X) for i, s in enumerate((0.5, 0.25))
    )

    model.set_state_dict(other.state_dict())

    assert kept(model) == kept(other)
    assert {layer.pattern for layer in sl.report(model).layers} == {None, "25% channels"}
    assert sl.report(model).ok


@pytest.mark.parametrize("is_masked", [False, True])
def test_a_packed_file_brings_its_channels(is_masked, tmp_path):
    source, model = sl.sparsify(residual(0), sl.Channels(0.5), example=X), residual(1)
    sl.save(source, tmp_path / "net.safetensors")
    if is_masked:
        sl.sparsify(model, sl.Channels(0.25), example=X)

    sl.load(model, tmp_path / "net.safetensors")

    assert kept(model) == kept(source)
    assert sl.report(model).ok
    assert_close(outputs(sl.shrink(model, example=X)), outputs(source))
    model.set_state_dict(residual(2).state_dict())
    assert counts(model) == (16, 16)


def test_a_stored_packed_file_with_channels_opens():
    model = sl.load(mlp(4, 16, 3), STORED)

    assert kept_inputs(model[2]).tolist() == [False, True] * 8
    assert values(model[2].weight)[1::2].tolist() == np.arange(1, 49).reshape(16, 3)[1::2].tolist()
    assert sl.report(model).layers[1].pattern == "50% channels"


def test_existing_channels_are_masked_as_they_are():
    model = sl.finalize(sl.sparsify(residual(), sl.Channels(0.25), example=X))
    before = kept(model)

    sl.sparsify(model, "existing", optimizer=(optimizer := momentum(model)))
    train(model, optimizer, 2, paddle.to_tensor(X))

    assert kept(model) == before
    assert sl.report(model).layers[1].pattern == "25% channels"


def test_a_deleted_model_is_freed_and_its_pattern_pickles():
    model = sl.sparsify(residual(), pattern := sl.Channels(0.5), example=X)
    train(model, sl.decorate(momentum(model)), 1, paddle.to_tensor(X))
    references = [weakref.ref(own) for own in model.parameters()]

    del model
    gc.collect()

    assert [reference() for reference in references] == [None] * len(references)
    assert pickle.loads(pickle.dumps(pattern)) == pattern


@pytest.mark.parametrize(
    ("arguments", "expected", "reason"),
    [
        ({"exclude": "stem"}, (32, 16), '"stem.0" (Conv2D) has them too, and is excluded'),
        ({"include": ["inner", "outer"]}, (32, 16), '"head" (Linear) reads them too'),
        (
            {"pattern": {"head": sl.Channels(0.25), "*": sl.Channels(0.5)}},
            (32, 16),
            "layers with different patterns read them",
        ),
        ({"pattern": {"outer": None, "head": "50% channels", "*": "50% channels"}}, (16, 32), ""),
    ],
)
def test_a_group_is_pruned_only_if_all_its_layers_allow_it(arguments, expected, reason):
    model = sl.sparsify(residual(), example=X, **{"pattern": sl.Channels(0.5)} | arguments)

    assert counts(model) == expected
    assert reason in (sl.report(model).layers[1].reason or "")


class Through(nn.Layer):
    def __init__(self, step):
        super().__init__()
        self.first, self.step, self.last = nn.Linear(4, 16), step, nn.Linear(16, 3)

    def forward(self, x):
        return self.last(self.step(self.first(x)))


def centred(x):
    return x - x.mean(axis=-1, keepdim=True)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (F.softmax, "they pass through softmax, which mixes them"),
        (nn.LayerNorm(16), "they pass through layer_norm, which mixes them"),
        (centred, "they pass through mean, which mixes them"),
        (paddle.tril, "they pass through tril(_triu)?, which needs all of them"),
    ],
)
def test_channels_that_are_mixed_or_meet_an_unknown_operator_stay_whole(step, reason):
    with pytest.raises(ValueError, match=f"(?s)prune nothing.*the model's input.*{reason}"):
        sl.sparsify(Through(step), sl.Channels(0.5), example=noise(2, 4))


class Looping(Through):
    def forward(self, x):
        x = self.first(x)
        while x.abs().sum() < 100:
            x = x * 2
        return self.last(x)


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (Through(F.relu), {}, "pass example="),
        (Through(F.relu), {"example": noise(2, 5)}, r"the model failed on float32\[2, 5\]"),
        (Through(F.relu), {"data": [noise(9, 4)], "method": "wanda"}, "leave method out"),
        (Looping(None), {"example": noise(2, 4)}, "exports as a plain program.*control flow"),
    ],
)
def test_what_cannot_be_traced_or_served_is_refused(model, arguments, message):
    before = snapshot(model)

    with pytest.raises(ValueError, match=message):
        sl.sparsify(model, sl.Channels(0.5), **arguments)

    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("30% channels", sl.Channels(0.3)),
        (" 30 % of Channels ", sl.Channels(0.3)),
        ("0.3 global channels", sl.Channels(0.3, allocation="global")),
        ({"type": "channels", "sparsity": "30%", "multiple": "4"}, sl.Channels(0.3, multiple=4)),
    ],
)
def test_a_configuration_names_channels(given, expected):
    keywords = sl.from_config({"pattern": given, "example": [1, 3, 6, 6]})

    assert keywords["pattern"] == expected
    assert max(counts(sl.sparsify(residual(), **keywords))) <= 24


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"multiple": 0}, "at least 1"), ({"allocation": "erk"}, '"uniform" or "global"')],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        sl.Channels(0.5, **arguments)


def test_fit_traces_the_model_on_its_input_specs():
    model = paddle.Model(residual(), inputs=InputSpec([None, 3, 6, 6], name="x"))
    model.prepare(momentum(model.network), nn.MSELoss())
    data = paddle.io.TensorDataset([paddle.to_tensor(X), paddle.zeros([4, 5])])
    config = {
        "pattern": "50% channels",
        "schedule": {"type": "Gradual", "begin": 0, "end": 3, "every": 1},
    }

    model.fit(data, batch_size=2, epochs=2, verbose=0, callbacks=[SparsityCallback(config)])

    assert counts(model.network) == (16, 16)
