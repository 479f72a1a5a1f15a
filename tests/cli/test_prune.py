"""`sparse-layers prune`: the folder that it writes, the data that it reads, and its refusals."""

import os
import shutil

import numpy as np
import pytest
from architectures import CASES, noise, tokens
from helpers import MLP, ROOT, small_cnn
from paddle import nn
from paddle.static import InputSpec
from program_helpers import assert_same, called, exported, predictor, served

import sparse_layers as sl
from sparse_layers.cli import main
from sparse_layers.data import files as data_files
from sparse_layers.graph.graph import Input

pytestmark = pytest.mark.filterwarnings("always::sparse_layers.SparsityWarning")
IMAGES = noise(10, 3, 8, 8)


class TwoOutputs(MLP):
    def forward(self, x):
        hidden = self.body(x)
        return self.head(hidden), hidden


@pytest.fixture
def prune(tmp_path, capsys, monkeypatch):
    """Runs the command in a folder with the model `source` and the data `x.npy`."""
    monkeypatch.chdir(tmp_path)
    exported(small_cnn()[0], [InputSpec([None, 3, None, None], name="image")], tmp_path / "source")
    (tmp_path / "source" / "inference.yml").write_text("Global: {model_name: 小}", "utf-8")
    np.save("x.npy", IMAGES.astype("float64"))

    def run(*arguments):
        capsys.readouterr()
        return main(["prune", *map(str, arguments)]), *capsys.readouterr()

    return run


def contents(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def zeros(folder):
    weights = (p.numpy() for p in sl.load_program(folder).parameters() if p.ndim > 1)
    return [float((weight == 0).mean()) for weight in weights]


def test_the_target_stands_in_for_the_source(prune, tmp_path):
    (tmp_path / "source" / "dictionaries").mkdir()
    (tmp_path / "source" / "dictionaries" / "keys").write_text("a")
    before = contents(tmp_path / "source")

    code, out, err = prune("source", "new/target", "--data", "x.npy")

    after = contents(tmp_path / "new" / "target")
    assert (code, contents(tmp_path / "source"), after.keys()) == (0, before, before.keys())
    assert after["inference.yml"] == before["inference.yml"]
    assert zeros("new/target") == [0, 0.5, 0.5, 0.5]
    assert "3 of 4 weights masked, all valid" in out
    assert "pruning to 2:4" in err
    fitted = [image[None] for image in np.delete(IMAGES, 7, axis=0)]
    expected = sl.sparsify(sl.load_program("source"), data=fitted)
    assert_same(served("new/target", {"image": IMAGES}), called(expected, [IMAGES]))
    old, new = (served(name, {"image": IMAGES[7:8]})[0] for name in ("source", "new/target"))
    change = np.linalg.norm(new - old) / np.linalg.norm(old - old.mean())
    assert f"changed by up to {change:.1%} on held-out" in out


def test_a_sparse_source_keeps_its_zeros(prune):
    prune("source", "sparse", "--pattern", "0.75")

    kept = prune("sparse", "kept", "--pattern", "existing", "--data", "x.npy")
    prune("sparse", "calibrated", "--data", "x.npy")

    assert (zeros("kept"), "warning" in kept[2]) == ([0, 0.75, 0.75, 0.75], False)
    assert min(zeros("calibrated")[1:]) >= 0.75


def test_inspects_names_select_layers_and_an_empty_folder_stays_itself(prune, inspect, tmp_path):
    (tmp_path / "target").mkdir(0o700)
    name = inspect("source")[1]["weights"][-1]["name"]

    prune("source", "target", "--include", name)

    assert zeros("target").count(0.5) == 1
    assert (tmp_path / "target").stat().st_mode & 0o777 == 0o700


def test_a_pdmodel_stays_a_pdmodel_and_other_models_stay_behind(prune, tmp_path):
    stored = ROOT / "tests" / "stored" / "program-v1"

    code, _, err = prune(stored / "paddle2.pdmodel", "target", "--exclude", "head")

    names = {f"paddle2.{end}" for end in ("pdmodel", "pdiparams", "pdiparams.info")}
    assert (code, contents(tmp_path / "target").keys()) == (0, names)
    assert sl.load_program("target").head.weight.numpy().all()
    assert "not measured: that takes --data" in err


def test_a_stale_copy_of_the_model_is_not_passed_on(prune, tmp_path):
    for name in ("inference.onnx", "forms/model.onnx", ".cache/trt_serialized_1"):
        (tmp_path / "source" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "source" / name).write_bytes(b"dense")

    _, _, err = prune("source", "source/pruned", "--pattern", "75%")

    assert "would still hold the original model: forms/model.onnx, inference.onnx" in err
    assert b"dense" not in contents(tmp_path / "source" / "pruned").values()
    assert zeros("source/pruned") == [0, 0.75, 0.75, 0.75]


def test_linked_side_files_are_copied_and_other_links_stay_links(prune, tmp_path):
    source, common = tmp_path / "source", tmp_path / "common"
    common.mkdir()
    (common / "words.txt").write_text("one")
    (source / "empty").mkdir()
    (source / "serve.sh").touch(0o755)
    links = {"tokenizer": "../common", "keys": "../common/words.txt", "here": ".", "loop": "loop"}
    links |= {"gone": "../gone", "../common/again": ".", "model.pdiparams": "inference.pdiparams"}
    for name, destination in links.items():
        (source / name).symlink_to(destination)

    code, _, err = prune("source", "new/target")
    shutil.rmtree(common)

    target = tmp_path / "new" / "target"
    assert (code, sorted(os.listdir(target))) == (0, sorted(os.listdir(source)))
    for name in ("keys", "tokenizer/words.txt", "here/tokenizer/again/words.txt"):
        assert (target / name).read_text() == "one"
    assert (target / "model.pdiparams").samefile(target / "inference.pdiparams")
    assert (target / "gone").readlink() == tmp_path / "gone"
    assert os.access(target / "serve.sh", os.X_OK)
    assert "links lead nowhere, in SOURCE and so in TARGET: gone, loop" in err


def test_a_link_to_a_folder_above_the_source_is_refused(prune, tmp_path):
    (tmp_path / "source" / "up").symlink_to("..")

    code, _, err = prune("source", "target")

    assert (code, "remove the link" in err, "loading" in err) == (2, True, False)


def test_whatever_stays_behind_is_named(prune, tmp_path):
    prune("source", "source/earlier")
    (tmp_path / "source" / ".hidden").touch()
    (tmp_path / "source" / "keys.bin").touch()

    assert "not copied from source: .hidden, earlier\n" in prune("source", "whole")[2]
    assert "source: .hidden, earlier, keys.bin\n" in prune("source/inference", "settings")[2]


@pytest.mark.parametrize("pdmodel", [False, True])
def test_outputs_keep_their_names(prune, tmp_path, pdmodel):
    source = exported(TwoOutputs(), [InputSpec([None, 8], name="x")], tmp_path / "two", pdmodel)
    for file in source.glob("*.json"):
        file.write_text(file.read_text().replace("fetch_name_", "head_"))
    feed = {"x": noise(2, 8)}

    prune(source, "target", "--pattern", "0.01")

    assert predictor("target").get_output_names() == predictor(source).get_output_names()
    assert_same(served("target", feed), served(source, feed), 0.05)


def test_a_large_change_is_a_warning(prune, tmp_path):
    exported(nn.Linear(16, 16), [InputSpec([None, 16])], tmp_path / "linear")
    np.save("x.npy", noise(64, 16))

    _, _, err = prune("linear", "target", "--pattern=.9", "--data=x.npy")

    assert "warning: the outputs changed by" in err


@pytest.mark.slow
@pytest.mark.usefixtures("kernels_win")
def test_an_accelerated_target_takes_its_inputs_by_name(prune, tmp_path):
    exported(CASES["BERT"].make(), CASES["BERT"].specs, tmp_path / "bert")
    ids, mask = tokens(32, 12)
    np.savez(
        "x.npz", texts=np.array([None]), attention_mask=mask > 0, input_ids=ids.astype("uint16")
    )
    feed = {"input_ids": ids, "attention_mask": mask}

    code, out, _ = prune("bert", "fast", "--data", "x.npz", "--accelerate", "INT8")
    prune("bert", "sparse", "--data", "x.npz", "--pattern", "50% blocks of 1x4")

    assert code == 0
    assert all(text in out for text in ("50% blocks of 1x4", "int8 kernel", "load_kernels()"))
    assert_same(served("fast", feed), served("sparse", feed), 0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["source", "source"], "exists already"),
        (["source", "x.npy"], "exists already"),
        (["source", "x.npy/target"], "no writable folder"),
        (["source", "new/" + "long" * 80], "too long"),
        (["source", "target.onnx"], "named as ONNX"),
        (["nowhere", "target"], "nowhere"),
        (["source", "target", "--exclude", "haed"], "matches no layer"),
        (["source", "target", "--data", "source/inference.yml"], "not a whole .npy or .npz"),
        (["source", "target", "--accelerate", "int8"], "needs --data"),
        (["source", "target", "--accelerate", "float32"], "sizes of ['image'] open"),
    ],
)
def test_a_refusal_changes_nothing(prune, tmp_path, arguments, message):
    before = contents(tmp_path)

    code, out, err = prune(*arguments)

    assert (code, out, contents(tmp_path)) == (2, "", before)
    assert message in err


def test_a_full_disk_leaves_no_target(prune, tmp_path, disk_limit):
    with disk_limit(2000):
        code, _, _ = prune("source", "new/target")

    assert (code, sorted(path.name for path in tmp_path.iterdir())) == (2, ["source", "x.npy"])


IMAGE, IDS = Input("image", (-1, 3, -1, -1), "float32"), Input("ids", (-1, -1), "int64")


def batches_of(folder, inputs, **arrays):
    np.savez(folder / "data.npz", **arrays)
    arrays = data_files.read_arrays(folder / "data.npz", inputs)
    return [batch.inputs for batch in data_files.split(arrays, inputs, 4)]


@pytest.mark.parametrize(
    ("spec", "array", "sizes"),
    [
        (IMAGE, IMAGES, [4, 4, 2]),
        (IMAGE, IMAGES.astype(">f8").reshape(2, 5, 3, 8, 8), [4, 4, 2]),
        (IMAGE, IMAGES[0], [1]),
        (Input("image", (3, 3, 8, 8), "float32"), IMAGES, [3, 3, 3]),
        (IDS, np.arange(12.0).reshape(2, 6), [2]),
    ],
)
def test_data_is_converted_and_split_as_the_model_needs(tmp_path, spec, array, sizes):
    batches = [batch[spec.name] for batch in batches_of(tmp_path, [spec], any_name=array)]

    joined = np.concatenate(batches)
    assert (list(map(len, batches)), joined.dtype) == (sizes, np.dtype(spec.dtype))
    assert np.array_equal(joined.ravel(), array.ravel()[: joined.size])


def test_an_input_without_samples_goes_into_every_batch(tmp_path):
    inputs = [IMAGE, Input("threshold", (1,), "float32")]

    batches = batches_of(tmp_path, inputs, image=IMAGES, threshold=0.5)

    assert [batch["threshold"].tolist() for batch in batches] == [[0.5]] * 3


@pytest.mark.parametrize(
    ("inputs", "arrays", "message"),
    [
        ([IMAGE], {"image": IMAGES.transpose(0, 2, 3, 1)}, "put the channels first"),
        ([IMAGE], {"image": IMAGES[:0]}, "no samples"),
        ([IMAGE], {"image": IMAGES * np.nan}, "holds NaN"),
        ([IMAGE], {"image": IMAGES.astype("float64") * 1e300}, "too large for float32"),
        ([IDS], {"ids": np.full((2, 2), 0.5)}, "does not fit"),
        ([IDS], {"ids": np.array([["a"]])}, "takes int64, not str"),
        ([IDS], {"ids": np.array([[None]])}, "not a whole"),
        ([IMAGE, IDS], {"image": IMAGES}, r"include \['ids'\]"),
        ([IMAGE, IDS], {"image": IMAGES, "ids": np.ones((3, 2))}, "numbers of samples"),
    ],
)
def test_data_that_does_not_fit_is_refused_with_the_cause(tmp_path, inputs, arrays, message):
    with pytest.raises(ValueError, match=message):
        batches_of(tmp_path, inputs, **arrays)


@pytest.mark.parametrize(
    ("spec", "raw"),
    [
        (IMAGE, np.full((1, 3, 4, 4), 200, "uint8")),
        (IMAGE, np.full((1, 3, 4, 4), 200, "int64")),
        (Input("sound", (-1, -1), "float32"), np.full((2, 400), 9000, "int16")),
    ],
)
def test_raw_signals_are_refused_until_they_are_saved_as_floats(tmp_path, spec, raw):
    with pytest.raises(ValueError, match=r'raw pixels.*astype\("float32"\)'):
        batches_of(tmp_path, [spec], x=raw)

    (batch,) = batches_of(tmp_path, [spec], x=raw.astype("float32"))
    assert np.array_equal(batch[spec.name], raw)


def test_integer_sizes_and_flags_are_not_taken_for_raw_signals(tmp_path):
    inputs = [IMAGE, Input("im_shape", (-1, 2), "float32")]

    (batch,) = batches_of(
        tmp_path, inputs, image=np.ones((1, 3, 4, 4), "uint8"), im_shape=np.int16([[640, 480]])
    )

    assert batch["im_shape"].tolist() == [[640, 480]]
