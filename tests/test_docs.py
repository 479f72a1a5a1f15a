"""The documentation's code and the examples run as written."""

import gzip
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from helpers import MLP, ROOT, batch, run_python, values
from paddle.static import InputSpec
from program_helpers import exported

import sparse_layers as sl
from sparse_layers.cli import main
from sparse_layers.deploy.serving import opened

READMES = ["README.md", "README.zh-CN.md"]
MANUAL = [f"docs/{page.name}" for page in sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*READMES, *MANUAL, "CHANGELOG.md"]


def blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def commands(start):
    lines = (line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines())
    return sorted({line for line in lines if line.startswith(start)})


def run_strictly(script, cwd):
    """Run a script in a seeded process where every warning of ours is an error."""
    launcher = (
        "import runpy, sys, warnings, numpy, paddle, sparse_layers as sl;"
        "paddle.seed(0); numpy.random.seed(0);"
        f"sys.path.insert(0, {str(ROOT / 'examples')!r});"
        "warnings.simplefilter('error', sl.SparsityWarning);"
        # By real times, a dense candidate may win on a model as small as the pages'.
        "warnings.filterwarnings('ignore', '.* so the result is not pruned');"
        f"runpy.run_path({str(script)!r}, run_name='__main__')"
    )
    return run_python("-c", launcher, cwd=cwd)


def run_page(page, folder):
    # From a file, since `jit.save` reads the source of the layers that it traces.
    (folder / "page.py").write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    return run_strictly("page.py", cwd=folder)


@pytest.mark.slow
@pytest.mark.parametrize("page", READMES)
def test_the_readme_prints_the_report_that_it_shows(page, tmp_path):
    def without_random_figures(text):
        return re.sub(r"\d\d\.\d%(?= +[\d.]+ kB)", "", text)

    printed = run_page(page, tmp_path)

    assert without_random_figures(blocks(page, "text")[0]) in without_random_figures(printed)
    assert (tmp_path / "out" / "net.pdiparams").exists()


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in MANUAL if blocks(page, "python")])
def test_a_pages_code_runs_with_its_assertions(page, tmp_path):
    assert any("assert" in block for block in blocks(page, "python"))
    run_page(page, tmp_path)


@pytest.mark.slow
def test_the_readmes_call_of_compress_runs(tmp_path):
    english, chinese = (re.sub(" +#.*", "", blocks(page, "py")[0]) for page in READMES)
    given = (
        "import numpy, paddle, sparse_layers as sl\n"
        "model, input_spec = paddle.nn.Linear(16, 4), [paddle.static.InputSpec([None, 16])]\n"
        "batches = list(numpy.random.randn(8, 256, 16))\n"
    )
    (tmp_path / "page.py").write_text(given + english)

    assert "chosen" in run_strictly("page.py", tmp_path)
    assert (english, (tmp_path / "out" / "fast.pdiparams").exists()) == (chinese, True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sparse_layers.SparsityWarning")
@pytest.mark.parametrize("command", commands("sparse-layers compress"))
def test_a_pages_compress_command_runs_on_a_stand_in(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, *arguments = shlex.split(command)
    (source, target), x = arguments[1:3], values(batch(1024))
    exported(MLP(), [InputSpec([None, 8], name="x")], source)
    for data in map(Path, re.findall(r"--data (\S+)", command)):
        file = data if data.suffix else data / "first.npy"
        file.parent.mkdir(exist_ok=True)
        (np.savez if file.suffix == ".npz" else np.save)(file, x)

    assert main(arguments) == 0

    new, old = (opened(Path(path))(x).numpy().argmax(1) for path in (target, source))
    assert np.mean(new == old) > 0.7


@pytest.mark.parametrize("page", PAGES)
def test_links_and_make_targets_exist(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)

    for link in re.findall(r"\]\(([\w/.-]+)[#)]", text):
        assert ((ROOT / page).parent / link).exists()
    assert set(re.findall(r"(?:^|`)make ([\w-]+)", text, re.MULTILINE)) <= set(targets)


@pytest.mark.slow
def test_the_demo_raises_no_warning(tmp_path):
    assert "all valid" in run_strictly(ROOT / "examples" / "digits.py", tmp_path)


def test_both_readmes_have_the_same_links_and_figures():
    texts = [(ROOT / page).read_text(encoding="utf-8") for page in READMES]

    for pattern in (r"\(docs/[\w.-]+", r"\d+(?:\.\d+)+|\d+%"):
        english, chinese = (sorted(re.findall(pattern, text)) for text in texts)
        assert english == chinese != []


def test_the_api_page_lists_every_public_name():
    listed = re.findall(r"`(\w+)[(`]", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"))

    assert set(sl.__all__) <= set(listed)


@pytest.mark.slow
def test_the_fashion_examples_read_idx_files_and_serve(tmp_path):
    for stem, suffix, pack in (("train", ".gz", gzip.compress), ("t10k", "", bytes)):
        labels = np.arange(40, dtype="uint8") % 10
        images = np.random.randint(0, 256, (40, 28, 28), dtype="uint8")
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (tmp_path / f"{stem}-{name}-ubyte{suffix}").write_bytes(pack(header + array.tobytes()))

    printed = run_python(ROOT / "examples" / "fashion_mnist.py", "--data", ".", cwd=tmp_path)

    assert "agrees with the eager model on all 40 test images" in printed
    printed = run_python(ROOT / "examples" / "ship.py", "--data", ".", cwd=tmp_path)
    sizes = dict(re.findall(r"^(dense|sparse) +[\d.]+% +(\d+) kB", printed, re.MULTILINE))
    assert int(sizes["sparse"]) < 0.15 * int(sizes["dense"])
    printed = run_python(ROOT / "examples" / "channels.py", "--data", ".", cwd=tmp_path)
    size, change = re.findall(r"onnx: (\d+) kB, .* within (\S+) of", printed)[0]
    assert int(size) < 0.45 * int(sizes["dense"])
    assert float(change) <= 1e-4
