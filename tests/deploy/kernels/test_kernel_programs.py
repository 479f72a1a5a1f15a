"""Programs saved from `accelerate`'s copy: what is fused, and serving in a new process."""

import numpy as np
import paddle
import pytest
from helpers import PADDLE_3, ROOT, assert_matches, needs_paddle_3, run_python, values
from paddle import inference, nn
from paddle.nn import functional as F
from paddle.static import InputSpec

import sparse_layers as sl

pytestmark = pytest.mark.usefixtures("kernels_win")
SUFFIX = ".json" if PADDLE_3 else ".pdmodel"
FUSIBLE = {"add", "batch_norm", "dropout", "relu", "relu6", "hardswish", "silu", "swish", "gelu"}


def with_lifelike_norms(model):
    for name, tensor in model.state_dict().items():
        if len(tensor.shape) == 1:
            low = 0.5 if name.endswith(("_variance", "weight")) else -0.5
            tensor.set_value(np.random.uniform(low, low + 1, tensor.shape).astype("float32"))
    model.eval()
    return model


def saved(model, x, folder, shape=None):
    fast = sl.accelerate(sl.sparsify(with_lifelike_norms(model)), x)
    paddle.jit.save(fast, str(folder / "net"), input_spec=[InputSpec(shape or x.shape)])
    return str(folder / "net")


def left_unfused(prefix):
    program = paddle.jit.load(prefix).program()  # its operators die with it
    operators = program.global_block().ops
    names = [op.name().partition(".")[2].rstrip("_") if PADDLE_3 else op.type for op in operators]
    names = [{"elementwise_add": "add", "hard_swish": "hardswish"}.get(n, n) for n in names]
    return sorted(name for name in names if name in FUSIBLE)


def predict(prefix, x, onednn=False):
    config = inference.Config(prefix + SUFFIX, prefix + ".pdiparams")
    config.disable_glog_info()
    config.enable_mkldnn() if onednn else getattr(config, "disable_mkldnn", lambda: None)()
    predictor = inference.create_predictor(config)
    # By handles: on 2.6, `run([x])` returns oneDNN's own layout. Nothing of one run may stay.
    for array in (np.zeros(x.shape, "float32"), values(x)):
        predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(array)
        predictor.run()
    return [predictor.get_output_handle(n).copy_to_cpu() for n in predictor.get_output_names()]


class Wired(nn.Layer):
    def __init__(self, wiring, data_format="NCHW"):
        super().__init__()
        self.a, self.b = (nn.Conv2D(8, 8, 3, padding=1, data_format=data_format) for _ in "ab")
        self.norm, self.fc = nn.BatchNorm2D(8, data_format=data_format), nn.Linear(8, 8)
        self.dense = nn.Conv2D(8, 8, 3, padding=1, groups=8, data_format=data_format)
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


def out_of_order(m, x):
    return m.norm(F.silu(m.a(x)))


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
        (read_twice, ["relu"]),
        (also_returned, ["silu"]),
        (added_to_itself, ["add"]),
        (out_of_order, ["batch_norm"]),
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
        pytest.param("NHWC", [2, 5, 7, 8], marks=needs_paddle_3),
        pytest.param("NHWC", [8] * 4, marks=needs_paddle_3),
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
from deploy.kernels.test_kernel_programs import predict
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


def test_a_program_with_version_1_weights_still_runs():
    folder = ROOT / "tests" / "stored" / "kernels-v1"
    sl.load_kernels()

    (y,) = predict(
        str(folder / f"paddle{2 + PADDLE_3}"), paddle.to_tensor(np.load(folder / "x.npy"))
    )

    assert_matches(y, np.load(folder / "y.npy"))
