"""Every warning is a SparsityWarning that points at the user's own line."""

import paddle
import pytest
from helpers import MLP, ROOT, batch

import sparse_layers as sl


def scheduled():
    return sl.sparsify(MLP(), schedule=sl.SRSTE(until=9))


CALLS = {
    "sparsify": lambda path: sl.sparsify(MLP(), method="magnitude", data=[batch()]),
    "backward": lambda path: (model := scheduled())(batch()).sum().backward() or model,
    "finalize": lambda path: sl.finalize(scheduled()),
    "save": lambda path: sl.save(MLP(), path),
    "export": lambda path: sl.export(scheduled(), path, [batch()]),
    "jit.save": lambda path: paddle.jit.save(scheduled(), str(path), [batch()]),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_warning_has_our_category_and_points_at_the_caller(name, tmp_path):
    with pytest.warns(sl.SparsityWarning) as caught:
        CALLS[name](tmp_path / "net")

    ours = [warning for warning in caught if warning.category is sl.SparsityWarning]
    assert {warning.filename for warning in ours} == {__file__}
    assert issubclass(sl.SparsityWarning, UserWarning)


def test_no_module_warns_by_itself():
    sources = (ROOT / "sparse_layers").rglob("*.py")

    assert [p.name for p in sources if b"warnings.warn(" in p.read_bytes()] == ["warnings.py"]
