"""Two real processes, over gloo on 127.0.0.1, that start from different seeds."""

import pickle
import re
import sys

import numpy as np
import pytest
from helpers import PADDLE_3, ROOT, nm_reference, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="gloo needs Linux")


def launch(folder, *script):
    """Run the example's launch command, and return what each rank printed."""
    options = ["--host", "127.0.0.1", "--nproc_per_node", 2]
    env = {"PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo"}
    run_python("-m", "paddle.distributed.launch", *options, *script, cwd=folder, env=env)
    return [(folder / "log" / f"workerlog.{rank}").read_text() for rank in (0, 1)]


def results_of(mode, folder):
    launch(folder, ROOT / "tests" / "masks" / "ranks.py", mode, folder)
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in (0, 1)]


def same(first, second):
    return [np.array_equal(a, b) for a, b in zip(first, second)]


def check_replicas(case, first, second):
    assert (first["ok"], second["ok"]) == (True, True), case
    for key in ("weights", "masks"):
        assert same(first[key], second[key]) == [True] * 3, case
    for weight, mask in zip(first["weights"], first["masks"]):
        assert ((weight != 0) == mask).all(), case
        if "global" not in case:
            assert (mask.reshape(len(mask), -1, 4, *mask.shape[2:]).sum(axis=2) == 2).all(), case


@pytest.mark.parametrize("mode", ["plain", "dp", "sharding"])
def test_replicas_end_with_equal_sparse_weights(mode, tmp_path):
    first, second = results_of(mode, tmp_path)

    trained = [case for case in first if isinstance(case, tuple)]
    assert len(trained) == 30
    for case in trained:
        check_replicas(case, first[case], second[case])
        assert not any(same(first[case]["weights"], first[case]["start"])), case

    check_replicas("resumed", first["resumed"], second["resumed"])
    assert all(same(second["resumed"]["masks"], second["resumed"]["saved"]))

    check_replicas("calibrated", first["calibrated"], second["calibrated"])
    assert all(same(first["calibrated"]["all"], second["calibrated"]["all"]))
    for one, other, step in zip(first["scheduled"], second["scheduled"], (3, 4, 4)):
        if mode == "sharding":
            assert "cannot run under sharding" in one["error"]
        else:
            assert one["ok"]
            assert all(same(one["masks"], other["masks"]) + same(one["weights"], other["weights"]))
            assert not all(same(one["masks"], one["start"]))
            assert f"at update {step} of" in one["position"]

    # A weight marked `no_sync` keeps its own mask; the other takes rank 0's.
    if PADDLE_3 or mode == "sharding":
        assert same(second["expert"]["masks"], second["expert"]["own"]["masks"]) == [False, True]
        assert second["expert"]["ok"]
    if mode == "dp" and not PADDLE_3:
        assert first["pipeline"][0] == "None"
        assert "shared between pipeline stages" in first["pipeline"][1]
        assert ["stage 3 sharding" in error for error in first["stage 3"]] == [True, True]
    for where in ("inside", "outside") if mode == "sharding" else ():
        assert "overlaps their broadcast" in first[where]["error"]
        assert all(same(first[where]["weights"], first[where]["start"]))


def test_tensor_parallel_shards_keep_their_own_masks(tmp_path):
    ranks = results_of("mp", tmp_path)

    for when in ("before", "after"):
        first, second = (results[when] for results in ranks)
        assert same(first["masks"], second["masks"]) == [False, False, True], when
        for result in (first, second):
            assert result["ok"], when
            for dense, weight in zip(result["dense"][:2], result["weights"]):
                np.testing.assert_allclose(weight, (dense - 0.1) * nm_reference(dense), atol=1e-6)


@pytest.mark.parametrize("flags", [[], ["--sharding"]])
def test_the_example_ends_with_the_same_valid_weights_on_both_ranks(flags, tmp_path):
    logs = launch(tmp_path, ROOT / "examples" / "distributed.py", *flags)

    assert all("3 of 3 weights masked, all valid; 50.0%" in log for log in logs)
    first, second = (re.search(r"loss (\S+), digest of the weights (\w+)", log) for log in logs)
    assert first[1] != second[1]
    assert first[2] == second[2]
