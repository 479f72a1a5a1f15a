"""PaddleFormers' own Trainer drives, resumes and saves a sparse model."""

from typing import ClassVar

import paddle
import pytest
from language_models import SIZES, TrainerTests
from toolkit_helpers import STRICT, is_two_of_four

pytestmark = STRICT


@pytest.fixture(autouse=True)
def _runs_on_a_cpu(monkeypatch):
    """The Trainer waits for its device, which Paddle refuses to do for a CPU."""
    monkeypatch.setattr(paddle.device, "synchronize", lambda *args: None)
    paddle.distributed.fleet.init(is_collective=True)  # which loading a flex checkpoint needs


@pytest.fixture(params=["flex_checkpoint", "unified_checkpoint", "sharding_io"])
def fmt(request):
    # The Trainer cannot resume from the last format if it also converts to Hugging Face's layout.
    converts = dict.fromkeys(["save_to_hf", "convert_from_hf"], request.param != "sharding_io")
    return converts | dict.fromkeys(
        ["save_checkpoint_format", "load_checkpoint_format"], request.param
    )


class TestPaddleFormers(TrainerTests):
    toolkit = "paddleformers"
    model_settings: ClassVar = {"_attn_implementation": "eager", "fuse_rms_norm": False}
    trainer_settings: ClassVar = {"amp_master_grad": False}

    def test_stacked_experts_are_pruned_and_routers_are_not(self, tmp_path):
        experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}
        module = self.module("transformers.gpt_oss.modeling")
        model = module.GptOssForCausalLM(
            module.GptOssConfig(**SIZES, **experts, **self.model_settings)
        )

        self.trained(tmp_path, {"pattern": "2:4"}, lambda: model, save_strategy="no")

        state = {key: own.numpy() for key, own in model.state_dict().items()}
        stacked = [own for key, own in state.items() if ".experts." in key]
        routers = [own for key, own in state.items() if key.endswith("router.weight")]
        assert [is_two_of_four(own, 1) for own in stacked if own.ndim == 3] == [True] * 4
        assert [own.all() for own in routers] == [True] * 2
