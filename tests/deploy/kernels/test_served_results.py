"""A saved program computes what its model does, however the predictor is set."""

import numpy as np
import paddle
import pytest
from helpers import PADDLE_3, values
from paddle import inference, nn
from paddle.static import InputSpec
from random_networks import OwnConv, random_network

import sparse_layers as sl

pytestmark = pytest.mark.usefixtures("kernels_win")


def without_onednn(config):
    getattr(config, "disable_mkldnn", lambda: None)()


def with_onednn(config):
    config.enable_mkldnn()


def unoptimised(config):
    config.enable_mkldnn()
    config.switch_ir_optim(False)


def as_paddleocr_does(config):
    config.enable_mkldnn()
    config.set_mkldnn_cache_capacity(10)
    config.enable_memory_optim(config.prog_file().endswith(".pdmodel"))  # which PIR refuses


def on_the_other_executor(config):
    config.enable_mkldnn()
    config.enable_new_executor(not config.prog_file().endswith(".json"))


SETTINGS = [
    None,
    without_onednn,
    with_onednn,
    unoptimised,
    as_paddleocr_does,
    on_the_other_executor,
]
FORMATS = [".json", ".pdmodel"] if PADDLE_3 else [".pdmodel"]


def server(layer, shape, prefix, suffix=FORMATS[0], settings=(with_onednn,)):
    """Export a layer, and return for each setting a function that runs it in a predictor."""
    sl.export(layer, prefix, [InputSpec(shape)], pdmodel=suffix == ".pdmodel")

    def serving(setting):
        config = inference.Config(f"{prefix}{suffix}", f"{prefix}.pdiparams")
        config.disable_glog_info()
        setting and setting(config)
        predictor = inference.create_predictor(config)

        def run(x):
            predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(x)
            predictor.run()
            return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()

        return run

    return map(serving, settings)


def error_of(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("seed", range(8))
def test_a_random_network_is_served_right_twice_under_each_setting(seed, suffix, tmp_path):
    model, shape, inputs = random_network(seed, own_format=suffix == FORMATS[0])
    sl.sparsify(model, sl.Block(0.5, (1, 4)))
    precision, limit = ("int8", 0.05) if seed % 3 else ("float32", 1e-4)
    expected = [values(model(paddle.to_tensor(x))) for x in inputs]

    fast = sl.accelerate(model, inputs[0], precision=precision)

    for setting, run in zip(SETTINGS, server(fast, shape, tmp_path / "net", suffix, SETTINGS)):
        for x, y in zip(inputs, expected):
            assert error_of(run(x), y) < limit, setting


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_another_predictor_on_channels_last_images_changes_nothing(layout, suffix, tmp_path):
    convs = [nn.Conv2D(16, 16, 3, padding=1, data_format=layout) for _ in range(2)]
    pool = nn.AvgPool2D(3, 1, 1, data_format=layout)
    model = sl.sparsify(nn.Sequential(nn.ELU(), convs[0], pool, convs[1], nn.ELU()))
    x = paddle.randn([1, 16, 24, 24] if layout == "NCHW" else [1, 24, 24, 16])
    dense = nn.Conv2D(8, 8, 2, 2, bias_attr=False, data_format="NHWC")
    (other,) = server(dense, [1, 4, 4, 8], tmp_path / "other")
    (run,) = server(sl.accelerate(model, x), x.shape, tmp_path / "net", suffix)

    for _ in range(2):
        assert other(np.ones([1, 4, 4, 8], "float32")).shape == (1, 2, 2, 8)
        assert error_of(run(values(x)), values(model(x))) < 1e-4


class Resized(nn.Layer):
    def forward(self, x):
        return nn.functional.interpolate(x, paddle.shape(x)[2:] + 3)


class Halves(nn.Layer):
    def forward(self, x):
        return (x.sign() / 2 + 2).round()


class Branching(nn.Layer):
    def forward(self, x):
        if x.sum() > -1e9:
            x = nn.functional.max_pool2d(x, 3, 1, 1, data_format="NHWC").tanh()
        return x


@pytest.mark.parametrize(
    "middle",
    [
        lambda: nn.Upsample(size=[12, 10]),
        lambda: nn.Upsample(scale_factor=0.7, mode="bilinear", align_corners=True),
        lambda: nn.Upsample(scale_factor=2, data_format="NHWC"),
        Resized,
        Branching,
        lambda: nn.Sequential(OwnConv(8, 8, 1), nn.LeakyReLU(0.1)),
        lambda: nn.AvgPool2D(3, 3, ceil_mode=True, exclusive=False),
        lambda: nn.AvgPool2D(3, 2, 1, ceil_mode=True, exclusive=False, data_format="NHWC"),
        lambda: nn.AvgPool2D(3, 2, 1, exclusive=False),
        lambda: nn.AvgPool2D(3, 2, "SAME", exclusive=False),
        lambda: nn.AvgPool2D(3, 2, [0, 1, 0, 1], exclusive=False),
        lambda: nn.AvgPool2D(3, 2, 1, ceil_mode=True),
        lambda: nn.MaxPool2D(3, 2, 1, ceil_mode=True),
        lambda: nn.AdaptiveAvgPool2D(3),
        Halves,
    ],
)
def test_what_onednn_gets_wrong_in_a_dense_model_is_served_right(middle, tmp_path):
    model = sl.sparsify(nn.Sequential(nn.Conv2D(8, 8, 1), middle()))
    x = paddle.randn([2, 8, 10, 8])

    (run,) = server(sl.accelerate(model, x), [None, 8, None, 8], tmp_path / "net")

    assert error_of(run(values(x)), values(model(x))) < 1e-4


def test_an_input_may_be_an_output_too(tmp_path):
    class Echo(nn.Sequential):
        def forward(self, x):
            return x, self[0](x)

    x = paddle.randn([2, 8])

    (run,) = server(sl.accelerate(sl.sparsify(Echo(nn.Linear(8, 8))), x), x.shape, tmp_path / "net")

    np.testing.assert_array_equal(run(values(x)), values(x))
