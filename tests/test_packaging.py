"""The main job runs from an installed copy, outside the checkout."""

import re
import shutil
import subprocess

import pytest
from helpers import ROOT, run_python

pytestmark = pytest.mark.slow

PIP_OPTIONS = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]


def from_wheel(source):
    run_python("-m", "pip", "wheel", *PIP_OPTIONS, "--wheel-dir", source / "dist", source)
    (wheel,) = (source / "dist").glob("paddle_sparse_layers-*.whl")
    return wheel


def from_git(source):
    if not shutil.which("git"):
        pytest.skip("needs git")
    git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Source"]):
        subprocess.run([*git, *command], cwd=source, check=True)
    return f"paddle-sparse-layers @ git+file://localhost{source.as_posix()}"


@pytest.mark.parametrize("package", [from_wheel, from_git])
def test_the_demo_runs_from_an_installed_copy(package, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "sparse_layers", source / "sparse_layers")
    for name in ("setup.py", "pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    run_python("-m", "pip", "install", *PIP_OPTIONS, "--target", site, package(source))
    outside = {"cwd": tmp_path, "env": {"PYTHONPATH": str(site)}}

    printed = run_python(ROOT / "examples" / "digits.py", **outside)

    assert str(site) in run_python("-c", "import sparse_layers; print(sparse_layers)", **outside)
    # An editable install of the checkout would cover for a file that the package lacks.
    installed, written = (
        {path.relative_to(top) for path in top.rglob("*.*") if path.suffix != ".pyc"}
        for top in (site / "sparse_layers", ROOT / "sparse_layers")
    )
    assert installed == written
    assert "--require" in run_python(site / "bin" / "sparse-layers", "inspect", "-h", **outside)
    accuracy = {k: float(v) for k, v in re.findall(r"^(.+): +([\d.]+)% acc", printed, re.MULTILINE)}
    assert accuracy["predictor"] == accuracy["fine-tuned"] > 95
    assert "3 of 4 weights masked, all valid" in printed
