"""PaddleDetection's own Trainer trains, resumes and exports a sparse PP-YOLOE."""

import json
from contextlib import nullcontext
from pathlib import Path

import cv2
import numpy as np
import paddle
import pytest
import yaml
from ppdet import engine as toolkit
from ppdet.core.workspace import global_config, load_config
from program_helpers import assert_same, served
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

from sparse_layers import SparsityWarning
from sparse_layers.integrations.paddledet import Trainer

pytestmark = STRICT
DATASETS = """
TrainDataset: !COCODataSet {dataset_dir: DATA, anno_path: boxes.json, data_fields: FIELDS}
EvalDataset: !COCODataSet {dataset_dir: DATA, anno_path: boxes.json}
TestDataset: !ImageFolder {dataset_dir: DATA, anno_path: boxes.json}
""".replace("FIELDS", "[image, gt_bbox, gt_class, is_crowd]")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for index in range(8):
        cv2.imwrite(str(folder / f"{index}.png"), rng.integers(0, 256, (64, 64, 3), "uint8"))
    box = {"bbox": [8, 8, 40, 40], "area": 1600, "iscrowd": 0}
    coco = {
        "info": {},
        "images": [{"id": i, "file_name": f"{i}.png", "width": 64, "height": 64} for i in range(8)],
        "annotations": [
            {"id": i + 1, "image_id": i, "category_id": i % 4, **box} for i in range(8)
        ],
        "categories": [{"id": i, "name": str(i)} for i in range(4)],
    }
    (folder / "boxes.json").write_text(json.dumps(coco))
    return folder


def started(data, out, sparsity, mode="train", cls=Trainer, changes=""):
    """A trainer, from a YAML file as PaddleDetection reads it."""
    text = Path(__file__).with_name("ppyoloe.yml").read_text() + DATASETS.replace("DATA", str(data))
    text += changes
    out.mkdir(exist_ok=True)
    (out / "tiny.yml").write_text(
        text + yaml.safe_dump({"save_dir": str(out), "output_eval": str(out)})
    )
    global_config.pop("Sparsity", None)
    if sparsity:
        with (out / "tiny.yml").open("a") as file:
            yaml.safe_dump({"Sparsity": sparsity}, file)
    with new_process():
        return cls(load_config(str(out / "tiny.yml")), mode=mode)


def train(trainer, weights=None, resume=None):
    with new_process():
        if resume:
            trainer.resume_weights(str(resume))
        elif weights:
            trainer.load_weights(str(weights))
        trainer.train(validate=True)


def saved(out, name):
    return next(out.rglob(f"{name}.pdparams"))


def trained(arrays):
    """A box head starts at zero, and stays there if its level is never assigned a box."""
    found = [weight for weight in prunable(arrays) if weight.any()]
    assert len(found) >= len(prunable(arrays)) - 2
    return found


def weights_in(out, name):
    return trained(list(arrays_in(saved(out, name)).values()))


def exported(data, out, sparsity, name):
    trainer = started(data, out, sparsity, "test")
    trainer.load_weights(str(saved(out, name)))
    trainer.export(str(out / "exported"))
    return out / "exported" / "tiny" / "model"


@pytest.fixture(scope="module")
def pretrained(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("dense")
    train(started(data, out, None, cls=toolkit.Trainer))
    return saved(out, "model_final")


class StopInTheThirdEpoch(toolkit.Callback):
    def on_epoch_begin(self, status):
        if status["epoch_id"] == 2:
            raise Stopped


def test_gradual_pruning_with_ema_stops_resumes_and_exports(data, pretrained, tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    train(started(data, whole, GRADUAL), pretrained)
    trainer = started(data, parts, GRADUAL)
    trainer.register_callbacks([StopInTheThirdEpoch(trainer)])
    with pytest.raises(Stopped):
        train(trainer, pretrained)
    assert_sparsity(weights_in(parts, "1"), 0.8 * (1 - (1 - 4 / 6) ** 3))
    assert not list(parts.rglob("best_model.pdparams"))

    train(started(data, parts, GRADUAL), resume=saved(parts, "1"))

    assert saved(parts, "model_final").with_suffix(".pdema").exists()
    assert_sparsity(weights_in(parts, "best_model"), 0.8)
    kernels = [
        a for a in exported_arrays(exported(data, parts, GRADUAL, "model_final")) if a.ndim == 4
    ]
    assert_sparsity(trained(kernels), 0.8)
    for resumed, straight in zip(*(weights_in(out, "model_final") for out in (parts, whole))):
        np.testing.assert_array_equal(resumed == 0, straight == 0)
    warns = pytest.warns(SparsityWarning, match="short of the target")
    with warns, pytest.raises(ValueError, match='pattern to "existing"'):
        exported(data, parts, GRADUAL, "0")


def test_ppyoloe_loses_channels_and_leaves_the_exporter_smaller(data, pretrained, tmp_path):
    train(started(data, tmp_path, CHANNELS), pretrained)
    small = exported(data, tmp_path, CHANNELS, "model_final").parent.rename(tmp_path / "small")
    masked = exported(data, tmp_path, {"pattern": "existing"}, "model_final").parent

    sizes = [kernel_values(exported_arrays(folder / "model")) for folder in (small, masked)]
    assert sizes[0] < 0.3 * sizes[1]
    assert (small / "infer_cfg.yml").exists()
    image = np.random.default_rng(0).uniform(size=(2, 3, 64, 64)).astype("float32")
    feed = {"image": image, "scale_factor": np.ones((2, 2), "float32")}
    assert_same(*([np.sort(own, axis=0) for own in served(f, feed)] for f in (small, masked)))


@pytest.mark.parametrize("schedule", [None, {"type": "SRSTE", "until": "50%"}])
def test_ppyoloe_leaves_the_exporter_as_two_of_four(data, pretrained, tmp_path, schedule):
    block = {"pattern": "2:4", "schedule": schedule}
    train(started(data, tmp_path, block), pretrained)

    kernels = [
        a for a in exported_arrays(exported(data, tmp_path, block, "model_final")) if a.ndim == 4
    ]

    assert len(trained(kernels)) > 50
    assert all(is_two_of_four(kernel, 1) for kernel in trained(kernels))
    (box_decoding,) = [kernel for kernel in kernels if kernel.shape == (1, 17, 1, 1)]
    np.testing.assert_array_equal(box_decoding.ravel(), np.arange(17))


def test_merging_keeps_what_the_pretrained_model_computes(data, pretrained, tmp_path):
    dense = started(data, tmp_path, None, "test", toolkit.Trainer)
    merged = started(data, tmp_path, {"pattern": "2:4"}, "test")
    dense.load_weights(str(pretrained))

    with pytest.warns(SparsityWarning, match="short of the target"):
        merged.load_weights(str(pretrained))

    x, features = {"image": paddle.rand([2, 3, 64, 64])}, []
    for model in (dense.model, merged.model):
        model.eval()
        features.append(model.neck(model.backbone(x))[0].numpy())
    np.testing.assert_allclose(*features, rtol=1e-3, atol=1e-4)
    assert not [key for key in merged.model.state_dict() if key.endswith("alpha")]


YOLOX = """
architecture: YOLOX
YOLOX: {backbone: CSPResNet, neck: YOLOCSPPAN, head: YOLOXHead}
CSPResNet: {layers: [3, 3, 3, 3], channels: [64, 64, 64, 64, 64], return_idx: [1, 2, 3]}
YOLOXHead: {assigner: {name: SimOTAAssigner}, nms: {name: MultiClassNMS}}
"""


@pytest.mark.parametrize("mode", ["train", "test"])
def test_yolox_is_merged_with_the_epsilon_that_its_trainer_sets(data, tmp_path, mode):
    dense = started(data, tmp_path, None, "test", toolkit.Trainer, YOLOX).model
    for name, parameter in dense.named_parameters():
        if name.endswith("bn._variance"):  # as small as the epsilon
            parameter.set_value(paddle.full_like(parameter, 1e-3))
        elif name.endswith("bn.weight"):
            parameter.set_value(paddle.full_like(parameter, 0.04))
    paddle.save(dense.state_dict(), str(tmp_path / "dense.pdparams"))
    trainer = started(data, tmp_path, {"pattern": "2:4"}, mode, changes=YOLOX)

    with pytest.warns(SparsityWarning, match="short of") if mode == "test" else nullcontext():
        trainer.load_weights(str(tmp_path / "dense.pdparams"))

    dense.eval(), trainer.model.eval()
    x = {"image": paddle.rand([1, 3, 64, 64])}
    expected, merged = (model.backbone(x)[-1].numpy() for model in (dense, trainer.model))
    assert len(trainer.model.parameters()) < len(dense.parameters())
    np.testing.assert_allclose(merged, expected, atol=1e-4 * np.abs(expected).max())
    if mode == "train":
        with pytest.raises(ValueError, match="train the dense model first"):
            trainer.train()  # no batch norm has seen data


def test_a_trainer_that_is_still_training_exports_no_masks(data, pretrained, tmp_path):
    trainer = started(data, tmp_path, {"pattern": "2:4"})
    train(trainer, pretrained)

    trainer.export(str(tmp_path / "exported"))

    arrays = exported_arrays(tmp_path / "exported" / "tiny" / "model")
    assert not [array for array in arrays if array.dtype == bool]
    assert all(is_two_of_four(kernel, 1) for kernel in trained([a for a in arrays if a.ndim == 4]))
