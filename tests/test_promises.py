"""Random sequences of public operations, against a NumPy model of the library's promises.

The model knows each weight's values and mask, and computes forward, gradients and updates itself.
It predicts every mask but those that a schedule picks, which it checks against the schedule's rule.
The optimizer is warm, and has master weights, so that any state which an operation forgets shows.
"""

import copy
import inspect
import tempfile
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import paddle
import pytest
from helpers import MLP, assert_close, batch, mask_of, nm_reference, train, values
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import sparse_layers as sl
from sparse_layers import asp
from sparse_layers.integrations import ModelEMA

pytestmark = pytest.mark.filterwarnings("ignore")

PATTERNS = st.sampled_from(["2:4", "1:4", 0.5, 0.75])
SEEDS = st.integers(0, 999)
SCHEDULES = [sl.Gradual(begin=1, end=4, every=1), sl.SRSTE(until=3), sl.RigL(until=4, every=2)]
LAYERS, RATE, MOMENTUM = ("body", "head"), 0.05, 0.9


def magnitude_mask(weight, pattern):
    if isinstance(pattern, str):
        return nm_reference(weight, int(pattern[0]))
    order = np.argsort(-np.abs(weight.T), axis=None, kind="stable")
    kept = np.isin(np.arange(weight.size), order[: round(weight.size * (1 - pattern))])
    return kept.reshape(weight.T.shape).T


def fits(mask, pattern):
    if isinstance(pattern, str):
        return mask.T.reshape(-1, 4).sum(axis=1).max() <= int(pattern[0])
    return mask.mean() <= 1 - pattern


class WithMasters(paddle.optimizer.Momentum):
    """Updates master weights and copies those to the weights, as only a GPU's kernels do."""

    def _append_optimize_op(self, block, pair):
        weight, _ = pair
        master = self._master_weights.setdefault(weight.name, weight.detach().clone())
        paddle.assign(master, weight)
        super()._append_optimize_op(block, pair)
        paddle.assign(weight.detach(), master)


class Promises(RuleBasedStateMachine):
    @initialize(seed=SEEDS)
    def build(self, seed):
        self.dtype, self.masks, self.pattern, self.target = "float32", None, None, None
        self.adopt(self.new_model(seed))
        self.take_values(self.model)
        self.train(1)

    def take_values(self, model):
        self.state = {key: values(v).astype("float64") for key, v in model.named_parameters()}

    def new_model(self, seed):
        paddle.seed(seed)
        model = MLP()
        model.to(dtype=self.dtype)
        return model

    def adopt(self, model):
        """Go on with this model, under a new optimizer."""
        self.model, self.velocity = model, {}
        self.optimizer = sl.decorate(WithMasters(RATE, MOMENTUM, model.parameters()))

    def x(self):
        return batch().astype(self.dtype)

    def forward(self):
        hidden = np.tanh(values(batch()) @ self.state["body.weight"] + self.state["body.bias"])
        return hidden, hidden @ self.state["head.weight"] + self.state["head.bias"]

    def set_masks(self, choose, pattern):
        self.masks, self.pattern = (
            {n: choose(n, self.state[f"{n}.weight"]) for n in LAYERS},
            pattern,
        )
        for name, mask in self.masks.items():
            self.state[f"{name}.weight"] = self.state[f"{name}.weight"] * mask

    def non_zeros(self):
        return [np.count_nonzero(self.state[f"{name}.weight"]) for name in LAYERS]

    @rule(pattern=PATTERNS)
    def prune(self, pattern):
        sl.sparsify(self.model, pattern)
        self.target = None
        self.set_masks(lambda _, weight: magnitude_mask(weight, pattern), pattern)

    @precondition(lambda self: not any(self.state[f"{n}.weight"].all() for n in LAYERS))
    @rule()
    def mask_existing_zeros(self):
        self.run()  # until then, a load's own values would count
        sl.sparsify(self.model, "existing")
        self.target = None
        self.set_masks(lambda _, weight: weight != 0, None)

    @rule(steps=st.integers(1, 3))
    def train(self, steps):
        train(self.model, self.optimizer, steps, self.x())
        for _ in range(steps):
            hidden, output = self.forward()
            late = 2 * (output - 1) / output.size
            early = late @ self.state["head.weight"].T * (1 - hidden**2)
            for name, inputs, error in zip(LAYERS, (values(batch()), hidden), (early, late)):
                mask = self.masks[name] if self.masks else True
                for key, gradient, kept in (
                    ("weight", inputs.T @ error, mask),
                    ("bias", error.sum(0), True),
                ):
                    key = f"{name}.{key}"
                    self.velocity[key] = MOMENTUM * self.velocity.get(key, 0) + gradient * kept
                    self.state[key] = (self.state[key] - RATE * self.velocity[key]) * kept

    @rule(schedule=st.sampled_from(SCHEDULES), pattern=PATTERNS, resume_at=st.integers(0, 4))
    def run_a_schedule(self, schedule, pattern, resume_at):
        began = self.non_zeros()
        sl.sparsify(self.model, pattern, schedule=schedule)
        self.target = pattern
        for step in range(schedule.last_step):
            if step == resume_at:
                plain = self.new_model(0)
                plain.set_state_dict(self.model.state_dict())
                assert_close(plain(self.x()), values(self.model(self.x())))
                self.model.set_state_dict(self.model.state_dict())
                self.optimizer.set_state_dict(self.optimizer.state_dict())
            train(self.model, self.optimizer, 1, self.x())
            layers = [getattr(self.model, name) for name in LAYERS]
            assert all(mask_of(layer).sum() <= most for layer, most in zip(layers, began))
        assert all(fits(mask_of(layer), pattern) for layer in layers)
        self.take_model()
        moments = self.optimizer._accumulators["velocity"]
        self.velocity = {key: values(moments[p.name]) for key, p in self.model.named_parameters()}

    def take_model(self):
        """Take the values and masks that an operation has chosen."""
        self.take_values(self.model)
        self.set_masks(lambda name, _: mask_of(getattr(self.model, name)), None)

    def load_state(self, state):
        self.model.set_state_dict(state)
        if not self.masks:  # a model that the library has no part in
            self.optimizer._master_weights.clear()

    @rule()
    def copy(self):
        original, before = self.model, values(self.model.body.weight)
        self.adopt(copy.deepcopy(original))
        self.train(1)
        np.testing.assert_array_equal(values(original.body.weight), before)

    @rule(dtype=st.sampled_from(["float32", "float64"]))
    def cast(self, dtype):
        self.dtype = dtype
        self.model.to(dtype=dtype)
        self.adopt(self.model)

    @precondition(lambda self: self.pattern or not self.masks)
    @rule(seed=SEEDS)
    def load_dense_weights(self, seed):
        loaded = self.new_model(seed).state_dict()
        self.model(self.x())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.load_state(loaded)
        assert any(warning.category is sl.SparsityWarning for warning in caught) == bool(self.masks)
        self.state = {key: values(value).astype("float64") for key, value in loaded.items()}
        if self.masks:
            self.set_masks(lambda _, weight: magnitude_mask(weight, self.pattern), self.pattern)

    @precondition(lambda self: self.masks)
    @rule(seed=SEEDS, pattern=PATTERNS)
    def load_sparse_weights(self, seed, pattern):
        other = self.new_model(seed)
        self.state = {key: values(v).astype("float64") for key, v in other.state_dict().items()}
        self.model.set_state_dict(sl.sparsify(other, pattern).state_dict())
        self.set_masks(lambda _, weight: magnitude_mask(weight, pattern), None)

    @rule(seed=SEEDS)
    def average_under_the_live_masks(self, seed):
        live, other = self.model.state_dict(), self.new_model(seed).state_dict()
        self.load_state({**live, **{k: 0.75 * live[k] + 0.25 * v for k, v in other.items()}})
        self.state = {key: 0.75 * self.state[key] + 0.25 * values(v) for key, v in other.items()}
        if self.masks:
            self.set_masks(lambda name, _, masks=self.masks: masks[name], self.pattern)

    @rule(full_graph=st.booleans())
    def trace(self, full_graph):
        traced = paddle.jit.to_static(copy.deepcopy(self.model), full_graph=full_graph)
        assert_close(traced(self.x()), self.forward()[1])

    @precondition(lambda self: self.masks)
    @rule()
    def save_and_load(self):
        with tempfile.TemporaryDirectory() as folder:
            sl.save(self.model, Path(folder, "net"))
            self.adopt(sl.load(self.new_model(0), Path(folder, "net")))
        self.target = None

    @rule(seed=SEEDS, pattern=PATTERNS)
    def load_a_packed_file(self, seed, pattern):
        other = self.new_model(seed)
        self.take_values(other)
        with tempfile.TemporaryDirectory() as folder:
            sl.save(sl.sparsify(other, pattern), Path(folder, "net"))
            sl.load(self.model, Path(folder, "net"))
        self.set_masks(lambda _, weight: magnitude_mask(weight, pattern), pattern)

    def is_refused(self, ship):
        """Ship the model, which must raise if a load has left it short of its schedule's target."""
        is_short = self.target and not all(fits(m, self.target) for m in self.masks.values())
        with pytest.raises(ValueError, match="its target") if is_short else nullcontext():
            ship()
        return is_short

    @rule(save=st.sampled_from([sl.export, paddle.jit.save]))
    def save_a_program(self, save):
        with tempfile.TemporaryDirectory() as folder:
            ship = partial(save, self.model, f"{folder}/net", [self.x()])
            if not (self.is_refused(ship) if save is sl.export else ship()):
                assert_close(paddle.jit.load(f"{folder}/net")(self.x()), self.forward()[1])

    @rule()
    def finalize(self):
        if not self.is_refused(partial(sl.finalize, self.model)):
            self.masks = self.pattern = self.target = None

    @invariant()
    def the_stored_state_is_the_expected_one(self):
        state = {key: values(value) for key, value in self.model.state_dict().items()}
        assert set(state) == {*self.state, *(f"{name}.weight_mask" for name in self.masks or ())}
        for key, expected in self.state.items():
            assert_close(state[key], expected)
        for name, mask in (self.masks or {}).items():
            np.testing.assert_array_equal(state[f"{name}.weight_mask"] != 0, mask)
            assert not state[f"{name}.weight"][~mask].any()
        assert sl.report(self.model).ok == bool(self.masks)

    @rule()
    def run(self):
        assert_close(self.model(self.x()), self.forward()[1])

    # Too slow for the random sequences

    def permute(self):
        self.finalize()
        sl.permute_channels(self.model, self.x(), "1:4")
        moved = values(self.model.body.bias)
        order = np.abs(moved[:, None] - self.state["body.bias"]).argmin(axis=1)
        assert sorted(order) == list(range(16)) != list(order)
        for table in (self.state, self.velocity):
            for key, axis in (("body.weight", 1), ("body.bias", 0), ("head.weight", 0)):
                table[key] = table[key].take(order, axis)

    def calibrate(self):
        before = self.state
        sl.sparsify(self.model, 0.75, data=[batch(64)])
        self.take_model()
        for name in LAYERS:
            assert self.masks[name].mean() == 0.25
            assert not self.state[f"{name}.weight"][before[f"{name}.weight"] == 0].any()

    def distill(self):
        before = self.forward()[1]
        sl.distill(self.model, self.new_model(1), [batch(16, seed) for seed in range(8)])
        self.take_values(self.model)
        assert not np.allclose(self.forward()[1], before)

    def prune_as_asp_does(self):
        asp.prune_model(self.model, n=3)  # which counts the zeros
        self.set_masks(lambda _, weight: magnitude_mask(weight, "1:4"), "1:4")

    def average(self):
        ema = ModelEMA(self.model, decay=0)
        self.train(1)
        ema.update(self.model)
        assert_close(ema.module(self.x()), self.forward()[1])

    def load_a_program(self):
        with tempfile.TemporaryDirectory() as folder:
            sl.export(self.model, f"{folder}/net", [self.x()])
            assert_close(sl.load_program(folder)(self.x()), self.forward()[1])

    def accelerate(self):
        assert_close(sl.accelerate(self.model, self.x())(self.x()), self.forward()[1])

    def measure(self):
        assert len(sl.sensitivity(self.model, [batch(32)], 0.75).layers) == len(LAYERS)

    def shrink(self):
        assert_close(sl.shrink(self.model, example=self.x())(self.x()), self.forward()[1])

    def compress(self):
        result = sl.compress(
            self.model, [batch(16, seed) for seed in range(8)], metric="cosine", minutes=0.05
        )
        assert result.fast is not self.model

    def compare(self):
        assert sl.compare(self.model, self.model, [batch(4)], metric="cosine").drop < 1e-6


TestPromises = Promises.TestCase
# Shrinking a failure would take minutes.
TestPromises.settings = settings(max_examples=25, stateful_step_count=20, phases=[Phase.generate])

OPERATIONS = {
    "permute_channels": Promises.permute,
    "sparsify": Promises.calibrate,
    "distill": Promises.distill,
    "asp": Promises.prune_as_asp_does,
    "ModelEMA": Promises.average,
    "load_program": Promises.load_a_program,
    "accelerate": Promises.accelerate,
    "sensitivity": Promises.measure,
    "shrink": Promises.shrink,
    "compress": Promises.compress,
    "compare": Promises.compare,
    "load": lambda run: run.load_a_packed_file(1, 0.75),
    "set_state_dict": lambda run: run.load_sparse_weights(1, 0.75),
    "save": lambda run: run.save_and_load(),
    "export": lambda run: run.save_a_program(sl.export),
    "finalize": lambda run: (run.load_sparse_weights(1, 0.75), run.finalize()),
    "decorate": lambda run: sl.decorate(run.optimizer),
    "report": lambda run: sl.report(run.model, run.x()),
}


@pytest.mark.usefixtures("kernels_win", "fresh_asp")
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_warm_run_goes_on_as_it_should_after_each_operation(name):
    run = Promises()
    run.build(0)
    run.prune("2:4")
    run.train(2)

    OPERATIONS[name](run)

    run.the_stored_state_is_the_expected_one()
    run.train(2)
    run.the_stored_state_is_the_expected_one()


def test_each_public_function_that_takes_weights_is_among_the_operations():
    functions = {name for name in sl.__all__ if inspect.isfunction(getattr(sl, name))}
    take_no_model = {"find_permutation", "from_config", "load_kernels", "register_layer"}

    assert functions - OPERATIONS.keys() == take_no_model
