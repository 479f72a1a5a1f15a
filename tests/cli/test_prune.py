"""`sparse-layers prune`: the folder that it writes, the data that it reads, and its refusals."""

import os
import shutil

import numpy as np
import pytest
from architectures import CASES, noise, tokens
from compression_helpers import correlated, mlp
from helpers import MLP, ROOT, small_cnn
from paddle import nn
from paddle.static import InputSpec
from program_helpers import assert_same, called, exported, predictor, served

import sparse_layers as sl
from sparse_layers.cli import main
from sparse_layers.data.batches import Batch, mixed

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
    fitted = mixed([Batch(image[None]) for image in np.delete(IMAGES, 7, axis=0)])
    expected = sl.sparsify(sl.load_program("source"), data=fitted)
    assert_same(served("new/target", {"image": IMAGES}), called(expected, [IMAGES]))
    old, new = (served(name, {"image": IMAGES[7:8]})[0] for name in ("source", "new/target"))
    change = np.linalg.norm(new - old) / np.linalg.norm(old - old.mean())
    assert f"changed by up to {change:.1%} on held-out" in out


def test_a_sparse_source_keeps_its_zeros(prune):
    prune("source", "sparse", "--pattern", "0.75", "--unchecked")

    kept = prune("sparse", "kept", "--pattern", "existing", "--data", "x.npy")
    prune("sparse", "calibrated", "--data", "x.npy")

    assert (zeros("kept"), "warning" in kept[2]) == ([0, 0.75, 0.75, 0.75], False)
    assert min(zeros("calibrated")[1:]) >= 0.75


def test_inspects_names_select_layers_and_an_empty_folder_stays_itself(prune, inspect, tmp_path):
    (tmp_path / "target").mkdir(0o700)
    name = inspect("source")[1]["weights"][-1]["name"]

    prune("source", "target", "--include", name, "--unchecked")

    assert zeros("target").count(0.5) == 1
    assert (tmp_path / "target").stat().st_mode & 0o777 == 0o700


def test_a_pdmodel_stays_a_pdmodel_and_other_models_stay_behind(prune, tmp_path):
    stored = ROOT / "tests" / "stored" / "program-v1"

    code, _, err = prune(stored / "paddle2.pdmodel", "target", "--exclude", "head", "--unchecked")

    names = {f"paddle2.{end}" for end in ("pdmodel", "pdiparams", "pdiparams.info")}
    assert (code, contents(tmp_path / "target").keys()) == (0, names)
    assert sl.load_program("target").head.weight.numpy().all()
    assert "the loss was not measured" in err


def test_a_stale_copy_of_the_model_is_not_passed_on(prune, tmp_path):
    for name in ("inference.onnx", "forms/model.onnx", ".cache/trt_serialized_1"):
        (tmp_path / "source" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "source" / name).write_bytes(b"dense")

    _, _, err = prune("source", "source/pruned", "--pattern", "75%", "--unchecked")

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

    code, _, err = prune("source", "new/target", "--unchecked")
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

    code, _, err = prune("source", "target", "--unchecked")

    assert (code, "remove the link" in err, "loading" in err) == (2, True, False)


def test_whatever_stays_behind_is_named(prune, tmp_path):
    prune("source", "source/earlier", "--unchecked")
    (tmp_path / "source" / ".hidden").touch()
    (tmp_path / "source" / "keys.bin").touch()

    assert (
        "not copied from source: .hidden, earlier\n" in prune("source", "whole", "--unchecked")[2]
    )
    assert (
        "source: .hidden, earlier, keys.bin\n"
        in prune("source/inference", "settings", "--unchecked")[2]
    )


@pytest.mark.parametrize("pdmodel", [False, True])
def test_outputs_keep_their_names(prune, tmp_path, pdmodel):
    source = exported(TwoOutputs(), [InputSpec([None, 8], name="x")], tmp_path / "two", pdmodel)
    for file in source.glob("*.json"):
        file.write_text(file.read_text().replace("fetch_name_", "head_"))
    feed = {"x": noise(2, 8)}

    prune(source, "target", "--pattern", "0.01", "--unchecked")

    assert predictor("target").get_output_names() == predictor(source).get_output_names()
    assert_same(served("target", feed), served(source, feed), 0.05)


@pytest.mark.parametrize("method", ["magnitude", "wanda", "KFAC"])
def test_it_prunes_by_the_method_and_prints_the_drop(prune, tmp_path, method):
    exported(mlp(), [InputSpec([None, 32], name="x")], tmp_path / "mlp")
    np.save("x.npy", x := np.concatenate(correlated(16)))

    _, out, _ = prune("mlp", "target", "--data=x.npy", "--method", method, "--metric=argmax")

    assert (
        f"the drop is {lost_on(x.reshape(8, 8, 8, 32)[:, 7].reshape(-1, 32)):.2%} of samples" in out
    )
    dense, pruned = (sl.load_program(n).parameters()[0].numpy() for n in ("mlp", "target"))
    assert np.array_equal(dense[pruned != 0], pruned[pruned != 0]) == (method != "KFAC")


def lost_on(x):
    old, new = (served(name, {"x": x})[0].argmax(1) for name in ("mlp", "target"))
    return np.mean(old != new)


def test_outputs_of_an_unclear_task_are_read_as_numbers(prune, tmp_path):
    exported(mlp(outputs=1), [InputSpec([None, 32])], tmp_path / "mlp")
    np.save("x.npy", 10 * np.concatenate(correlated(4)))

    code, out, err = prune("mlp", "target", "--data=x.npy")

    assert (code, "read as regression" in out, "could serve several" in err) == (0, True, True)


def test_a_large_change_is_a_warning(prune, tmp_path):
    exported(nn.Linear(16, 16), [InputSpec([None, 16])], tmp_path / "linear")
    np.save("x.npy", noise(64, 16))

    _, _, err = prune("linear", "target", "--pattern=.9", "--data=x.npy")

    assert "warning: the model loses" in err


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
        (["source", "target.onnx", "--accelerate", "int8"], "named as ONNX"),
        (["source", "target"], "takes --data with several samples"),
        (["source", "target", "--method", "kfac", "--unchecked"], "kfac needs --data"),
        (["source", "target", "--data", "x.npy", "--metric", "map"], "do not suit"),
        (["nowhere", "target"], "nowhere"),
        (["source", "target", "--exclude", "haed", "--unchecked"], "matches no layer"),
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
        code, _, _ = prune("source", "new/target", "--unchecked")

    assert (code, sorted(path.name for path in tmp_path.iterdir())) == (2, ["source", "x.npy"])
