"""PaddleClas's own Engine trains, resumes and exports a sparse model.

The release on PyPI has no EMA. With a checkout of PaddleClas on `PYTHONPATH`, that one is tested.
"""

import sys
from importlib.metadata import distribution

import cv2
import numpy as np
import paddle
import pytest
import yaml
from toolkit_helpers import (
    CHANNELS,
    GRADUAL,
    STRICT,
    Stopped,
    arrays_in,
    assert_sparsity,
    exported_arrays,
    is_two_of_four,
    kernel_values,
    new_process,
    prunable,
)

sys.path.append(str(distribution("paddleclas").locate_file("paddleclas")))

from ppcls import arch
from ppcls.arch.backbone.model_zoo.repvgg import RepVGG
from ppcls.engine import engine as toolkit
from ppcls.utils.config import get_config

from sparse_layers import SparsityWarning
from sparse_layers.integrations.paddleclas import Engine

pytestmark = STRICT
HAS_EMA = hasattr(toolkit, "ExponentialMovingAverage")
arch.TinyRepVGG = lambda class_num: RepVGG([1, 2, 2, 1], [0.25] * 4, class_num=class_num)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for index in range(8):
        cv2.imwrite(str(folder / f"{index}.png"), rng.integers(0, 256, (32, 32, 3), "uint8"))
    (folder / "list.txt").write_text("".join(f"{i}.png {i % 4}\n" for i in range(8)))
    return folder


def configured(data, out, sparsity, **settings):
    """A configuration, as PaddleClas reads it from a YAML file."""
    normalise = {"scale": 1 / 255, "mean": [0.5] * 3, "std": [0.25] * 3, "order": ""}
    loader = {
        "dataset": {
            "name": "ImageNetDataset",
            "image_root": str(data),
            "cls_label_path": str(data / "list.txt"),
            "transform_ops": [{"DecodeImage": {"to_rgb": True}}, {"NormalizeImage": normalise}],
        },
        "sampler": {"name": "BatchSampler", "batch_size": 4, "drop_last": False, "shuffle": False},
        "loader": {"num_workers": 0, "use_shared_memory": False},
    }
    config = {
        "Global": {
            **dict.fromkeys(["checkpoints", "pretrained_model"]),
            **dict.fromkeys(["save_interval", "eval_interval", "print_batch_step", "seed"], 1),
            "output_dir": str(out),
            "save_inference_dir": str(out),
            "device": "cpu",
            "epochs": 4,
            "eval_during_train": True,
            "use_visualdl": False,
            "image_shape": [3, 32, 32],
            **{key: v if isinstance(v, int) else str(v) for key, v in settings.items()},
        },
        "Arch": {"name": "TinyRepVGG", "class_num": 4},
        "Loss": {"Train": [{"CELoss": {"weight": 1.0}}], "Eval": [{"CELoss": {"weight": 1.0}}]},
        "Optimizer": {
            "name": "Momentum",
            "momentum": 0.9,
            "lr": {"name": "Cosine", "learning_rate": 0.001},
        },
        "DataLoader": {"Train": loader, "Eval": loader},
        "Metric": {"Eval": [{"TopkAcc": {"topk": [1]}}]},
        "EMA": {"decay": 0.9},
        "profiler_options": None,
        **({"Sparsity": sparsity} if sparsity else {}),
    }
    out.mkdir(exist_ok=True)
    (out / "config.yaml").write_text(yaml.safe_dump(config))
    return get_config(str(out / "config.yaml"), overrides=[])


def started(*args, mode="train", cls=Engine, **settings):
    with new_process():
        return cls(configured(*args, **settings), mode=mode)


def train(engine):
    with new_process():
        engine.train()


def saved(out, name):
    """The path of a checkpoint without its suffix. Some releases add a folder for the model."""
    return next(out.rglob(f"{name}.pdparams")).with_suffix("")


def weights_in(out, name):
    return prunable(arrays_in(saved(out, name).with_suffix(".pdparams")).values())


@pytest.fixture(scope="module")
def pretrained(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("dense")
    train(started(data, out, None, cls=toolkit.Engine))
    return saved(out, "latest")


def test_gradual_pruning_stops_resumes_and_exports_at_its_target(data, pretrained, tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    train(started(data, whole, GRADUAL, pretrained_model=pretrained))
    engine = started(data, parts, GRADUAL, pretrained_model=pretrained)
    train_epoch = engine.train_epoch_func

    def until_the_third(engine, epoch, *rest):
        if epoch == 3:
            raise Stopped
        train_epoch(engine, epoch, *rest)

    engine.train_epoch_func = until_the_third
    with pytest.raises(Stopped):
        train(engine)
    assert_sparsity(weights_in(parts, "latest"), 0.8 * (1 - (1 - 4 / 6) ** 3))
    assert not list(parts.rglob("best_model.pdparams"))
    train(started(data, parts, GRADUAL, checkpoints=saved(parts, "latest")))
    started(data, parts, GRADUAL, mode="export", pretrained_model=saved(parts, "latest")).export()

    assert saved(parts, "latest").with_suffix(".pdema").exists() == HAS_EMA
    assert_sparsity(prunable(exported_arrays(parts / "inference")), 0.8)
    for resumed, straight in zip(weights_in(parts, "latest"), weights_in(whole, "latest")):
        np.testing.assert_allclose(resumed, straight, atol=1e-6)


def test_a_model_that_loses_channels_leaves_the_exporter_smaller(data, pretrained, tmp_path):
    train(started(data, tmp_path, CHANNELS, pretrained_model=pretrained))
    latest = saved(tmp_path, "latest")

    started(data, tmp_path, CHANNELS, mode="export", pretrained_model=latest).export()

    masked = [own for key, own in arrays_in(latest).items() if not key.endswith("_mask")]
    assert kernel_values(exported_arrays(tmp_path / "inference")) < 0.3 * kernel_values(masked)


@pytest.mark.parametrize("schedule", [None, {"type": "SRSTE", "until": "50%"}])
def test_repvgg_leaves_the_exporter_as_two_of_four(data, pretrained, tmp_path, schedule):
    block = {"pattern": "2:4", "schedule": schedule}
    train(started(data, tmp_path, block, pretrained_model=pretrained))
    best = saved(tmp_path, "best_model")

    engine = started(data, tmp_path, block, mode="export", pretrained_model=best)
    engine.export()

    weights = prunable(exported_arrays(tmp_path / "inference"))
    assert len(weights) == 7
    assert all(is_two_of_four(w, 1 if w.ndim == 4 else 0) for w in weights)
    x = paddle.randn([2, 3, 32, 32])
    expected = paddle.nn.functional.softmax(engine.model(x))
    np.testing.assert_allclose(paddle.jit.load(str(tmp_path / "inference"))(x), expected, atol=1e-5)


def test_merging_keeps_what_the_pretrained_model_computes(data, pretrained, tmp_path):
    options, x = {"mode": "eval", "pretrained_model": pretrained}, paddle.randn([2, 3, 32, 32])
    dense = started(data, tmp_path, None, cls=toolkit.Engine, **options).model

    with pytest.warns(SparsityWarning, match="short of the target"):
        merged = started(data, tmp_path, {"pattern": "2:4"}, **options).model

    dense.eval(), merged.eval()
    np.testing.assert_allclose(merged(x), dense(x), rtol=1e-3, atol=1e-4)
    assert len(merged.parameters()) == 2 * 8


def test_merging_untrained_blocks_is_refused(data, tmp_path):
    with pytest.raises(ValueError, match="train the dense model first"):
        started(data, tmp_path, {"pattern": "2:4"})


def test_a_checkpoint_that_is_short_of_the_target_is_not_exported(data, pretrained, tmp_path):
    with pytest.raises(ValueError, match="short of the target"):
        started(data, tmp_path, {"pattern": "2:4"}, mode="export", pretrained_model=pretrained)


def test_a_missing_or_misspelt_block_is_an_error(data, tmp_path):
    with pytest.raises(ValueError, match='no "Sparsity:" block'):
        started(data, tmp_path, None)
    with pytest.raises(ValueError, match='did you mean "pattern"'):
        started(data, tmp_path, {"patern": "2:4"})


def test_a_dense_run_with_branches_cannot_be_resumed(data, pretrained, tmp_path):
    with pytest.raises(ValueError, match=r"give it as Global\.pretrained_model"):
        started(data, tmp_path, {"pattern": "2:4"}, checkpoints=pretrained)


def test_a_checkpoint_from_during_srste_starts_a_run_as_the_sparse_model(
    data, pretrained, tmp_path
):
    block = {"schedule": {"type": "SRSTE", "until": "100%"}}
    train(started(data, tmp_path, block, pretrained_model=pretrained))

    engine = started(
        data, tmp_path, {"pattern": "existing"}, pretrained_model=saved(tmp_path, "epoch_1")
    )

    assert_sparsity(prunable(own.numpy() for own in engine.model.parameters()), 0.5)
