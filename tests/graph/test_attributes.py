"""A rewrite takes every attribute into account, or leaves the operator as it is."""

import numpy as np
import paddle
import pytest
from helpers import assert_close, values
from paddle import inference, nn, static

import sparse_layers as sl
from sparse_layers._paddle.old_ir import tracing_old_ir
from sparse_layers._paddle.operators import Value, from_old_ir
from sparse_layers.graph import meanings


def append(kind, inputs, **attributes):
    """Add an operator as Paddle 1 wrote it."""
    block = static.default_main_program().current_block()
    output = block.create_var(name=paddle.utils.unique_name.generate(kind), dtype="float32")
    block.append_op(type=kind, inputs=inputs, outputs={"Out": output}, attrs=attributes)
    return output


class Traced(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.fc, self.function = nn.Linear(8, 8), function
        self.register_buffer("number", paddle.to_tensor([41.0]))

    def forward(self, x):
        return self.function(self, x)


def served(prefix, x):
    config = inference.Config(f"{prefix}.pdmodel", f"{prefix}.pdiparams")
    config.disable_glog_info()
    config.switch_ir_optim(False)
    getattr(config, "disable_mkldnn", lambda: None)()
    predictor = inference.create_predictor(config)
    predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(x)
    predictor.run()
    return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()


@pytest.mark.usefixtures("kernels_win")
@pytest.mark.parametrize(("first", "second"), [(0.25, 1.0), (1.0, 3.0)])
def test_attention_keeps_the_factor_of_an_old_matmul(first, second, tmp_path):
    def attention(m, x):
        scores = append("matmul", {"X": m.fc(x), "Y": x}, transpose_Y=True, alpha=first)
        return append("matmul", {"X": nn.functional.softmax(scores), "Y": x}, alpha=second)

    x = np.random.normal(size=[2, 2, 5, 8]).astype("float32")
    model = sl.finalize(sl.sparsify(Traced(attention)))
    with tracing_old_ir():
        paddle.jit.save(model, str(tmp_path / "source"), [static.InputSpec(x.shape)])

    fast = sl.accelerate(sl.load_program(tmp_path / "source"), x)
    sl.export(fast, tmp_path / "fast", pdmodel=True)

    weights = np.exp(first * values(model.fc(paddle.to_tensor(x))) @ x.swapaxes(2, 3))
    expected = second * weights / weights.sum(-1, keepdims=True) @ x
    assert_close(served(tmp_path / "fast", x), expected)


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (lambda m, x: x / m.number, lambda x: x / 41),
        (lambda m, x: (x - m.number) * (m.number / 10), lambda x: (x - 41) * np.float32(4.1)),
        (lambda m, x: (m.number - x) / m.number + m.number, lambda x: (41 - x) / 41 + 41),
    ],
)
def test_arithmetic_with_a_number_keeps_every_bit(function, reference, tmp_path):
    x = np.arange(4096, dtype="float32") * 41
    paddle.jit.save(Traced(function), str(tmp_path / "net"), [static.InputSpec([None])])

    model = sl.load_program(tmp_path / "net")

    np.testing.assert_array_equal(values(model(paddle.to_tensor(x))), reference(x))
    assert not model.state_dict()  # which stored checkpoints of loaded models rely on


def test_a_norm_that_uses_the_batchs_statistics_is_not_folded(tmp_path):
    model = nn.Sequential(nn.Conv2D(4, 4, 1), nn.BatchNorm2D(4, use_global_stats=False))
    x = paddle.randn([3, 4, 5, 5]) * 3 + 2
    y = values(model[0](x))
    sl.export(model, tmp_path / "net", [x])

    output = sl.load_program(tmp_path / "net")(x)

    assert_close(output, (y - y.mean((0, 2, 3), keepdims=True)) / y.std((0, 2, 3), keepdims=True))


@pytest.mark.parametrize(
    ("kind", "attributes", "is_known"),
    [
        ("hard_swish", {"threshold": 6.0, "scale": 6.0, "offset": 3.0, "use_mkldnn": True}, True),
        ("hard_swish", {"threshold": 6.0, "scale": 5.0, "offset": 3.0}, False),
        ("swish", {"beta": 1.702}, False),
        ("relu6", {"threshold": 4.0}, False),
        ("relu", {"out_threshold": 2.5, "fuse_activation": "", "fuse_brelu_threshold": 6.0}, True),
        ("relu", {"fuse_activation": "tanh"}, False),
        ("fc", {"padding_weights": False}, True),
        ("fc", {"padding_weights": True}, False),
    ],
)
def test_only_attributes_that_change_the_result_stop_a_rewrite(kind, attributes, is_known):
    slot = "Input" if kind == "fc" else "X"
    operator = from_old_ir(kind, {slot: [Value("x")]}, {"Out": [Value("y")]}, attributes)

    assert meanings.is_known(operator) == is_known
