"""PaddleOCR 3: the manual's recipe runs, and pictures are preprocessed as PaddleX does it."""

import os
import re
import shlex
import sys
from pathlib import Path

os.environ["PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK"] = "True"

import cv2
import numpy as np
import paddle
import pytest
import yaml
from helpers import ROOT, run_python
from ocr_folders import NAMES, write_folders
from paddle import nn
from paddle.static import InputSpec
from paddlex import create_model

import sparse_layers as sl
from sparse_layers.cli import main
from sparse_layers.data.files import open_data
from sparse_layers.data.recording import recording

WORDS = ["Milk", "Bread", "TOTAL", "Cash", "Change", "Apples", "Coffee", "Rice", "Butter", "Tax"]
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def write_receipt(file, seed, lines=8):
    draw, image = np.random.default_rng(seed), np.full((56 * lines + 88, 448, 3), 255, "uint8")
    texts = [f"{draw.choice(WORDS)} {draw.uniform(1, 99):.2f}" for _ in range(lines)]
    top = int(draw.integers(40, 100))
    for row, text in enumerate(texts):
        corner = int(draw.integers(8, 200)), top + 56 * row
        cv2.putText(image, text, corner, cv2.FONT_HERSHEY_DUPLEX, 1, (0, 0, 0), 2)
    file.parent.mkdir(exist_ok=True)
    cv2.imwrite(str(file), image)
    return texts


@pytest.mark.filterwarnings("ignore::sparse_layers.SparsityWarning")
def test_the_manuals_three_commands_lead_to_a_pipeline_that_reads(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "paddleocr.md").read_text(encoding="utf-8").replace("\\\n", "")
    commands, script = (re.search(rf"```{kind}\n(.*?)```", page, re.S)[1] for kind in ("sh", "py"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    write_folders(tmp_path)
    for seed in range(20):
        write_receipt(tmp_path / "receipts" / f"{seed}.png", seed)

    record, *compress = (shlex.split(line)[1:] for line in commands.splitlines())
    run_python("-m", "sparse_layers", *record, cwd=tmp_path)
    assert [main([*each, "--max-drop", "0.1", "--minutes", "1"]) for each in compress] == [0, 0]

    texts = write_receipt(tmp_path / "receipt.jpg", seed=99)
    (tmp_path / "serve.py").write_text(script, encoding="utf-8")
    printed = run_python("serve.py", cwd=tmp_path).replace(" ", "")
    assert sum(text.replace(" ", "") in printed for text in texts) >= 7
    for folder in ("det_fast", "rec_fast"):
        assert b"sparse_layers_" in (tmp_path / folder / "inference.pdmodel").read_bytes()


class Boxes(nn.Layer):
    def __init__(self):
        super().__init__()
        self.mix = nn.Conv2D(3, 6, 1)

    def forward(self, image, scale_factor):
        return self.mix(image).mean([2, 3]) * 0 * scale_factor.sum(), paddle.ones([1], "int32")


def write_stand_ins(parent):
    """Write a classifier and a box detector that have PaddleX's names and preprocessing."""
    image = InputSpec([None, 3, None, None], name="image")
    classifier = nn.Sequential(nn.Conv2D(3, 2, 1), nn.AdaptiveAvgPool2D(1), nn.Flatten())
    steps = [
        {"ResizeImage": {"resize_short": 256}},
        {"CropImage": {"size": 224}},
        {"NormalizeImage": {"scale": 1 / 255, "order": "", "channel_num": 3, **IMAGENET}},
        {"ToCHWImage": None},
    ]
    classes = {"Topk": {"topk": 1, "label_list": ["a", "b"]}}
    box_steps = [
        {"type": "Resize", "target_size": [320, 416], "keep_ratio": True, "interp": 2},
        {"type": "NormalizeImage", "is_scale": True, **IMAGENET},
        {"type": "Permute"},
        {"type": "PadStride", "stride": 32},
    ]
    configs = {
        "ResNet18": {"PreProcess": {"transform_ops": steps}, "PostProcess": classes},
        "PicoDet-S": {"Preprocess": box_steps, "label_list": ["a"]},
    }
    sl.export(classifier, parent / "ResNet18" / "inference", [image])
    sl.export(
        Boxes(),
        parent / "PicoDet-S" / "inference",
        [image, InputSpec([None, 2], name="scale_factor")],
    )
    for name, config in configs.items():
        text = yaml.safe_dump({"Global": {"model_name": name}, **config})
        (parent / name / "inference.yml").write_text(text)


@pytest.mark.parametrize("name", [*NAMES.values(), "ResNet18", "PicoDet-S"])
def test_a_picture_becomes_the_arrays_that_paddlex_feeds_the_model(name, tmp_path):
    write_folders(tmp_path)
    write_stand_ins(tmp_path)
    folder, inputs = tmp_path / name, sl.load_program(tmp_path / name).inputs
    draw = np.random.default_rng(0)
    sizes = [(31, 97), (40, 701)] if name == NAMES["rec"] else [(301, 199), (517, 1203)]
    files = [tmp_path / f"{index}.png" for index in range(len(sizes))]
    for file, size in zip(files, sizes):
        cv2.imwrite(str(file), draw.integers(0, 256, (*size, 3), "uint8"))

    with recording(tmp_path / "seen"):
        engine = {"engine": "paddle_static", "engine_config": {"run_mode": "paddle"}}
        model = create_model(name, str(folder), **engine)
        list(model.predict(list(map(str, files))))

    def arrays(paths):
        with open_data(paths, inputs, folder / "inference.json") as data:
            return [np.array(a) for batch in data.small_batches() for a in batch.inputs.values()]

    for ours, theirs in zip(arrays(files), arrays([tmp_path / "seen"]), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
