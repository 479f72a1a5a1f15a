"""The tests that PaddleNLP's and PaddleFormers' Trainers both pass, on a tiny Llama."""

import importlib
import os
import re

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec
from safetensors.numpy import load_file
from toolkit_helpers import GRADUAL, Stopped, assert_sparsity, is_two_of_four, new_process

import sparse_layers as sl
from sparse_layers.integrations import load_adapters, mask_adapters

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


def as_if_trained(model):
    for name, parameter in model.named_parameters():
        if name.endswith("lora_B"):
            parameter.set_value(0.1 * paddle.randn(parameter.shape))
    return model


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

    def test_heads_and_neurons_go_under_a_schedule_that_resumes(self, tmp_path):
        config = {**GRADUAL, "pattern": "50% channels"}
        with pytest.raises(Stopped):
            self.trained(tmp_path, config, stop_at=5)

        trainer, _ = self.trained(tmp_path, config, resume=tmp_path / "checkpoint-4")

        ids = paddle.to_tensor([[3, 1, 4, 1, 5, 9, 2]])
        trainer.model.eval()
        small = sl.shrink(trainer.model, {"input_ids": InputSpec([None, None], "int64")})
        sizes = [sum(w.size for w in projections(each)) for each in (small, trainer.model)]
        assert 2 * sizes[0] == sizes[1]
        actual, expected = (paddle.utils.flatten(each(ids))[0] for each in (small, trainer.model))
        np.testing.assert_allclose(actual, expected, atol=1e-4)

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
        config = peft.LoRAConfig(**{"target_modules": [".*_proj"], "r": 4} | options, lora_alpha=8)
        adapted = peft.LoRAModel(model, config)
        adapted.mark_only_lora_as_trainable()
        return adapted

    @pytest.mark.parametrize("dropout", [0.0, 0.1])
    @pytest.mark.usefixtures("kernels_win")
    def test_lora_merges_exactly_and_stays_two_of_four(self, tmp_path, dropout):
        base = sl.finalize(sl.sparsify(self.llama()))
        before = logits(base)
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
        model = as_if_trained(mask_adapters(self.with_adapters(sl.sparsify(self.llama()))))
        base, adapted = projections(model), logits(model)

        model.merge()
        np.testing.assert_allclose(logits(model), adapted, atol=1e-5)
        model.unmerge()

        for restored, original in zip(projections(model), base):
            np.testing.assert_allclose(restored, original, atol=1e-6)

    def sparse_llama(self, pattern="2:4"):
        return sl.finalize(sl.sparsify(self.llama(), pattern))

    def test_saved_adapters_open_with_their_masks_or_not_at_all(self, tmp_path):
        model = self.with_adapters(sl.sparsify(self.llama()))
        # A kept weight that is zero, which the saved base model cannot tell from a pruned one.
        weight = next(own for key, own in model.named_parameters() if key.endswith("o_proj.weight"))
        weight[0] = 0
        base = self.sparse_llama()
        base.set_state_dict({key: model.model.state_dict()[key] for key in base.state_dict()})
        as_if_trained(mask_adapters(model)).save_pretrained(str(tmp_path))

        with pytest.raises(re.error, match=r"sparse_layers\.integrations\.load_adapters"):
            self.module("peft").LoRAModel.from_pretrained(base, str(tmp_path))
        for other in (self.llama(), self.sparse_llama(0.5)):
            with pytest.raises(ValueError, match="has other zeros"):
                load_adapters(other, tmp_path)
        loaded = load_adapters(base, tmp_path)
        loaded.merge()

        np.testing.assert_allclose(logits(loaded), logits(model), atol=1e-5)
        assert all(is_two_of_four(weight, 0) for weight in projections(loaded))

    def test_checkpoints_of_adapters_resume_and_need_their_masks(self, tmp_path, fmt):
        def run(**options):
            build = lambda: self.with_adapters(self.sparse_llama())  # noqa: E731
            return self.trained(tmp_path, {}, build, max_steps=2, save_steps=1, **fmt, **options)[0]

        expected = logits(run().model)
        resumed = run(resume=tmp_path / "checkpoint-1")

        np.testing.assert_allclose(logits(resumed.model), expected, atol=1e-5)
        last, lora_model = tmp_path / "checkpoint-2", self.module("peft").LoRAModel
        if fmt.get("save_checkpoint_format") == "flex_checkpoint":  # only a Trainer opens these
            assert not list(last.rglob("lora_config.json"))
            return
        with pytest.raises(re.error, match="load_adapters"):
            lora_model.from_pretrained(self.llama(), str(last))
        options = {key: own for key, own in fmt.items() if key == "load_checkpoint_format"}
        loaded = load_adapters(self.sparse_llama(), last, **options)
        np.testing.assert_allclose(logits(loaded), expected, atol=1e-5)

    def test_adapters_that_record_no_masks_open_through_the_toolkit(self, tmp_path):
        lora_model = self.module("peft").LoRAModel
        model = as_if_trained(self.with_adapters(self.sparse_llama()))
        model.save_pretrained(str(tmp_path))

        with pytest.raises(ValueError, match="records no masks"):
            load_adapters(self.sparse_llama(), tmp_path)
        loaded = mask_adapters(lora_model.from_pretrained(self.sparse_llama(), str(tmp_path)))

        np.testing.assert_allclose(logits(loaded), logits(mask_adapters(model)), atol=1e-5)

    def test_masking_the_inner_model_marks_the_files_of_that_lora_model_alone(self, tmp_path):
        peft, model = self.module("peft"), self.with_adapters(self.sparse_llama())
        dense = peft.LoRAModel(self.llama(), model.lora_config)

        mask_adapters(model.model)

        for name, own in (("sparse", model), ("dense", dense)):
            own.lora_config.save_pretrained(str(tmp_path / name))
        assert "load_adapters" in peft.LoRAConfig.from_pretrained(str(tmp_path / "sparse")).r
        assert peft.LoRAConfig.from_pretrained(str(tmp_path / "dense")).r == 4

    def test_lora_ga_is_refused(self):
        with pytest.raises(ValueError, match="loraga=False"):
            mask_adapters(self.with_adapters(self.sparse_llama(), loraga=True))

    def test_a_mask_that_saved_zeros_cannot_tell_is_refused(self):
        with pytest.raises(ValueError, match="under 1% zeros"):
            mask_adapters(self.with_adapters(sl.sparsify(self.llama(), 0.005)))

    def test_srste_does_not_resume_without_the_values_behind_its_masks(self, tmp_path):
        config = {"schedule": {"type": "SRSTE", "until": "100%"}}
        with pytest.raises(Stopped):
            self.trained(tmp_path / "first", config, stop_at=2)

        with pytest.raises(FileNotFoundError, match="resume_from_checkpoint"):
            self.trained(tmp_path / "second", config, resume=tmp_path / "first" / "checkpoint-2")

    def test_lora_refuses_pruning_and_a_dense_base(self, tmp_path):
        for config in (GRADUAL, {"pattern": "2:4"}):
            with pytest.raises(ValueError, match="cannot run with LoRA"):
                self.trained(tmp_path, config, lambda: self.with_adapters(self.llama()))
        with pytest.raises(ValueError, match="no LoRA adapter on a sparse weight"):
            mask_adapters(self.with_adapters(self.llama()))
