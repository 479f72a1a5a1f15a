"""Imports point one way, and the architecture page shows the real folder tree."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name

from helpers import ROOT

PACKAGE = ROOT / "sparse_layers"
# A module may import from its own folder, and from those after it.
ORDER = [
    "cli",
    "integrations",
    "compression",
    "asp",
    "layers",
    "config",
    "pruning",
    "deploy",
    "permutation",
    "calibration",
    "reporting",
    "channels",
    "tracing",
    "schedules",
    "evaluation",
    "data",
    "graph",
    "model",
    "optimizer",
    "methods",
    "masks",
    "patterns",
    "_utils",
    "_paddle",
]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imported_by(module):
    """The package's modules that a module imports, also in functions and for type checking."""
    path = MODULES[module]
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names if source in MODULES else ():
                yield name if (name := f"{source}.{alias.name}") in MODULES else source


def test_the_order_names_everything_in_the_root():
    names = {module.split(".")[1] for module in MODULES if "." in module}

    assert names == {*ORDER, "__main__"}


def test_no_module_imports_one_above_it():
    def level(module):
        name = f"{module}.".split(".")[1]
        return ORDER.index(name) if name in ORDER else -1

    upwards = [(m, other) for m in MODULES for other in imported_by(m) if level(other) < level(m)]

    assert upwards == []


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: set(imported_by(module)) for module in MODULES}

    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES) > 100


def test_the_architecture_page_lists_the_folder_tree():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    listed = re.findall(r"^\| `([\w/]+/|\w+\.py)` \|", page, re.MULTILINE)

    folders = [path.parent.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*/*.py")]
    files = [path.name for path in PACKAGE.glob("*.py") if not path.name.startswith("__")]
    assert set(listed) == {*files, *(f"{folder}/" for folder in folders)}
    assert list(dict.fromkeys(re.split("[./]", name)[0] for name in listed)) == ORDER
