"""`sparse-layers record` saves what a program feeds its predictors, and `--data` reads that."""

import sys

import paddle
import pytest
from helpers import ROOT
from paddle import nn
from paddle.static import InputSpec
from program_helpers import exported

from sparse_layers.cli import main
from sparse_layers.data.files import open_data
from sparse_layers.graph.graph import Input

INPUTS = [Input("x", (-1, 4), "float32"), Input("ids", (-1, -1), "int64")]
STORED = ROOT / "tests" / "stored" / "recording-v1.npz"
SCRIPT = """
import glob, sys
import numpy as np
from paddle.inference import Config, create_predictor

for folder in sys.argv[2:]:
    (program,) = glob.glob(f"{folder}/*.json") + glob.glob(f"{folder}/*.pdmodel")
    config = Config(program, glob.glob(f"{folder}/*.pdiparams")[0])
    config.disable_glog_info()
    predictor = create_predictor(config)
    for size in (1, 2):
        predictor.get_input_handle("x").copy_from_cpu(np.full((size, 4), size, "float32"))
        predictor.get_input_handle("ids").copy_from_cpu(np.full((size, size + 2), 7, "int64"))
        predictor.run()
exec(sys.argv[1])
"""
FED = [{"x": [[1] * 4], "ids": [[7] * 3]}, {"x": [[2] * 4] * 2, "ids": [[7] * 4] * 2}]


class TwoInputs(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 2)

    def forward(self, x, ids):
        return self.linear(x) + ids.astype("float32").mean()


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "serve.py").write_text(SCRIPT)
    for folder in ("one/net", "two/net"):
        specs = [InputSpec([None, 4], name="x"), InputSpec([None, None], "int64", "ids")]
        exported(TwoInputs(), specs, tmp_path / folder)


def calls_in(file, inputs=INPUTS):
    with open_data([file], inputs, file) as data:
        return [{name: array.tolist() for name, array in part.items()} for part in data._parts]


@pytest.mark.parametrize(
    "start", [["python3", "serve.py"], ["python", "-m", "serve"], ["serve.py"]]
)
def test_each_models_calls_come_back_as_data(start, tmp_path, capsys):
    before = sys.argv, list(sys.path), paddle.inference.create_predictor

    assert main(["record", "seen", "--", *start, "pass", "one/net", "two/net"]) == 0

    assert [calls_in(tmp_path / "seen" / name) for name in ("net.npz", "net-2.npz")] == [FED] * 2
    assert capsys.readouterr().out.count("has 3 samples") == 2
    assert (sys.argv, sys.path, paddle.inference.create_predictor) == before
    with pytest.raises(ValueError, match="recorded from another model"):
        calls_in(tmp_path / "seen" / "net.npz", [Input("image", (-1, 4), "float32")])


@pytest.mark.parametrize(
    ("end", "code"), [("raise KeyboardInterrupt", 130), ("sys.exit(3)", 3), ("1 / 0", 1)]
)
def test_a_program_that_ends_badly_keeps_what_it_has_fed(end, code, tmp_path):
    assert main(["record", "seen", "--", "python", "serve.py", end, "one/net"]) == code

    assert calls_in(tmp_path / "seen" / "net.npz") == FED


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["seen"], "give a command"),
        (["seen", "--", "python", "other.py"], "no script or command"),
        (["seen", "--", "python", "-u", "serve.py"], 'leave out "-u"'),
        (["seen", "--", "sh", "-c", "true"], "no Python program"),
        (["seen", "--", "python", "serve.py", "pass"], "nothing was recorded"),
        (["one", "--", "python", "serve.py", "pass", "one/net"], "exists already"),
    ],
)
def test_mistakes_are_named_and_leave_nothing(arguments, message, tmp_path, capsys):
    assert main(["record", *arguments]) == 2

    assert message in capsys.readouterr().err
    assert not (tmp_path / "seen").exists()


LATE = """
import threading, time
from concurrent.futures import ThreadPoolExecutor
idle = ThreadPoolExecutor(1)
idle.submit(int).result()
threading.Thread(target=lambda run=predictor.run, wait=time.sleep: (wait(0.5), run())).start()
"""
POOLED = """
from paddle.inference import PredictorPool
config = Config(program, glob.glob(f"{folder}/*.pdiparams")[0])
pool = PredictorPool(config, 2)
predictor = (getattr(pool, "retrieve", None) or pool.retrive)(1)
predictor.get_input_handle("x").copy_from_cpu(np.full((2, 4), 2, "float32"))
predictor.get_input_handle("ids").copy_from_cpu(np.full((2, 4), 7, "int64"))
predictor.run()
"""


@pytest.mark.parametrize("end", [LATE, POOLED], ids=["a thread that outlives it", "a pool"])
def test_no_call_of_a_program_is_missed(end, tmp_path):
    assert main(["record", "seen", "--", "python", "serve.py", end, "one/net"]) == 0

    assert calls_in(tmp_path / "seen" / "net.npz") == [*FED, FED[1]]


def test_a_forked_worker_leaves_the_recording_whole(tmp_path):
    fork = (
        "import multiprocessing; process = multiprocessing.get_context('fork').Process;"
        "worker = process(target=lambda: [predictor._record(None) for _ in range(99)]);"
        "worker.start(); worker.join(); sys.exit(worker.exitcode)"
    )

    assert main(["record", "seen", "--", "serve.py", fork, "one/net"]) == 0

    assert calls_in(tmp_path / "seen" / "net.npz") == FED


def test_the_example_has_the_batch_size_although_the_calls_were_smaller():
    with open_data([STORED], INPUTS, STORED) as data:
        assert [len(array) for array in data.example(8).values()] == [8, 8]


def test_a_stored_recording_opens():
    assert calls_in(STORED) == FED
