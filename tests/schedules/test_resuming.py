"""A run goes on exactly, in whatever order it is loaded, and its checkpoints hold real zeros."""

import copy
from itertools import permutations

import numpy as np
import paddle
import pytest
from helpers import MLP, ROOT, assert_close, batch, mask_of, mlp_reference, no_warning, values
from resumed_run import CASES, outcome, started, steps

import sparse_layers as sl


def saved_run(name, folder, updates=6):
    """Save a run just after RigL has regrown weights, and return how it ends."""
    model, optimizer = started(name, seed=0)
    steps(model, optimizer, range(updates))
    paddle.save(model.state_dict(), f"{folder}/run.pdparams")
    paddle.save(optimizer.state_dict(), f"{folder}/run.pdopt")
    steps(model, optimizer, range(updates, 12))
    return outcome(model)


def fresh():
    paddle.seed(1)
    with paddle.utils.unique_name.guard():
        model = MLP()
    return model, paddle.optimizer.AdamW(0.05, parameters=model.parameters())


@pytest.mark.filterwarnings("error::sparse_layers.SparsityWarning")
@pytest.mark.parametrize("name", CASES)
def test_loading_sparsifying_and_decorating_may_come_in_any_order(name, tmp_path):
    expected, (pattern, schedule) = saved_run(name, tmp_path), CASES[name]
    calls = {
        "weights": lambda m, o: m.set_state_dict(paddle.load(f"{tmp_path}/run.pdparams")),
        "state": lambda m, o: o.set_state_dict(paddle.load(f"{tmp_path}/run.pdopt")),
        "sparsify": lambda m, o: sl.sparsify(m, pattern, schedule=schedule),
        "decorate": lambda m, o: sl.decorate(o),
    }

    for order in permutations(calls):
        model, optimizer = fresh()
        for call in order:
            calls[call](model, optimizer)
        steps(model, optimizer, range(6, 12))

        assert outcome(model) == expected, order


def test_srste_resumes_exactly_from_a_packed_file(tmp_path):
    expected, (model, optimizer) = saved_run("srste", tmp_path), started("srste", seed=0)
    steps(model, optimizer, range(6))
    sl.save(model, tmp_path / "run.safetensors")
    model, optimizer = started("srste", seed=1)

    sl.load(model, tmp_path / "run.safetensors")
    optimizer.set_state_dict(paddle.load(f"{tmp_path}/run.pdopt"))
    steps(model, optimizer, range(6, 12))

    assert outcome(model) == expected


@pytest.mark.parametrize("schedule", [CASES["gradual"][1], sl.Gradual(begin=0, end=20, every=2)])
def test_a_sparser_phase_after_a_finished_one_starts_from_its_beginning(schedule, tmp_path):
    saved_run("gradual", tmp_path, updates=10)
    model, optimizer = fresh()
    model.set_state_dict(paddle.load(f"{tmp_path}/run.pdparams"))
    optimizer.set_state_dict(paddle.load(f"{tmp_path}/run.pdopt"))

    sl.sparsify(model, 0.9, optimizer=optimizer, schedule=schedule)
    steps(model, optimizer, range(2))

    assert "at update 2 of" in sl.report(model).layers[0].schedule


def test_rigl_refuses_to_guess_its_masks_from_the_zeros(tmp_path):
    saved_run("rigl", tmp_path)
    (model, optimizer), (pattern, schedule) = fresh(), CASES["rigl"]
    state = paddle.load(f"{tmp_path}/run.pdopt")
    model.set_state_dict(paddle.load(f"{tmp_path}/run.pdparams"))
    optimizer.set_state_dict({key: value for key, value in state.items() if "_mask" not in key})
    sl.sparsify(model, pattern, optimizer=optimizer, schedule=schedule)

    with pytest.raises(RuntimeError, match="load both of its state dicts after sparsify"):
        steps(model, optimizer, [0])


def test_a_state_dict_under_srste_gives_a_plain_model_the_same_function():
    (model, optimizer), plain = started("srste", seed=0), MLP()
    steps(model, optimizer, range(3))
    expected = mlp_reference(model, batch())

    plain.set_state_dict(model.state_dict())

    assert_close(plain(batch()), expected)


def test_swapping_weights_in_and_out_under_srste_changes_nothing(tmp_path):
    expected = saved_run("srste", tmp_path)
    model, optimizer = started("srste", seed=0)
    steps(model, optimizer, range(6))
    other = sl.sparsify(MLP()).state_dict()

    own = copy.deepcopy(model.state_dict())
    model.set_state_dict(other)
    model(batch())
    model.set_state_dict(own)
    steps(model, optimizer, range(6, 12))

    assert outcome(model) == expected


def test_a_method_that_reads_a_weight_itself_sees_it_masked():
    class Generating(MLP):
        def generate(self, x):
            return x @ self.body.weight

    model = Generating()
    expected = values(model.body.weight)
    sl.sparsify(model, schedule=sl.SRSTE(until=9))

    assert_close(model.generate(batch()), values(batch()) @ (expected * mask_of(model.body)))


@pytest.mark.parametrize("name", ["srste-dense", "srste", "rigl"])
def test_a_stored_run_resumes(name):
    folder = ROOT / "tests" / "stored" / "runs"
    model, optimizer = started(name.removesuffix("-dense"), seed=1)

    with no_warning():
        model.set_state_dict(paddle.load(f"{folder}/{name}.pdparams"))
        optimizer.set_state_dict(paddle.load(f"{folder}/{name}.pdopt"))
    steps(model, optimizer, range(6, 12))

    assert_close(model(batch()), np.load(folder / f"{name}.npy"))


def test_a_checkpoint_from_before_the_first_update_may_be_loaded_first(tmp_path):
    expected, (pattern, schedule) = saved_run("gradual", tmp_path, updates=0), CASES["gradual"]
    model, optimizer = fresh()
    model.set_state_dict(paddle.load(f"{tmp_path}/run.pdparams"))
    optimizer.set_state_dict(paddle.load(f"{tmp_path}/run.pdopt"))

    sl.sparsify(model, pattern, optimizer=optimizer, schedule=schedule)
    steps(model, optimizer, range(12))

    assert outcome(model) == expected


@pytest.mark.parametrize("method", ["clip_in_place", "set_clipped"])
def test_a_method_that_clips_a_weight_reaches_the_values_behind_its_mask(method):
    class Clipping(MLP):
        def clip_in_place(self):
            with paddle.no_grad():
                self.body.weight.clip_(-0.1, 0.1)

        def set_clipped(self):
            self.body.weight.set_value(self.body.weight.clip(-0.1, 0.1))

    model = Clipping()
    optimizer = paddle.optimizer.SGD(0.0, parameters=model.parameters())
    sl.sparsify(model, optimizer=optimizer, schedule=sl.SRSTE(until=9))

    getattr(model, method)()
    steps(model, optimizer, [0])

    assert np.abs(values(model.body.weight)).max() == np.float32(0.1)
