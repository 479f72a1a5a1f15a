"""Full-size networks shrink for each runtime. `make test-large-models` runs this file."""

import pytest
from architectures import IMAGES, noise
from channel_helpers import assert_shrinks, with_live_signal
from paddle import nn
from paddle.static import InputSpec
from paddle.vision import models

import sparse_layers as sl

# With the share of the weights that is left at most.
NETWORKS = {
    "resnet50": 0.55,
    "resnext50_32x4d": 0.55,
    "mobilenet_v2": 0.62,
    "mobilenet_v3_large": 0.56,
    "shufflenet_v2_x1_0": 0.7,
    "inception_v3": 0.55,
    "googlenet": 0.56,
    "densenet121": 0.6,
    "squeezenet1_1": 0.62,
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_of_paddles_loses_30_percent_of_its_channels(name, tmp_path):
    is_fixed = name.startswith(("googlenet", "shufflenet"))  # these take, or trace for, one size
    specs = [InputSpec([None, 3, 224, 224], name="x")] if is_fixed else IMAGES
    calls = [[noise(4, 3, 224, 224)], [noise(1, 3, 224, 224 if is_fixed else 256)]]
    model = with_live_signal(getattr(models, name)(), calls[0])

    sl.sparsify(model, sl.Channels(0.3), example=calls[0])

    assert_shrinks(model, specs, calls, tmp_path, at_most=NETWORKS[name], onnx=True)


@pytest.mark.parametrize("is_pre_norm", [False, True])
def test_an_encoder_loses_a_third_of_its_heads_and_neurons(is_pre_norm, tmp_path):
    block = nn.TransformerEncoderLayer(768, 12, 3072, normalize_before=is_pre_norm)
    calls = [[noise(2, 16, 768)], [noise(1, 40, 768)]]
    model = with_live_signal(nn.TransformerEncoder(block, 2), calls[0])

    sl.sparsify(model, sl.Channels(1 / 3), example=calls[0])

    specs = [InputSpec([None, None, 768], name="src")]
    assert_shrinks(model, specs, calls, tmp_path, at_most=2 / 3, onnx=True)
