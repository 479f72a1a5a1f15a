"""What users' programs and pickles rely on."""

import pickle
from importlib.metadata import version

from helpers import ROOT

import sparse_layers as sl


def test_the_version_is_the_installed_one():
    assert sl.__version__ == version("paddle-sparse-layers")


def test_pickles_of_public_values_from_the_first_release_open():
    stored = pickle.loads((ROOT / "tests" / "stored" / "public-values.pickle").read_bytes())

    patterns = [sl.NM(2, 4), sl.Block(0.5, (1, 4)), sl.Unstructured(0.9, allocation="global")]
    schedules = [sl.Gradual(begin=0, end=8, every=2), sl.SRSTE(until=9), sl.RigL(until=9, every=2)]
    assert (stored["patterns"], stored["schedules"]) == (patterns, schedules)
    assert stored["classes"] == [sl.SparseLinear, sl.SparseConv2D]
    assert stored["enums"] == [sl.asp.MaskAlgo.MASK_1D, sl.asp.CheckMethod.CHECK_2D]
    assert "1 of 2 weights permuted" in str(stored["summary"])
    assert stored["report"].ok
    assert "2 of 2 weights masked, all valid; 50.0% of 96 values" in str(stored["report"])
