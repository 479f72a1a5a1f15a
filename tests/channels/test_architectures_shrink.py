"""Networks of each kind shrink, and compute what their masked sources do at any size."""

import pytest
from architectures import CASES, IMAGES, TWO_SIZES, Case, noise
from channel_helpers import assert_shrinks, with_live_signal
from channel_networks import Decoder, EinsumHeads, LlamaBlock, MergedHeads
from paddle.static import InputSpec
from program_helpers import exported

import sparse_layers as sl


def on_tokens(make, width):
    calls = [[noise(2, 5, width)], [noise(3, 11, width)]]
    return Case(make, [InputSpec([None, None, width], name="x")], calls)


# With the share of the weights that is left at most.
NETWORKS = {
    "ResNet": (CASES["ResNet"], 0.3),
    "ViT": (CASES["ViT"], 0.75),
    "BERT": (CASES["BERT"], 0.68),  # with a copy of its tied embedding
    "CRNN": (CASES["CRNN"], 0.9),
    "YOLO": (CASES["YOLO"], 0.35),
    "Conformer": (CASES["Conformer"], 0.91),
    "Llama": (on_tokens(LlamaBlock, 64), 0.5),
    "heads in the batch": (on_tokens(MergedHeads, 16), 0.5),
    "einsum": (on_tokens(EinsumHeads, 16), 0.5),
    "decoder": (Case(Decoder, IMAGES, TWO_SIZES), 0.3),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_half_the_channels_go_and_the_outputs_stay(name, tmp_path):
    case, at_most = NETWORKS[name]
    model = with_live_signal(case.make(), case.inputs[0])

    sl.sparsify(model, sl.Channels(0.5), example=case.inputs[0])

    assert_shrinks(model, case.specs, case.inputs, tmp_path, at_most=at_most)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Llama", "decoder"])
def test_onnx_gets_the_smaller_model_by_default(name, tmp_path):
    case, at_most = NETWORKS[name]
    model = with_live_signal(case.make(), case.inputs[0])

    sl.sparsify(model, sl.Channels(0.5), example=case.inputs[0])

    assert_shrinks(model, case.specs, case.inputs, tmp_path, at_most=at_most, onnx=True)


@pytest.mark.parametrize("name", ["ViT", "Llama", "decoder"])
def test_a_loaded_program_needs_no_example_and_no_spec(name, tmp_path):
    case, at_most = NETWORKS[name]
    source = with_live_signal(case.make(), case.inputs[0])
    model = sl.load_program(exported(source, case.specs, tmp_path / "source"))

    sl.sparsify(model, "50% channels")

    assert_shrinks(model, None, case.inputs, tmp_path, at_most=at_most)
