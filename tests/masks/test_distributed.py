"""Two real processes, over gloo on 127.0.0.1, that start from different seeds."""

import functools
import pickle
import re
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest
from helpers import PADDLE_3, ROOT, needs_paddle_2, nm_reference, run_python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="gloo needs Linux"),
]


def modes(*names):
    """Run a test in each mode. A mode's tests share one worker, and so one launch."""
    cases = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in names]
    return pytest.mark.parametrize("mode", cases)


replicated = modes("plain", "dp", "sharding")


def launch(folder, *script):
    """Run the example's launch command, and return what each rank printed."""
    options = ["--host", "127.0.0.1", "--nproc_per_node", 2]
    env = {"PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo"}
    run_python("-m", "paddle.distributed.launch", *options, *script, cwd=folder, env=env)
    return [(folder / "log" / f"workerlog.{rank}").read_text() for rank in (0, 1)]


@pytest.fixture(scope="session")
def launched(tmp_path_factory):
    @functools.cache
    def results_of(mode):
        folder = tmp_path_factory.mktemp(mode)
        try:
            launch(folder, ROOT / "tests" / "masks" / "ranks.py", mode, folder)
        except (AssertionError, subprocess.TimeoutExpired) as error:
            return [defaultdict(lambda failure=error: failure)]  # cached, so it is tried once
        return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in (0, 1)]

    return results_of


@pytest.fixture
def ranks(launched, mode):
    """A function from a scenario of `ranks.py` to each rank's result."""

    def results(scenario):
        found = [by_scenario[scenario] for by_scenario in launched(mode)]
        for result in found:
            if isinstance(result, Exception):
                raise result
        return found

    return results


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


@replicated
@pytest.mark.parametrize("pruner", ["2:4", "asp", "global", "own scores", "own function"])
@pytest.mark.parametrize("when", ["before", "after", "after, unwrapped"])
@pytest.mark.parametrize("where", ["inside", "outside"])
def test_replicas_end_with_equal_sparse_weights(ranks, pruner, when, where):
    first, second = ranks((pruner, when, where))

    check_replicas(pruner, first, second)
    assert not any(same(first["weights"], first["start"]))


@replicated
def test_replicas_resume_with_the_saved_masks(ranks):
    first, second = ranks("resumed")

    check_replicas("resumed", first, second)
    assert all(same(second["masks"], second["saved"]))


@replicated
def test_replicas_agree_after_calibration(ranks):
    first, second = ranks("calibrated")

    check_replicas("calibrated", first, second)
    assert all(same(first["all"], second["all"]))


@modes("plain", "dp")
@pytest.mark.parametrize("with_data", [False, True])
def test_replicas_prune_the_same_channels(ranks, with_data):
    first, second = ranks(("channels", with_data))

    assert (first["ok"], second["ok"]) == (True, True)
    assert (
        same(first["masks"], second["masks"]) == same(first["weights"], second["weights"]) == [True]
    )
    assert first["shapes"] == second["shapes"] == [[16, 4, 1, 1], [16], [4, 16, 1, 1], [4]]


@modes("plain", "dp")
@pytest.mark.parametrize(
    ("schedule", "step"), [("Gradual", 3), ("SRSTE", 4), ("RigL", 4), ("saved", 4)]
)
def test_replicas_agree_under_a_schedule(ranks, schedule, step):
    one, other = ranks(schedule)

    assert one["ok"]
    assert all(same(one["masks"], other["masks"]) + same(one["weights"], other["weights"]))
    assert not all(same(one["masks"], one["start"]))
    assert f"at update {step} of" in one["position"]


@modes("sharding")
@pytest.mark.parametrize("schedule", ["Gradual", "SRSTE", "RigL"])
def test_a_schedule_is_refused_under_sharding(ranks, schedule):
    assert "cannot run under sharding" in ranks(schedule)[0]["error"]


@replicated if PADDLE_3 else modes("sharding")
def test_a_no_sync_weight_keeps_its_own_mask_and_the_other_takes_rank_0s(ranks):
    _, second = ranks("expert")

    assert same(second["masks"], second["own"]["masks"]) == [False, True]
    assert second["ok"]


@needs_paddle_2
@modes("dp")
def test_a_layer_shared_between_pipeline_stages_stays_dense(ranks):
    reasons, _ = ranks("pipeline")

    assert reasons[0] == "None"
    assert "shared between pipeline stages" in reasons[1]


@needs_paddle_2
@modes("dp")
def test_stage_3_sharding_is_refused(ranks):
    assert ["stage 3 sharding" in error for error in ranks("stage 3")[0]] == [True, True]


@modes("sharding")
@pytest.mark.parametrize("where", ["inside", "outside"])
def test_a_broadcast_that_overlaps_forward_is_refused(ranks, where):
    first, _ = ranks(where)

    assert "overlaps their broadcast" in first["error"]
    assert all(same(first["weights"], first["start"]))


@modes("mp")
@pytest.mark.parametrize("when", ["before", "after"])
def test_tensor_parallel_shards_keep_their_own_masks(ranks, when):
    first, second = ranks(when)

    assert same(first["masks"], second["masks"]) == [False, False, True]
    for result in (first, second):
        assert result["ok"]
        for dense, weight in zip(result["dense"][:2], result["weights"]):
            np.testing.assert_allclose(weight, (dense - 0.1) * nm_reference(dense), atol=1e-6)


@pytest.mark.parametrize("flags", [[], ["--sharding"]])
def test_the_example_ends_with_the_same_valid_weights_on_both_ranks(flags, tmp_path):
    logs = launch(tmp_path, ROOT / "examples" / "distributed.py", *flags)

    assert all("3 of 3 weights masked, all valid; 50.0%" in log for log in logs)
    first, second = (re.search(r"loss (\S+), digest of the weights (\w+)", log) for log in logs)
    assert first[1] != second[1]
    assert first[2] == second[2]
