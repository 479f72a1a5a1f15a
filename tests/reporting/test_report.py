import json
from xml.etree import ElementTree

import numpy as np
import paddle
import pytest
from helpers import MLP, linear_with, small_cnn, snapshot, values, write_behind_masks
from paddle import nn

import sparse_layers as sl


def small_model():
    layers = {"fc": linear_with([[1, 2, 3, 4]] * 2), "头部": linear_with([[1, 1]] * 4)}
    return sl.sparsify(nn.LayerDict(layers), exclude="头部")


def test_the_table_lines_up():
    assert str(sl.report(small_model())).splitlines() == [
        "layer  shape  pattern  sparsity  kept magnitude  packed  tensor cores"
        "                    status",
        "fc     4x2    2:4         50.0%           70.0%    17 B  4 inputs, not a multiple of 16"
        "  valid",
        "头部   2x4    -            0.0%               -    32 B  -"
        "                               dense: excluded",
        "1 of 2 weights masked, all valid; 25.0% of 16 values are zero",
        "64 B of weights pack to 49 B",
    ]


def test_to_dict_is_plain_json():
    found = sl.report(small_model()).to_dict()

    assert json.loads(json.dumps(found)) == found
    assert (found["ok"], found["sparsity"]) == (True, 0.25)
    assert found["layers"][0] == {
        "name": "fc",
        "weight": "weight",
        "shape": [4, 2],
        "pattern": "2:4",
        "sparsity": 0.5,
        "kept_magnitude": pytest.approx(0.7),
        "valid": True,
        "reason": None,
        "shared_with": [],
        "kernel": None,
        "speedup": None,
        "dense_bytes": 32,
        "packed_bytes": 17,
        "multiply_adds": None,
        "multiply_adds_saved": None,
        "fits_tensor_cores": False,
        "tensor_core_dtypes": [],
        "inputs_kept": None,
        "shrunk_shape": None,
        "reconstruction_error": None,
        "calibration_note": None,
        "target_sparsity": None,
        "schedule": None,
        "tensor_core_obstacle": "4 inputs, not a multiple of 16",
        "precision": None,
        "int8_error": None,
        "kernel_note": None,
    }


def test_control_characters_in_a_name_stay_text():
    table = str(sl.report(nn.LayerDict({"a\n\x1b[2Jb": nn.Linear(4, 4)})))

    assert table.splitlines()[1].startswith(r"a\n\x1b[2Jb")


def test_non_zeros_behind_a_mask_are_found_and_not_repaired():
    model = sl.sparsify(MLP())
    write_behind_masks(model.head)
    before = snapshot(model)

    found = sl.report(model)

    assert not found.ok
    assert [(entry.valid, entry.sparsity) for entry in found.layers] == [(True, 0.5), (False, 0)]
    assert "INVALID: non-zeros stored behind the mask: 32" in str(found)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("pattern", "rows"),
    [
        ("2:4", [[1, 1, 1, 0], [1, 0, 0, 0]] * 2),
        (sl.NM(2, 4, transposable=True), [[1, 1, 0, 0]] * 4),
        (sl.Block(0.5, (2, 2)), [[1, 0, 1, 0]] * 4),
        (0.5, [[1, 1, 1, 0]] * 4),
    ],
    ids=str,
)
def test_a_weight_that_obeys_a_corrupted_mask_is_invalid(pattern, rows):
    layer, stored = sl.sparsify(nn.Linear(4, 4), pattern), np.array(rows).T.copy()
    with paddle.no_grad():
        paddle.assign(stored.astype(bool), layer.weight_mask)
        paddle.assign(stored.astype("float32"), layer.weight)

    (entry,) = sl.report(layer).layers

    assert entry.valid is False
    assert "does not fit" in entry.reason


@pytest.mark.parametrize(
    ("saved", "shown"), [("2:4", "2:4"), ("1:4", "1:4"), ("3:8", "3:8"), (0.75, "75% unstructured")]
)
def test_a_loaded_mask_is_shown_with_the_pattern_that_it_has(saved, shown):
    layer = sl.sparsify(nn.Linear(32, 16))

    layer.set_state_dict(sl.sparsify(nn.Linear(32, 16), saved).state_dict())

    (entry,) = sl.report(layer).layers
    assert (entry.pattern, entry.valid, entry.kept_magnitude) == (shown, True, None)


def test_a_loaded_mask_that_keeps_everything_is_invalid():
    layer = sl.sparsify(nn.Linear(8, 8))

    layer.weight_mask.set_value(paddle.ones([8, 8]))

    assert not sl.report(layer).ok


def test_a_model_without_masks_is_measured_but_not_ok():
    found = sl.report(sl.finalize(sl.sparsify(MLP())))

    assert (found.ok, found.sparsity) == (False, 0.5)
    assert {entry.reason for entry in found.layers} == {"no mask"}
    assert (sl.report(nn.ReLU()).ok, sl.report(nn.ReLU()).sparsity) == (False, 0)


def test_kept_magnitude_matches_numpy():
    layer = nn.Conv2D(8, 8, 3)
    dense = np.abs(values(layer.weight)).sum()

    (entry,) = sl.report(sl.sparsify(layer, 0.8)).layers

    assert entry.kept_magnitude == pytest.approx(np.abs(values(layer.weight)).sum() / dense, 1e-5)


def test_a_loaded_mask_with_a_short_group_is_still_nm():
    layer = sl.sparsify(nn.Linear(32, 1))

    layer.weight_mask.set_value(np.array([[1, 1, 0, 0] * 7 + [1, 0, 0, 0]]).T)

    assert sl.report(layer).layers[0].pattern == "2:4"


def test_multiply_adds_are_counted_on_a_copy():
    class Net(nn.Layer):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2D(8, 16, 3, stride=2, groups=2, data_format="NHWC")
            self.norm = nn.BatchNorm2D(16, data_format="NHWC")
            self.up = nn.Conv2DTranspose(16, 4, 2, stride=2, data_format="NHWC")
            self.twice, self.idle = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            return self.twice.forward(self.twice(self.up(self.norm(self.conv(x)))))

    model = sl.sparsify(Net(), {"conv": "1:4", "*": "2:4"})
    write_behind_masks(model.idle)
    before = snapshot(model)

    found = sl.report(model, np.ones((5, 7, 7, 8), "float32"))

    work = [5 * 3 * 3 * 16 * 4 * 9, 5 * 3 * 3 * 16 * 4 * 4, 2 * 5 * 6 * 6 * 16]
    assert [layer.multiply_adds for layer in found.layers] == [*work, None]
    assert found.multiply_adds_saved == 0.75 * work[0] + 0.5 * (work[1] + work[2])
    assert "65.0% of 43.2 k multiply-adds are saved" in str(found)
    assert (snapshot(model), model.training) == (before, True)
    assert sl.report(model).multiply_adds is None


@pytest.mark.usefixtures("kernels_win")
def test_an_accelerated_copy_saves_the_same_multiply_adds():
    model, x = small_cnn()

    found = sl.report(sl.accelerate(sl.sparsify(model), x), x)

    assert found.multiply_adds_saved == sl.report(model, x).multiply_adds_saved > 0


@pytest.mark.parametrize(
    ("shape", "pattern", "dtype", "expected"),
    [
        ((32, 32), "2:4", "float16", (True, ("float16", "bfloat16", "int8"), None)),
        (
            (32, 32),
            "2:4",
            "float32",
            (False, ("float16", "bfloat16", "int8"), "needs float16 or int8"),
        ),
        ((32, 48), "1:4", "float32", (False, ("float16", "bfloat16"), "needs float16")),
        ((32, 10), "2:4", "float16", (False, (), "10 outputs, not a multiple of 16")),
        ((32, 32), "4:8", "float16", (False, (), None)),
    ],
)
def test_valid_is_not_the_same_as_fitting_tensor_cores(shape, pattern, dtype, expected):
    layer = sl.sparsify(nn.Linear(*shape), pattern)
    layer.to(dtype=dtype)

    (w,) = sl.report(layer).layers

    assert w.valid
    assert (w.fits_tensor_cores, w.tensor_core_dtypes, w.tensor_core_obstacle) == expected


def test_names_stay_text_in_a_notebook_and_in_a_plot(tmp_path):
    name = r"<b>$\bad{$&"
    found = sl.report(sl.sparsify(nn.LayerDict({name: nn.Linear(8, 8)})))

    found.plot(tmp_path / "new" / "net.svg")

    rows = list(ElementTree.fromstring(found._repr_html_()).iter("tr"))
    assert [[cell.text for cell in row][:3] for row in rows[1:]] == [[name, "8x8", "2:4"]]
    assert ElementTree.parse(tmp_path / "new" / "net.svg").getroot().tag.endswith("svg")
    with pytest.raises(ValueError, match=r"must end in \.png"):
        found.plot(tmp_path / "net.txt")
