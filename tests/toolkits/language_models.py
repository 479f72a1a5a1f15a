"""The tests that PaddleNLP's and PaddleFormers' Trainers both pass, on a tiny Llama."""

import importlib
import os

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file
from toolkit_helpers import GRADUAL, Stopped, assert_sparsity, is_two_of_four, new_process

import sparse_layers as sl
from sparse_layers.integrations import mask_adapters

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
TOKENS = np.random.default_rng(0).integers(1, 64, (16, 9))
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "max_position_embeddings": 16}


class Texts(paddle.io.Dataset):
    """One text throughout, so that a resumed run sees the same batches."""

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return {"input_ids": TOKENS[0, :-1], "labels": TOKENS[0, 1:]}


def projections(model):
    state = model.state_dict()
    return [state[key].numpy() for key in sorted(state) if key.endswith("proj.weight")]


def logits(model):
    model.eval()
    return model(paddle.to_tensor(TOKENS))[0].numpy()


class TrainerTests:
    """A subclass names the toolkit, and the settings that it needs on a CPU."""

    toolkit: str
    model_settings: dict
    trainer_settings: dict

    def module(self, name):
        return importlib.import_module(f"{self.toolkit}.{name}")

    def llama(self):
        transformers = self.module("transformers")
        paddle.seed(0)
        return transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**SIZES, **self.model_settings)
        )

    def reopened(self, folder):
        return self.module("transformers").LlamaForCausalLM.from_pretrained(str(folder))

    def stored_projections(self, folder):
        """The projections in a saved model's files, read without the toolkit."""
        state = {}
        for path in folder.glob("model*.safetensors"):
            state |= load_file(path)
        for path in folder.glob("model_state*.pdparams"):
            state |= paddle.load(str(path), return_numpy=True)
        assert not [key for key in state if key.endswith("_mask")]
        return [state[key] for key in sorted(state) if key.endswith("proj.weight")]

    def trained(self, out, config, build=None, stop_at=None, resume=None, **settings):
        """Run 8 updates, and return the Trainer and its logs."""
        module, logs = self.module("trainer"), []
        callback = importlib.import_module(f"sparse_layers.integrations.{self.toolkit}")

        class Watcher(module.TrainerCallback):
            def on_log(self, args, state, control, **rest):
                logs.append(rest["logs"])

            def on_step_begin(self, args, state, control, **rest):
                if state.global_step == stop_at:
                    raise Stopped

        usual = {"device": "cpu", "max_steps": 8, "save_steps": 2, "logging_steps": 1}
        usual |= {"per_device_train_batch_size": 2, "learning_rate": 0.01, "report_to": []}
        with new_process():
            trainer = module.Trainer(
                model=(build or self.llama)(),
                args=module.TrainingArguments(str(out), **usual | self.trainer_settings | settings),
                train_dataset=Texts(),
                eval_dataset=Texts(),
                callbacks=[callback.SparsityCallback(config), Watcher()],
            )
            trainer.train(resume_from_checkpoint=resume and str(resume))
        return trainer, logs

    @pytest.mark.parametrize(
        "schedule",
        [
            GRADUAL["schedule"],
            {"type": "SRSTE", "until": "75%"},
            {"type": "RigL", "until": "90%", "every": 2},
        ],
        ids=lambda schedule: schedule["type"],
    )
    def test_a_schedule_stops_resumes_and_saves_at_its_target(self, tmp_path, schedule, fmt):
        config, parts = {"pattern": 0.8, "schedule": schedule}, tmp_path / "parts"
        whole, _ = self.trained(tmp_path / "whole", config, **fmt)
        with pytest.raises(Stopped):
            self.trained(parts, config, stop_at=5, **fmt)

        trainer, logs = self.trained(parts, config, resume=parts / "checkpoint-4", **fmt)
        trainer.model.save_pretrained(str(tmp_path / "final"))

        assert_sparsity(self.stored_projections(tmp_path / "final"), 0.8)
        assert logs[-1]["sparsity"] == pytest.approx(0.8, abs=0.002)
        reopened = self.reopened(tmp_path / "final")
        for resumed, straight in zip(projections(reopened), projections(whole.model)):
            np.testing.assert_allclose(resumed, straight, atol=1e-5)

    def test_a_model_that_is_saved_during_srste_is_the_sparse_one(self, tmp_path):
        model = self.llama()
        config = {"pattern": "2:4", "schedule": {"type": "SRSTE", "until": "100%"}}
        with pytest.raises(Stopped):
            self.trained(tmp_path, config, lambda: model, stop_at=3)

        model.save_pretrained(str(tmp_path / "early"))

        reopened = self.reopened(tmp_path / "early")
        assert all(is_two_of_four(weight, 0) for weight in projections(reopened))
        np.testing.assert_allclose(logits(reopened), logits(model), atol=1e-5)

    def test_a_checkpoint_from_before_the_schedules_end_is_not_the_best(self, tmp_path):
        # The first checkpoint has the highest loss.
        best = {"metric_for_best_model": "loss", "greater_is_better": True}
        best |= {"evaluation_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}

        trainer, _ = self.trained(tmp_path, GRADUAL, **best)

        assert trainer.state.best_model_checkpoint.endswith("checkpoint-6")
        assert_sparsity(projections(trainer.model), 0.8)

    def with_adapters(self, model, **options):
        peft = self.module("peft")
        config = peft.LoRAConfig(target_modules=[".*_proj"], r=4, lora_alpha=8, **options)
        adapted = peft.LoRAModel(model, config)
        adapted.mark_only_lora_as_trainable()
        return adapted

    @pytest.mark.parametrize("dropout", [0.0, 0.1])
    @pytest.mark.usefixtures("kernels_win")
    def test_lora_merges_exactly_and_stays_two_of_four(self, tmp_path, dropout):
        base = sl.finalize(sl.sparsify(self.llama()))
        before = logits(base)
        with pytest.warns(sl.SparsityWarning, match=r"model\.model\.save_pretrained"):
            trainer, _ = self.trained(
                tmp_path,
                {"pattern": "existing"},
                lambda: self.with_adapters(base, lora_dropout=dropout),
            )
        adapted = logits(trainer.model)

        trainer.model.merge()

        assert np.abs(adapted - before).max() > 0.1
        np.testing.assert_allclose(logits(trainer.model), adapted, atol=1e-5)
        assert all(is_two_of_four(weight, 0) for weight in projections(trainer.model))
        trainer.model.model.save_pretrained(str(tmp_path / "merged"))
        np.testing.assert_allclose(logits(self.reopened(tmp_path / "merged")), adapted, atol=1e-5)
        fast = sl.accelerate(trainer.model, paddle.to_tensor(TOKENS))
        assert sum(key.endswith("proj.weight_packed") for key in fast.state_dict()) == 14
        np.testing.assert_allclose(logits(fast), adapted, atol=1e-4)

    def test_adapters_on_a_masked_model_merge_and_unmerge(self):
        model = mask_adapters(self.with_adapters(sl.sparsify(self.llama())))
        for name, parameter in model.named_parameters():
            if name.endswith("lora_B"):
                parameter.set_value(0.1 * paddle.randn(parameter.shape))
        base, adapted = projections(model), logits(model)

        model.merge()
        np.testing.assert_allclose(logits(model), adapted, atol=1e-5)
        model.unmerge()

        for restored, original in zip(projections(model), base):
            np.testing.assert_allclose(restored, original, atol=1e-6)

    def test_lora_refuses_pruning_and_a_dense_base(self, tmp_path):
        for config in (GRADUAL, {"pattern": "2:4"}):
            with pytest.raises(ValueError, match="cannot run with LoRA"):
                self.trained(tmp_path, config, lambda: self.with_adapters(self.llama()))
        with pytest.raises(ValueError, match="no LoRA adapter on a sparse weight"):
            mask_adapters(self.with_adapters(self.llama()))
