"""PaddleFormers' own Trainer drives, resumes and saves a sparse model."""

from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import paddle
import pytest
from language_models import SIZES, TrainerTests, as_if_trained, logits
from paddleformers.nn.experts import MoeExperts
from toolkit_helpers import STRICT, is_two_of_four

import sparse_layers as sl
import sparse_layers.integrations.paddleformers  # which registers the stacked experts
from sparse_layers.integrations import load_adapters, mask_adapters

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


class Mixture(paddle.nn.Layer):
    """The toolkit's stacked experts behind a router. Its own such models need PaddleFleet."""

    def __init__(self):
        super().__init__()
        self.experts = MoeExperts(SimpleNamespace(**SIZES, num_experts=4, hidden_act="silu"))
        self.router = paddle.nn.Linear(SIZES["hidden_size"], 4)

    def forward(self, x):
        tokens = x.flatten(0, 1)
        shares, chosen = paddle.topk(paddle.nn.functional.softmax(self.router(tokens)), 2)
        return self.experts(tokens, chosen, shares).reshape(x.shape)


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

    def sparse_mixture(self):
        model = self.llama()
        for layer in model.model.layers:
            layer.mlp = Mixture()
        for name, own in model.named_parameters():
            if ".experts." in name:
                own.set_value(0.2 * paddle.randn(own.shape))
        return sl.finalize(sl.sparsify(model, include="*.experts"))

    def test_adapters_of_stacked_experts_train_and_merge_through_the_masks(self, tmp_path):
        model = self.with_adapters(self.sparse_mixture(), target_modules=[r".*\.experts"])
        before = logits(model)

        self.trained(tmp_path, {}, lambda: model, save_strategy="no")

        adapted, state = logits(model), model.model.state_dict()
        assert np.abs(adapted - before).max() > 1e-3
        by_hand, stacks = self.sparse_mixture(), {}
        for key, own in by_hand.state_dict().items():
            if ".experts." in key:
                a, b = (state[f"{key}_lora_{side}"].numpy() for side in "AB")
                assert b.any()
                stacks[key] = own.numpy() + (own.numpy() != 0) * (a @ b) * 8 / 4
                own.set_value(stacks[key])
        np.testing.assert_allclose(logits(by_hand), adapted, atol=1e-5)
        model.save_pretrained(str(tmp_path / "adapters"))
        loaded = load_adapters(self.sparse_mixture(), tmp_path / "adapters")
        unmerged = loaded.get_merge_state_dict(offload=False)
        loaded.merge()
        assert list(unmerged) == list(by_hand.state_dict())
        assert len(stacks) == 4
        for merged in (unmerged, loaded.model.state_dict(), loaded.get_merge_state_dict(False)):
            for key, expected in stacks.items():
                np.testing.assert_allclose(merged[key].numpy(), expected, atol=1e-6)
                assert is_two_of_four(merged[key].numpy(), 1)
        np.testing.assert_allclose(logits(loaded), adapted, atol=1e-5)

    def test_a_dense_stack_beside_a_sparse_one_keeps_its_whole_adapter(self):
        base = self.sparse_mixture()
        experts = base.model.layers[0].mlp.experts
        experts.down_proj.set_value(0.2 * paddle.randn(experts.down_proj.shape))
        model = mask_adapters(self.with_adapters(base, target_modules=[r".*\.experts"]))
        adapted, before = logits(as_if_trained(model)), experts.down_proj.numpy()

        model.merge()

        np.testing.assert_allclose(logits(model), adapted, atol=1e-5)
        assert (experts.down_proj.numpy() != before).mean() > 0.99
        assert is_two_of_four(experts.gate_up_proj.numpy(), 1)
