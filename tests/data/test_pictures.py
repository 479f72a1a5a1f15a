"""`--data photos`: pictures go through the steps of the model's `inference.yml`."""

import cv2
import numpy as np
import pytest
import yaml

from sparse_layers.data.files import open_data
from sparse_layers.graph.graph import Input

IMAGE = Input("x", (-1, 3, -1, -1), "float32")
RGB = np.array([200, 100, 0])
BGR = {"DecodeImage": {"img_mode": "BGR", "channel_first": False}}
HALVES = {"NormalizeImage": {"scale": "1./255.", "mean": [0.5] * 3, "std": [0.5] * 3}}
CHW, LINE = {"ToCHWImage": None}, {"RecResizeImg": {"image_shape": [3, 48, 320]}}


def transforms(*steps, name="other"):
    return {"Global": {"model_name": name}, "PreProcess": {"transform_ops": list(steps)}}


def save(file, height, width):
    file.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.full((height, width, 3), RGB[::-1], "uint8")
    file.write_bytes(cv2.imencode(".png", pixels)[1].tobytes())


def read(folder, config, inputs=(IMAGE,)):
    if config:
        text = config if isinstance(config, bytes) else yaml.safe_dump(config).encode()
        (folder / "inference.yml").write_bytes(text)
    with open_data([folder / "photos"], inputs, folder / "inference.json") as data:
        return [{k: np.array(a) for k, a in b.inputs.items()} for b in data.small_batches()]


@pytest.mark.parametrize(
    ("config", "size", "shape", "colour"),
    [
        (
            transforms({"ResizeImage": {"resize_short": 64}}, {"CropImage": {"size": 56}}, CHW),
            (100, 300),
            (56, 56),
            RGB,
        ),
        (transforms({"ResizeImage": {"size": [160, 80]}}, CHW), (9, 9), (80, 160), RGB),
        (
            transforms(BGR, {"DetResizeForTest": None}, HALVES, CHW, name="PP-OCRv4_mobile_det"),
            (1920, 1000),
            (960, 512),
            RGB[::-1] / 127.5 - 1,
        ),
        (transforms({"DetResizeForTest": None}, CHW), (368, 500), (736, 992), RGB),
        (transforms(BGR, LINE, {"KeepKeys": {}}), (24, 300), (48, 600), RGB[::-1] / 127.5 - 1),
    ],
)
def test_a_picture_gets_the_size_and_colours_of_its_steps(config, size, shape, colour, tmp_path):
    save(tmp_path / "photos" / "收据 1.PNG", *size)

    (batch,) = read(tmp_path, config)

    assert batch["x"].shape == (1, 3, *shape)
    np.testing.assert_allclose(
        batch["x"], np.broadcast_to(colour[:, None, None], (1, 3, *shape)), atol=1e-5
    )


def test_a_box_detector_gets_its_sizes_too(tmp_path):
    save(tmp_path / "photos" / "a.png", 100, 400)
    steps = [
        {"type": "Resize", "target_size": [80, 200], "keep_ratio": True, "interp": 2},
        {"type": "NormalizeImage", "norm_type": "none", "mean": [9] * 3, "std": [9] * 3},
        {"type": "Permute"},
        {"type": "PadStride", "stride": 32},
    ]
    sizes = [Input(name, (-1, 2), "float32") for name in ("im_shape", "scale_factor")]

    (batch,) = read(tmp_path, {"Preprocess": steps}, [IMAGE._replace(name="image"), *sizes])

    assert (batch["im_shape"].tolist(), batch["scale_factor"].tolist()) == (
        [[50, 200]],
        [[0.5] * 2],
    )
    assert batch["image"].shape == (1, 3, 64, 224)
    np.testing.assert_allclose(batch["image"].sum(axis=(0, 2, 3)), RGB / 255 * 10_000, 1e-4)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folder_is_read_as_people_keep_it(encoding, tmp_path):
    for name in ("a.png", "more/b.png", "more/c.png", ".cache/d.png"):
        save(tmp_path / "photos" / name, 24, 80)
    (tmp_path / "photos" / "labels.txt").write_text("a")
    text = ("# 识别\n" + yaml.safe_dump(transforms(LINE))).replace("\n", "\r\n")

    lines = np.concatenate([batch["x"] for batch in read(tmp_path, text.encode(encoding))])

    assert lines.shape == (3, 3, 48, 320)
    assert lines[..., :160].all()
    assert not lines[..., 160:].any()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "is missing; sparse-layers record"),
        (b"a: [", "no usable preprocessing"),
        ({"Deploy": {}}, 'no "PreProcess"'),
        (transforms({"Warp": None}), 'the step "Warp", which is not supported'),
        (transforms({"CropImage": {"mode": "TL"}}), '"mode" in the step "CropImage"'),
        (transforms({"ResizeImage": {"size": 8, "backend": "pil"}}), "backend: pil"),
        (transforms({"NormalizeImage": {"scale": "exit()"}}), "no usable preprocessing"),
        (transforms(LINE), "look like pages"),
        (transforms(HALVES), "put the channels first"),
    ],
)
def test_what_cannot_be_done_faithfully_is_refused(config, message, tmp_path):
    save(tmp_path / "photos" / "page.png", 600, 400)

    with pytest.raises(ValueError, match=message):
        read(tmp_path, config)


@pytest.mark.parametrize("content", [b"", b"<html>"])
def test_a_damaged_picture_is_named(content, tmp_path):
    save(tmp_path / "photos" / "a.png", 24, 80)
    (tmp_path / "photos" / "b.jpg").write_bytes(content)

    with pytest.raises(ValueError, match=r"b\.jpg.* is not a whole picture"):
        read(tmp_path, transforms(LINE))


def test_half_a_jpeg_is_refused(tmp_path):
    save(file := tmp_path / "photos" / "a.jpg", 240, 800)
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])

    with pytest.raises(ValueError, match=r"a\.jpg.* is not a whole picture"):
        read(tmp_path, transforms(LINE))
