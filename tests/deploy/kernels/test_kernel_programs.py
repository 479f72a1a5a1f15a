"""Programs saved from `accelerate`'s copy: what is fused, and serving in a new process."""

import numpy as np
import paddle
import pytest
from helpers import PADDLE_3, ROOT, assert_matches, run_python, values
from kernel_helpers import operators_in, predict, saved, with_lifelike_norms
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec

import sparse_layers as sl

pytestmark = pytest.mark.usefixtures("kernels_win")
FUSIBLE = {"add", "batch_norm", "dropout", "relu", "relu6", "hardswish", "silu", "swish", "gelu"}
FUSIBLE |= {"multiply", "sigmoid", "hardsigmoid", "pool2d", "layer_norm", "softmax", "transpose"}


def left_unfused(prefix):
    return sorted(name for name in operators_in(prefix) if name in FUSIBLE)


class OwnConv(nn.Conv2D):
    """Stays dense, since it has a forward of its own."""

    def forward(self, x):
        return nn.Conv2D.forward(self, x)


class Wired(nn.Layer):
    def __init__(self, wiring, data_format="NCHW"):
        super().__init__()
        self.a, self.b = (nn.Conv2D(8, 8, 3, padding=1, data_format=data_format) for _ in "ab")
        self.norm, self.fc = nn.BatchNorm2D(8, data_format=data_format), nn.Linear(8, 8)
        self.dense = OwnConv(8, 8, 3, padding=1, data_format=data_format)
        self.depthwise = nn.Conv2D(8, 8, 3, padding=1, groups=8, data_format=data_format)
        self.gain, self.gains = self.create_parameter([1]), self.create_parameter([8, 1, 1])
        self.layer_norm = nn.LayerNorm(8)
        self.drop, self.wiring = nn.Dropout(), wiring

    def forward(self, x):
        return self.wiring(self, x)


def basic_block(m, x):
    return F.relu(m.norm(m.b(F.relu(m.a(x)))) + x)


def two_branches(m, x):
    return F.relu6(m.a(x) + m.norm(m.b(x)))


def between_dense_layers(m, x):
    skip = m.dense(x)
    return m.dense(F.hardswish(m.a(skip) + skip))


def both_gelus(m, x):
    return F.gelu(m.drop(m.fc(F.gelu(m.a(x)))), approximate=True)


def read_twice(m, x):
    y = m.a(x)
    return F.relu(y) * y


def also_returned(m, x):
    y = m.a(x)
    return F.silu(y), y


def added_to_itself(m, x):
    y = m.a(x)
    return y + y


def norm_after_activation(m, x):
    return m.norm(F.silu(m.a(x)))


def two_activations(m, x):
    return F.relu(m.norm(F.silu(m.a(x))))


def sum_after_activation(m, x):
    return F.relu(m.a(x)) + x


def learnt_affine_steps(m, x):
    return m.gains * F.hardswish(m.gain * m.depthwise(x) + m.gains) + m.gain


def constant_affine_steps(m, x):
    return 2 - F.sigmoid((m.a(x) + 1) * 3 + x) / 4


def factors_along_the_width(m, x):
    return m.a(x) * m.gains.reshape([8])


def squeeze_and_excite(m, x):
    y = m.depthwise(x)
    return y * F.hardsigmoid(m.b(F.relu(m.a(F.adaptive_avg_pool2d(y, 1)))), 0.2, 0.5)


def pools(m, x):
    y = m.a(x)
    means = F.avg_pool2d(y, 2), F.avg_pool2d(y, 3, 1, 1), F.avg_pool2d(y, [9, 2])
    return F.max_pool2d(y, 3, 2, 1), F.max_pool2d(y, 3, 2, ceil_mode=True), *means


def gate_from_one_image(m, x):
    y = m.depthwise(x)
    return y * m.a(F.adaptive_avg_pool2d(y[:1], 1))


def softmaxes(m, x):
    return F.softmax(m.a(x)), F.softmax(m.b(x), axis=1)


def layer_norms(m, x):
    y = m.fc(x)
    return m.layer_norm(y + x), F.layer_norm(y, [8, 8])


def attention(m, x):
    q, k, v = (layer(x).transpose([0, 2, 1, 3]) for layer in (m.a, m.b, m.fc))
    scores = (q * 0.5) @ k.transpose([0, 1, 3, 2]) / 3 + x[:, :1, :1]
    return (m.drop(F.softmax(scores)) @ v).transpose([0, 2, 1, 3])


def attention_with_its_weights(m, x):
    weights = F.softmax(paddle.matmul(m.a(x), x, transpose_y=True))
    return weights @ x, weights


def softmax_over_queries(m, x):
    return F.softmax(m.a(x) @ x, axis=2) @ x


def written_in_place(m, x):
    skip = x.exp()
    y = m.a(skip)
    skip[:, 0] = 5
    return F.relu(y), skip.tanh()


def norm_across_tokens(m, x):
    return m.norm(m.fc(x))


def broadcast_sum(m, x):
    return F.relu(m.a(x) + x.mean(axis=1, keepdim=True))


def scaled_dropout(m, x):
    return F.dropout(m.a(x), training=False, mode="downscale_in_infer")


def read_in_a_branch(m, x):
    y = m.a(x)
    z = F.relu(y)
    if x.sum() > -1e9:
        z = z * y
    return z


@pytest.mark.parametrize(
    ("wiring", "left"),
    [
        (basic_block, []),
        (two_branches, []),
        (both_gelus, []),
        (read_twice, ["multiply", "relu"]),
        (also_returned, ["silu"]),
        (added_to_itself, ["add"]),
        (norm_after_activation, []),
        (two_activations, ["relu"]),
        (sum_after_activation, ["add"]),
        (learnt_affine_steps, []),
        (constant_affine_steps, []),
        (factors_along_the_width, ["multiply"]),
        (squeeze_and_excite, []),
        (gate_from_one_image, ["multiply", "pool2d"]),
        (softmaxes, ["softmax"]),
        (pools, ["pool2d", "pool2d"]),
        (layer_norms, ["add", "layer_norm"]),
        (attention, []),
        (attention_with_its_weights, ["softmax"]),
        (softmax_over_queries, ["softmax"]),
        (written_in_place, ["relu"] if PADDLE_3 else []),  # 2.6 writes into a new value
        (norm_across_tokens, ["batch_norm"]),
        (broadcast_sum, ["add", "relu"]),
        (scaled_dropout, ["dropout"]),
        (read_in_a_branch, ["relu"]),
    ],
)
def test_only_what_is_safe_is_fused(wiring, left, tmp_path):
    model, x = Wired(wiring), paddle.randn([2, 8, 8, 8])

    prefix = saved(model, x, tmp_path)

    assert left_unfused(prefix) == left
    outputs, expected = predict(prefix, x), paddle.utils.flatten(model(x))
    assert len(outputs) == len(expected)
    for pair in zip(outputs, expected):
        assert_matches(*pair)


def linear_after_dense(m, x):
    return m.dense(m.fc(m.dense(x)))


@pytest.mark.parametrize(
    ("data_format", "shape"),
    [
        ("NCHW", [2, 8, 5, 8]),
        ("NHWC", [2, 5, 7, 8]),
        ("NHWC", [8] * 4),
    ],
)
@pytest.mark.parametrize("wiring", [basic_block, between_dense_layers, linear_after_dense])
def test_onednn_may_run_the_layers_around_a_kernel(wiring, data_format, shape, tmp_path):
    model, x = Wired(wiring, data_format), paddle.randn(shape)

    assert_matches(predict(saved(model, x, tmp_path), x, onednn=True)[0], model(x))


def sum_with_first_image(m, x):
    return F.relu(m.a(x) + x[: x.shape[0] // 3])


def test_a_sum_of_unknown_sizes_may_turn_out_to_broadcast(tmp_path):
    model, x = Wired(sum_with_first_image), paddle.randn([3, 8, 4, 4])

    prefix = saved(model, x, tmp_path, [None, 8, 4, 4])

    assert left_unfused(prefix) == []
    assert_matches(predict(prefix, x)[0], model(x))


def test_saving_leaves_the_eager_copy_as_it_was(tmp_path):
    model, x = with_lifelike_norms(sl.sparsify(Wired(basic_block))), paddle.randn([1, 8, 4, 4])
    fast = sl.accelerate(model, x)

    for name in "ab":
        paddle.jit.save(fast, str(tmp_path / name), input_spec=[InputSpec(x.shape)])
        assert_matches(fast(x), model(x))
        assert_matches(paddle.jit.load(str(tmp_path / name))(x), model(x))


SERVE = """
import sys, numpy as np, paddle, sparse_layers as sl
from deploy.kernels.kernel_helpers import predict
sl.load_kernels()
for prefix in sys.argv[1:]:
    x = paddle.to_tensor(np.load(prefix + ".x.npy"))
    np.save(prefix + ".y.npy", [predict(prefix, x, onednn)[0] for onednn in (False, True)])
"""


@pytest.mark.slow
def test_whole_models_serve_other_sizes_in_a_new_process_on_another_path(tmp_path):
    block = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu")
    cases = [
        (paddle.vision.models.resnet18(num_classes=8), [1, 3, 32, 32], [2, 3, 48, 40]),
        (nn.TransformerEncoder(block, 2), [1, 5, 32], [3, 17, 32]),
    ]
    expected = {}
    for model, example, served in cases:
        shape = [a if a == b else None for a, b in zip(example, served)]
        prefix = saved(model, paddle.randn(example), tmp_path / type(model).__name__, shape)
        x = paddle.randn(served)
        np.save(prefix + ".x.npy", values(x))
        expected[prefix] = values(model(x))

    run_python("-c", SERVE, *expected, env={"SPARSE_LAYERS_ISA": "portable"})

    for prefix, y in expected.items():
        assert_matches(np.load(prefix + ".y.npy"), np.stack([y, y]))


@pytest.mark.parametrize(
    "name", ["kernels-v1", "kernels-v2", "gate-average-softmax", "input-resize", "chain"]
)
def test_a_stored_program_still_runs(name):
    folder = ROOT / "tests" / "stored" / name
    sl.load_kernels()

    (y,) = predict(
        str(folder / f"paddle{2 + PADDLE_3}"), paddle.to_tensor(np.load(folder / "x.npy"))
    )

    assert_matches(y, np.load(folder / "y.npy"))


class Within(nn.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("wrap", [lambda fast: fast, Within, paddle.jit.to_static])
@pytest.mark.parametrize("save", [sl.export, paddle.jit.save])
def test_each_way_to_save_gives_the_fused_program(save, wrap, precision, tmp_path):
    model = with_lifelike_norms(sl.sparsify(Wired(basic_block), sl.Block(0.5, (1, 4))))
    x = paddle.randn([1, 8, 4, 4])
    fast = sl.accelerate(model, x, precision=precision)
    expected = values(fast(x))

    save(wrap(fast), prefix := str(tmp_path / "net"), [InputSpec(x.shape)])

    assert left_unfused(prefix) == []
    assert_matches(predict(prefix, x)[0], expected)


def test_an_int8_program_is_small_and_can_be_inspected(tmp_path, inspect):
    model, x = sl.sparsify(nn.Linear(512, 512), sl.Block(0.75, (1, 4))), paddle.randn([4, 512])

    sl.export(sl.accelerate(model, x, precision="int8"), tmp_path / "net", [x])

    assert (tmp_path / "net.pdiparams").stat().st_size < 0.1 * 4 * 512 * 512
    status, found = inspect(tmp_path / "net")
    (weight,) = found["weights"]
    assert (status, weight["dtype"], weight["pattern"]) == (0, "int8", "75% blocks of 1x4")


def test_onnx_has_no_place_for_the_kernels(tmp_path):
    x = paddle.randn([4, 8])

    with pytest.raises(ValueError, match="ONNX"):
        sl.export(sl.accelerate(sl.sparsify(nn.Linear(8, 8)), x), tmp_path / "net.onnx", [x])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "spec", [InputSpec([None, 4]), InputSpec([None, 8], "float64"), InputSpec([])], ids=str
)
def test_a_spec_that_a_kernel_cannot_take_is_refused(spec, tmp_path):
    fast = sl.accelerate(sl.sparsify(nn.Linear(8, 8)), paddle.randn([2, 8]))

    with pytest.raises(ValueError, match="needs float32 with 8 inputs"):
        sl.export(fast, tmp_path / "net", [spec])


@pytest.mark.parametrize("shape", [[2, 8, 2, 2], [None, 8, None, None]])
def test_a_window_may_overhang_by_less_than_its_stride(shape, tmp_path):
    model = nn.Sequential(nn.Conv2D(8, 8, 1), nn.MaxPool2D(3, 2))
    x = paddle.randn([2, 8, 2, 2])

    prefix = saved(model, x, tmp_path, shape)

    assert left_unfused(prefix) == []
    assert_matches(predict(prefix, x)[0], values(model[0](x)).max((2, 3), keepdims=True))


@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_an_overhanging_convolution_reads_zeros(precision, groups):
    model = nn.Sequential(nn.Conv2D(8, 8, 1), nn.Conv2D(8, 8, 3, 2, groups=groups))
    model, x = sl.sparsify(model, sl.Block(0.5, (1, 4))), paddle.randn([2, 8, 2, 2])

    fast = sl.accelerate(model, x, precision=precision)

    weight, bias = values(model[1].weight)[..., :2, :2], values(model[1].bias)
    inputs = values(model[0](x)).reshape(2, groups, -1)
    expected = np.einsum("ngi,goi->ngo", inputs, weight.reshape(groups, 8 // groups, -1))
    assert sl.report(fast).layers[1].kernel == "sparse"
    np.testing.assert_allclose(
        values(fast(x)).reshape(2, 8), expected.reshape(2, 8) + bias, atol=0.1
    )


def test_a_window_that_never_fits_fails_when_served_and_not_when_saved(tmp_path):
    fast = sl.accelerate(sl.sparsify(nn.Conv2D(8, 8, 3)), paddle.randn([1, 8, 5, 5]))

    sl.export(fast, tmp_path / "net", [InputSpec([1, 8, 2, 5])])

    with pytest.raises(ValueError, match="spans 3 does not fit"):
        predict(str(tmp_path / "net"), paddle.randn([1, 8, 2, 5]))


class FrozenBackbone(nn.Layer):
    def __init__(self, backbone):
        super().__init__()
        self.backbone, self.head = backbone, nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))

    def forward(self, x):
        return self.head(self.backbone(x).detach())


def test_the_trainable_part_of_a_larger_model_keeps_paddles_operators(tmp_path):
    backbone = sl.sparsify(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.LayerNorm(8)))
    model = FrozenBackbone(sl.accelerate(backbone, paddle.randn([2, 8])))

    paddle.jit.save(model, str(tmp_path / "net"), [InputSpec([2, 8])])

    assert left_unfused(str(tmp_path / "net")) == ["add", "layer_norm"]


def test_inspect_names_packed_weights_and_spares_the_stem(tmp_path, inspect):
    model = nn.Sequential(("stem", nn.Conv2D(3, 16, 3)), ("body", nn.Conv2D(16, 16, 1)))
    x = paddle.randn([1, 3, 8, 8])
    fast = sl.accelerate(sl.sparsify(model, sl.Block(0.5, (1, 4))), x, precision="int8")
    sl.export(fast, tmp_path / "net", [x])

    status, text = inspect(tmp_path / "net", "--require", "0.5", as_json=False)

    stem, body = text.splitlines()[1:3]
    assert status == 0
    assert stem.startswith("stem.weight_packed")
    assert "input channels" in stem
    assert body.startswith("body.weight_packed")
    assert "which skip 50%" in body


class Pooling(nn.Layer):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(8, 8)

    def forward(self, q, k, v, mask):
        return self.out(F.softmax(paddle.matmul(q, k, transpose_y=True) + mask) @ v)


@pytest.mark.parametrize(("queries", "keys"), [(1, 6), (5, 1), (1, 1)])
def test_a_mask_may_turn_out_to_broadcast_a_query_or_a_key(queries, keys, tmp_path):
    model = sl.sparsify(Pooling())
    shapes = [2, 2, queries, 8], [2, 2, keys, 8], [2, 2, 6, 8], [2, 1, 5, 6]
    inputs = [paddle.randn(shape) for shape in shapes]
    specs = [*(InputSpec([None, 2, None, 8]) for _ in "qkv"), InputSpec([None, 1, None, None])]

    sl.export(sl.accelerate(model, inputs), prefix := str(tmp_path / "net"), specs)

    assert left_unfused(prefix) == []
    assert_matches(paddle.jit.load(prefix)(*inputs), model(*inputs))


def test_a_program_of_some_outputs_is_fused_too(tmp_path):
    model, x = sl.sparsify(Wired(softmaxes)), paddle.randn([2, 8, 4, 4])
    fast = paddle.jit.to_static(sl.accelerate(model, x), [InputSpec(x.shape)], full_graph=True)
    first = 0 if PADDLE_3 else fast(x)[0]

    paddle.jit.save(fast, prefix := str(tmp_path / "net"), output_spec=[first])

    assert left_unfused(prefix) == []
    (output,) = predict(prefix, x)
    assert_matches(output, model(x)[0])


LOAD = """
import sys, paddle
{}
try:
    print(paddle.jit.load(sys.argv[1])(paddle.ones([2, 8])).shape)
except Exception:
    print("raised")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "expected"), [("", "raised"), ("import sparse_layers", "[2, 8]")]
)
def test_opening_a_program_without_load_kernels_never_crashes(first, expected, tmp_path):
    prefix = saved(nn.Linear(8, 8), paddle.ones([2, 8]), tmp_path)

    assert expected in run_python("-c", LOAD.format(first), prefix)
