"""A private module that Paddle has moved breaks one feature, with a clear message."""

import ast
import re

import pytest
from helpers import ROOT, run_python

SOURCES = sorted((ROOT / "sparse_layers").rglob("*.py"))
PUBLIC = {"Tensor", "distributed", "get_flags", "nn", "static"}

WITHOUT = """
import sys, warnings, paddle, pytest
sys.modules.update(dict.fromkeys(sys.argv[1:]))  # importing any of them now fails
import sparse_layers as sl
"""
FEATURES = """
model = paddle.nn.Linear(8, 8)
optimizer = paddle.optimizer.SGD(parameters=model.parameters())
with pytest.warns(sl.SparsityWarning, match="OpcodeExecutorCache for dropping the programs"):
    sl.sparsify(model, optimizer=optimizer)
model(paddle.ones([1, 8])).sum().backward()
optimizer.step()
assert (model.weight.numpy() == 0).mean() == 0.5
sl.save(model, "net.safetensors")

warnings.simplefilter("ignore")
with pytest.raises(ImportError, match="for reading saved programs.*upgrade sparse_layers"):
    sl.export(model, "net", [paddle.ones([1, 8])])
paddle.enable_static()
loss = paddle.static.nn.fc(paddle.static.data("x", [1, 8]), 8).mean()
with pytest.raises(ImportError, match="pass_base.PassBase for masking static programs"):
    sl.asp.decorate(paddle.optimizer.SGD()).minimize(loss)
"""


def test_only_public_names_are_imported_from_paddle():
    found = set()
    for node in (n for path in SOURCES for n in ast.walk(ast.parse(path.read_bytes()))):
        if isinstance(node, ast.ImportFrom):
            found |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}

    assert {name for name in found if name.startswith("paddle.")} == {f"paddle.{n}" for n in PUBLIC}


@pytest.mark.slow
def test_the_package_imports_without_any_private_module():
    text = "".join(path.read_text(encoding="utf-8") for path in SOURCES)
    modules = set(re.findall(r'PrivateModule\(\s*"([\w.]+)"', text))

    assert "paddle.base.core" in modules
    run_python("-c", WITHOUT, *modules, "paddle.distributed.fleet", "paddle.incubate")


@pytest.mark.slow
def test_a_moved_module_breaks_only_the_feature_that_needs_it(tmp_path):
    moved = [
        "paddle.base.proto.framework_pb2",
        "paddle.distributed.passes.pass_base",
        "paddle.distributed.fleet.utils.sequence_parallel_utils",
        "paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage2",
        "paddle.jit.sot.opcode_translator.executor.executor_cache",
    ]

    run_python("-c", WITHOUT + FEATURES, *moved, cwd=tmp_path)
