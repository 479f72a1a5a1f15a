"""PaddleNLP's own Trainer drives, resumes and saves a sparse model."""

import re
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
from language_models import TrainerTests, as_if_trained, logits, projections
from toolkit_helpers import STRICT, is_two_of_four

from sparse_layers.integrations import load_adapters, mask_adapters

STORED = Path(__file__).parents[1] / "stored" / "adapters-v1"

pytestmark = STRICT


@pytest.fixture(params=[False, True], ids=["pdparams", "unified"])
def fmt(request):
    return {"unified_checkpoint": request.param}


class TestPaddleNLP(TrainerTests):
    toolkit = "paddlenlp"
    model_settings: ClassVar = {}
    trainer_settings: ClassVar = {}

    def test_stored_adapters_open(self):
        model = load_adapters(self.reopened(STORED / "base"), STORED)

        model.merge()

        np.testing.assert_allclose(logits(model)[0], np.load(STORED / "logits.npy"), atol=1e-5)
        assert all(is_two_of_four(weight, 0) for weight in projections(model))

    def test_the_toolkits_merger_refuses_masked_adapters(self, tmp_path):
        mergekit, folders = self.module("mergekit"), {}
        for name in ("base_model_path", "lora_model_path", "output_path"):
            folders[name] = str(tmp_path / name)
        base = self.sparse_llama()
        base.save_pretrained(folders["base_model_path"])
        model = as_if_trained(mask_adapters(self.with_adapters(base)))
        model.save_pretrained(folders["lora_model_path"])

        with pytest.raises((re.error, TypeError), match=r"load_adapters|'int' and 'str'"):
            mergekit.MergeModel(mergekit.MergeConfig(**folders, tensor_type="np")).merge_model()

        assert not list(tmp_path.glob("output_path/*.safetensors"))

    @pytest.mark.parametrize("kind", ["VeRA", "LoKr", "PiSSA"])
    def test_other_adapters_on_sparse_weights_are_refused(self, tmp_path, kind):
        peft, base, targets = self.module("peft"), self.sparse_llama(), [".*q_proj"]
        if kind == "PiSSA":
            model = self.with_adapters(base, pissa=True)
        else:
            config = getattr(peft, f"{kind}Config")(
                target_modules=targets, base_model_name_or_path=str(STORED / "base")
            )
            model = getattr(peft, f"{kind}Model")(base, config)

        with pytest.raises(ValueError, match=r"(?s)cannot train through a mask.*q_proj"):
            mask_adapters(model)
        with pytest.raises(ValueError, match="cannot train through a mask"):
            self.trained(tmp_path, {}, lambda: model)
