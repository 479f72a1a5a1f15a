"""Old layouts of a model's folder, and files that are no saved program, in every command."""

import os
import shutil
import tarfile

import numpy as np
import onnx
import paddle
import pytest
from helpers import MLP, batch, values
from paddle import inference, nn
from paddle.static import InputSpec
from program_helpers import assert_same, called, exported

import sparse_layers as sl
from sparse_layers.cli import main

pytestmark = pytest.mark.filterwarnings("always::sparse_layers.SparsityWarning")
ROWS = [InputSpec([None, 8], name="rows")]


def two_layers():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))


def old_folder(folder, model, program, weights):
    """Export under these names. Without `weights`, each tensor has its own file."""
    exported(model, ROWS, folder, pdmodel=True)
    (folder / "inference.pdiparams.info").unlink()
    (folder / "inference.pdmodel").rename(folder / program)
    if weights:
        (folder / "inference.pdiparams").rename(folder / weights)
    else:
        (folder / "inference.pdiparams").unlink()
        for tensor in model.parameters():
            paddle.save(
                tensor.value().get_tensor(), str(folder / tensor.name), use_binary_format=True
            )
    (folder / "infer_cfg.yml").write_text("arch: MLP")
    return folder


def served(folder, program, weights, x):
    paths = [folder / program, folder / weights] if weights else [folder]
    config = inference.Config(*map(str, paths))
    config.disable_glog_info()
    config.disable_mkldnn()
    if not weights and hasattr(config, "enable_new_ir"):
        config.enable_new_ir(False)
    predictor = inference.create_predictor(config)
    predictor.get_input_handle("rows").copy_from_cpu(x)
    predictor.run()
    return [predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()]


@pytest.mark.parametrize(
    ("program", "weights"),
    [
        ("__model__", "__params__"),
        ("model", "params"),
        ("model.pdmodel", "params.pdiparams"),
        ("net.prog", "net.weights"),
        ("__model__", None),
    ],
)
def test_an_old_layout_opens_and_its_target_has_that_layout(inspect, tmp_path, program, weights):
    model, x, target = two_layers(), values(batch()), tmp_path / "target"
    source = old_folder(tmp_path / "source", model, program, weights)

    for name in filter(None, (".", program, weights)):
        assert_same(called(sl.load_program(source / name), [x]), called(model, [x]))
        assert len(inspect(source / name)[1]["weights"]) == 2
    assert main(["prune", str(source), str(target), "--unchecked"]) == 0

    names = set(os.listdir(target))
    if weights:
        assert names == {program, weights, "infer_cfg.yml"}
    else:
        assert (len(names), names > {program, "infer_cfg.yml"}) == (6, True)
    assert inspect(target, "--require", "2:4")[0] == 0
    assert_same(served(target, program, weights, x), called(sl.sparsify(model), [x]))


def test_a_missing_file_of_an_old_layout_is_named(tmp_path):
    model = two_layers()
    (old_folder(tmp_path / "each", model, "__model__", None) / model[2].bias.name).unlink()
    (old_folder(tmp_path / "one", model, "__model__", "__params__") / "__params__").unlink()

    with pytest.raises(FileNotFoundError, match=f'"{model[2].bias.name}" is missing'):
        sl.load_program(tmp_path / "each")
    with pytest.raises(FileNotFoundError, match="put __params__"):
        sl.load_program(tmp_path / "one")


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    """A folder of files that users mistake for a model."""
    folder, model = tmp_path_factory.mktemp("others"), sl.sparsify(MLP())
    (folder / "in").mkdir()
    empty = onnx.helper.make_model(onnx.helper.make_graph([], "empty", [], []))
    for name in ("net.onnx", "onnx.bin", "in/model.onnx"):
        onnx.save(empty, str(folder / name))
    sl.save(model, folder / "packed")
    paddle.save(model.state_dict(), str(folder / "best.pdparams"))
    shutil.copy(folder / "best.pdparams", folder / "pickled")
    (folder / "net.nb").write_bytes(b"\2\0v2.12")
    with tarfile.open(folder / "infer.tar", "w") as archive:
        archive.add(exported(model, ROWS, folder / "pointer"))
    shutil.copy(folder / "pointer" / "inference.pdiparams", folder / "lone.pdiparams")
    (folder / "pointer" / "inference.pdiparams").write_text("version https://git-lfs.github.com/")
    (folder / "link").symlink_to("unmounted")
    np.save(folder / "x.npy", values(batch()))
    return folder


@pytest.mark.parametrize(
    ("name", "cause", "remedy"),
    [
        ("net.onnx", "is an ONNX model", "Paddle model that it was made from"),
        ("onnx.bin", "is an ONNX model", "X2Paddle"),
        ("in", "is an ONNX model", "X2Paddle"),
        ("packed", "packed checkpoint", "sparse_layers.export"),
        ("best.pdparams", "is a state dict", "sparse_layers.export"),
        ("best", "is a state dict", "sparse_layers.export"),
        ("pickled", "is a state dict", "sparse_layers.export"),
        ("net.nb", "Paddle Lite", "Paddle model that it was made from"),
        ("infer.tar", "is an archive", "unpack it"),
        ("pointer", "Git LFS pointer", "git lfs pull"),
        ("lone.pdiparams", "their program is not beside them", ".pdmodel"),
        ("link", 'is a link to "unmounted"', "does not exist"),
        ("x.npy", "is not a saved Paddle program", "give a .pdmodel"),
    ],
)
def test_another_kind_of_source_is_named_with_a_remedy(others, capsys, name, cause, remedy):
    arguments = [others / name, others / "target", "--data", others / "x.npy"]

    code = main(["compress", *map(str, arguments)])

    said = capsys.readouterr().err
    assert (code, cause in said, remedy in said) == (2, True, True), said


@pytest.mark.parametrize(
    ("name", "cause"), [("infer.tar", "unpack it"), ("net.nb", "Paddle Lite"), ("pointer", "LFS")]
)
def test_inspect_names_the_kinds_that_it_cannot_read(others, inspect, name, cause):
    code, said = inspect(others / name)

    assert (code, cause in said) == (2, True)
