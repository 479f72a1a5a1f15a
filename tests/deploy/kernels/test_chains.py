"""Layers that a saved program runs as one operator give what they give one by one."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from helpers import PADDLE_3, assert_matches, run_python, values
from hypothesis import given
from hypothesis import strategies as st
from kernel_helpers import (
    PATHS,
    SUFFIX,
    THREADS,
    normal,
    operators_in,
    predict,
    reusing_fixtures,
    running_on,
    with_lifelike_norms,
)
from paddle import inference, nn
from paddle.nn import functional as F
from paddle.static import InputSpec
from random_chains import ATTENTION, EPSILON, LAYER_NORM, SCALE, RandomChain

import sparse_layers as sl
from sparse_layers._paddle import custom
from sparse_layers.deploy.kernels import fusion, operators

pytestmark = pytest.mark.usefixtures("kernels_win")


def call_for(chain):
    operands, factors, numbers = [], [], []
    for link, arrays, _ in chain.layers:
        (factors if link.kind == LAYER_NORM else operands).extend(arrays)
        numbers += {LAYER_NORM: [EPSILON], ATTENTION: [SCALE]}.get(link.kind, [])
    spare = np.zeros(1, "float32")  # Paddle takes no empty input
    x, table, *operands = map(
        paddle.to_tensor, (chain.x, np.hstack([*factors, spare]), *operands, spare)
    )
    links = [layer.link for layer in chain.layers]
    return operators.chain(x, links, operands, table, list(map(len, factors)), numbers)


@pytest.mark.parametrize("path", PATHS)
@reusing_fixtures
@given(seed=st.integers(0, 2**16), is_tokens=st.booleans(), is_int8=st.booleans(), threads=THREADS)
def test_a_random_chain_matches_numpy(path, seed, is_tokens, is_int8, threads):
    sl.load_kernels()
    chain = RandomChain(np.random.default_rng(seed), is_tokens, is_int8, side=50)

    with running_on(path, threads):
        y = values(custom.run(*call_for(chain)))

    (np.testing.assert_array_equal if is_int8 else assert_matches)(y, chain.y)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("links", lambda links: links[:-1]),
        ("links", lambda links: [9, *links[1:]]),
        ("links", lambda links: [links[0], 0, *links[2:]]),
        ("steps", lambda steps: steps[:-1]),
        ("steps", lambda steps: ["add"] * len(steps)),
    ],
)
def test_a_malformed_chain_is_refused(name, change):
    sl.load_kernels()
    call = call_for(RandomChain(np.random.default_rng(0), is_tokens=True, is_int8=True))
    call.attributes[name] = change(call.attributes[name])

    with pytest.raises(ValueError, match="malformed"):
        custom.run(*call)


def exported(model, inputs, prefix, shapes=None):
    fast = sl.accelerate(
        with_lifelike_norms(model), inputs, precision="int8", max_error=1, tune=False
    )
    sl.export(fast, prefix, list(map(InputSpec, shapes or [x.shape for x in inputs])))
    return str(prefix)


def ours_in(prefix):
    names = (name for name in operators_in(prefix) if name.startswith("sparse_layers_"))
    return sorted({name.removeprefix("sparse_layers_") for name in names} - {"input"})


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 2048, activation="gelu"), 2)


def mobile_features():
    return paddle.vision.models.mobilenet_v2(scale=0.5).features[:5]


def bottlenecks():
    model = paddle.vision.models.ResNet(paddle.vision.models.resnet.BottleneckBlock, 18)
    return nn.Sequential(model.conv1, model.bn1, model.relu, model.maxpool, model.layer1)


# The inputs are too large for any cache, so that the chains run in pieces.
@pytest.mark.parametrize(
    ("build", "example", "served"),
    [
        (encoder, [1, 9, 32], [5, 70, 32]),
        (mobile_features, [1, 3, 32, 32], [2, 3, 250, 301]),
        (bottlenecks, [1, 3, 32, 32], [2, 3, 250, 301]),
    ],
)
def test_a_whole_model_is_one_chain_with_the_same_bits(
    build, example, served, tmp_path, monkeypatch
):
    model, x = with_lifelike_norms(build()), paddle.randn(served)
    fast = sl.accelerate(model, paddle.randn(example), precision="int8", max_error=1, tune=False)
    spec = [InputSpec([a if a == b else None for a, b in zip(example, served)])]

    sl.export(fast, joined := str(tmp_path / "joined"), spec)
    monkeypatch.setattr(fusion, "join_chains", lambda graph: {})
    sl.export(fast, apart := str(tmp_path / "apart"), spec)

    assert ours_in(joined) == ["chain"]
    assert "chain" not in ours_in(apart)
    (y,) = predict(joined, x)
    np.testing.assert_array_equal(y, predict(apart, x)[0])
    np.testing.assert_array_equal(y[1:2], predict(joined, x[1:2])[0])
    expected = values(model(x))
    assert np.linalg.norm(y - expected) < 0.1 * np.linalg.norm(expected)


def test_predictors_that_share_their_weights_may_run_on_any_thread(tmp_path):
    prefix = exported(encoder(), [paddle.randn([1, 9, 32])], tmp_path / "net", [[1, None, 32]])
    inputs = [normal((1, 40 + 30 * i, 32), i) for i in range(4)]
    config = inference.Config(prefix + SUFFIX, prefix + ".pdiparams")
    config.disable_glog_info()
    first = inference.create_predictor(config)

    def serve(predictor, x):
        outputs = []
        for _ in range(5):
            predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(x)
            predictor.run()
            outputs.append(
                predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
            )
        return outputs

    with ThreadPoolExecutor(4) as pool:
        served = list(pool.map(serve, [first.clone() for _ in inputs], inputs))

    for x, outputs in zip(inputs, served):
        np.testing.assert_array_equal(outputs, predict(prefix, paddle.to_tensor(x)) * 5)


class Branches(nn.Layer):
    def __init__(self, wiring):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(8, 8) for _ in range(3))
        self.attention, self.wiring = nn.MultiHeadAttention(8, 2), wiring

    def forward(self, x, other):
        return self.wiring(self, x, other)


def inner_value_returned(m, x, other):
    inner = m.b(m.a(x))
    return m.c(inner) + other, inner


def two_sources(m, x, other):
    return m.c(m.a(x) + m.b(other))


def residual_from_outside(m, x, other):
    return m.c(m.b(m.a(x)) + other)


def inner_value_in_a_detour(m, x, other):
    inner = m.a(x)
    return m.c(m.b(inner) + F.tanh(inner * other))


def cross_attention(m, x, other):
    return m.attention(x, other, other)


def masked_attention(m, x, other):
    return m.attention(x, attn_mask=other[:, :, :5].unsqueeze(1))


@pytest.mark.parametrize(
    ("wiring", "expected"),
    [
        (inner_value_returned, ["chain", "layer"]),
        (two_sources, ["chain", "layer"]),
        (residual_from_outside, ["chain"]),
        (inner_value_in_a_detour, ["chain", "layer"]),
        (cross_attention, ["attention", "layer"]),
        (masked_attention, ["chain"]),
    ],
)
@pytest.mark.parametrize("batches", [(3, 3), (3, 1), (1, 3)], ids=str)
def test_a_chain_holds_what_it_can_and_broadcasts_as_its_layers_do(
    wiring, expected, batches, tmp_path
):
    model, inputs = Branches(wiring), [paddle.randn([n, 5, 8]) for n in batches]

    prefix = exported(model, [paddle.randn([2, 5, 8])] * 2, tmp_path / "net", [[None, 5, 8]] * 2)

    assert ours_in(prefix) == expected
    outputs = [paddle.utils.flatten(m(*inputs)) for m in (paddle.jit.load(prefix), model)]
    for y, exact in zip(*outputs):
        assert y.shape == exact.shape
        assert (y - exact).norm() < 0.05 * exact.norm()


PEAK_GROWTH = """
import resource, sys, paddle, sparse_layers as sl
sl.load_kernels()
model, x = paddle.jit.load(sys.argv[1]), paddle.ones([64, 512, 64])
with paddle.no_grad():
    model(x[:1], x[:1])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model(x, x[:1])
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 // (4 * 64 * 512 * 64))
"""


class Deep(nn.Sequential):
    def forward(self, x, positions):
        return nn.Sequential.forward(self, self[0](x) + positions)


@pytest.mark.slow
def test_a_chain_that_broadcasts_does_not_keep_every_output(tmp_path):
    model, example = Deep(*(nn.Linear(64, 64) for _ in range(30))), [paddle.randn([2, 512, 64])] * 2

    prefix = exported(model, example, tmp_path / "net", [[None, 512, 64]] * 2)

    assert ours_in(prefix) == ["chain"]
    assert int(run_python("-c", PEAK_GROWTH, prefix).split()[-1]) < 10  # in outputs of one layer


@pytest.mark.skipif(not PADDLE_3, reason="Paddle 2.6 refuses an empty result of a custom operator")
def test_an_empty_batch_passes_a_chain(tmp_path):
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 4))

    prefix = exported(model, [paddle.randn([2, 8])], tmp_path / "net", [[None, 8]])

    assert paddle.jit.load(prefix)(paddle.zeros([0, 8])).shape == [0, 4]
