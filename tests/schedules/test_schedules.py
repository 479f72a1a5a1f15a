import copy
import gc
import json
import warnings
import weakref

import numpy as np
import paddle
import pytest
from helpers import (
    MLP,
    PADDLE_3,
    ROOT,
    ReadsChildWeight,
    assert_close,
    assert_stored_zeros,
    batch,
    loss_of,
    mask_of,
    mlp_reference,
    momentum,
    nm_reference,
    run_python,
    small_cnn,
    snapshot,
    train,
    values,
    working_scaler,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle import nn
from paddle.jit import to_static
from paddle.static import InputSpec
from resumed_run import CASES, outcome, started, steps

import sparse_layers as sl

SPEC = [InputSpec([None, 8])]
MODES = {
    "eager": lambda model: model,
    "ast": lambda model: to_static(model, full_graph=True),
    "sot": lambda model: to_static(model, full_graph=False),
}


def scheduled(schedule, pattern="2:4", model=None):
    model = model or MLP()
    optimizer = momentum(model)
    return sl.sparsify(model, pattern, optimizer=optimizer, schedule=schedule), optimizer


def position(optimizer):
    (step,) = (v for k, v in optimizer.state_dict().items() if k.endswith("_v2_0_step"))
    return step.item()


def dense_gradients(model, x=None):
    """The gradients of `loss_of` at the masked weights, by hand."""
    x = values(batch() if x is None else x)
    body, head = (values(s.weight) * mask_of(s) for s in (model.body, model.head))
    hidden = np.tanh(x @ body + values(model.body.bias))
    error = hidden @ head + values(model.head.bias) - 1
    error *= 2 / error.size
    return x.T @ (error @ head.T * (1 - hidden**2)), hidden.T @ error


@given(
    st.sampled_from(
        [
            *(sl.Unstructured(0.8, allocation=a) for a in ("uniform", "global", "erk")),
            sl.Block(0.75, (2, 2)),
        ]
    ),
    st.integers(0, 3),
    st.integers(1, 7),
    st.integers(1, 4),
)
@settings(max_examples=25)
@pytest.mark.filterwarnings("ignore:.*prunes all of")
def test_gradual_follows_its_cubic_and_never_revives(pattern, begin, length, every):
    schedule = sl.Gradual(begin=begin, end=begin + length, every=every)
    model, optimizer = scheduled(schedule, pattern)
    before = [mask_of(model.body), mask_of(model.head)]
    assert all(mask.all() for mask in before)

    for step in range(1, begin + length + 3):
        train(model, optimizer, steps=1)

        done = length if step >= begin + length else max(0, step - begin) // every * every
        report, masks = sl.report(model), [mask_of(model.body), mask_of(model.head)]
        assert report.ok
        assert report.sparsity == pytest.approx(
            pattern.sparsity * (1 - (1 - done / length) ** 3), abs=0.025
        )
        assert report.target_sparsity == pytest.approx(pattern.sparsity, abs=0.006)
        assert not any((now & ~then).any() for now, then in zip(masks, before))
        before = masks
    assert report.sparsity == pytest.approx(report.target_sparsity)
    assert {layer.pattern for layer in report.layers} == {str(pattern)}


def scale(layer, factor):
    layer.weight.set_value(values(layer.weight).astype("float32") * factor)


def still_at_global_half(schedule, head_scale):
    model = MLP()
    scale(model.head, head_scale)
    optimizer = paddle.optimizer.SGD(0.0, parameters=model.parameters())
    pattern = sl.Unstructured(0.5, allocation="global")
    return sl.sparsify(model, pattern, optimizer=optimizer, schedule=schedule), optimizer


def test_gradual_judges_layers_by_their_trained_weights():
    model, optimizer = still_at_global_half(sl.Gradual(begin=0, end=2, every=1), head_scale=1e-6)
    scale(model.head, 1e6)

    train(model, optimizer, steps=2)

    shares = [1 - mask_of(layer).mean() for layer in (model.body, model.head)]
    assert max(shares) < 1
    assert [layer.target_sparsity for layer in sl.report(model).layers] == pytest.approx(shares)


@pytest.mark.parametrize("schedule", [sl.Gradual(begin=0, end=4, every=1), sl.SRSTE(until=4)])
def test_a_global_schedule_empties_no_layer(schedule):
    model, optimizer = still_at_global_half(schedule, head_scale=1)
    scale(model.head, 1e-6)

    train(model, optimizer, steps=6)

    assert (mask_of(model.body).sum(), mask_of(model.head).sum()) == (92, 4)


def test_gradual_tightens_nm_one_weight_at_a_time():
    model, optimizer = scheduled(sl.Gradual(begin=0, end=10, every=1), "1:4")
    seen = []

    for _ in range(11):
        (kept,) = np.unique(mask_of(model.body).reshape(2, 4, 16).sum(axis=1))
        seen.append(kept)
        train(model, optimizer, steps=1)

    assert seen == [4, 4, 3, 3, 2, 2, 2, 2, 2, 2, 1]


def test_gradual_goes_on_from_the_sparsity_that_a_model_has():
    model, optimizer = scheduled(
        sl.Gradual(begin=0, end=20, every=1), 0.875, sl.sparsify(MLP(), 0.5)
    )

    train(model, optimizer, steps=2)
    assert_stored_zeros(model, 0.5)
    train(model, optimizer, steps=18)
    assert_stored_zeros(model, 0.875)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("cls", [MLP, ReadsChildWeight])
def test_srste_has_a_masked_forward_and_the_gradient_of_its_formula(cls, mode):
    model, optimizer = scheduled(sl.SRSTE(until=9, decay=0.3), model=cls())
    weight, run = model.body.weight, MODES[mode](model)

    for _ in range(3):
        assert_close(run(batch()), mlp_reference(model, batch()))
        loss_of(run).backward()
        for layer, plain in zip((model.body, model.head), dense_gradients(model)):
            stored = values(layer.weight)
            assert stored.all()
            np.testing.assert_array_equal(mask_of(layer), nm_reference(stored))
            assert_close(layer.weight.grad, plain + 0.3 * stored * ~mask_of(layer))
        optimizer.step()
        optimizer.clear_grad()
    assert model.body.weight is weight


@pytest.mark.parametrize("mode", ["eager", "ast"])
@pytest.mark.parametrize("pattern", ["2:4", 0.5, sl.Block(0.5, (2, 2))], ids=str)
def test_srste_moves_its_masks_until_they_freeze(pattern, mode):
    model, optimizer = scheduled(sl.SRSTE(until=8), pattern)
    first, run = mask_of(model.head), MODES[mode](model)

    train(run, optimizer, steps=7, x=3 * batch())
    assert (sl.report(model).ok, sl.report(model).sparsity) == (True, 0.5)
    assert values(model.head.weight).all()
    train(run, optimizer, steps=1)
    assert_stored_zeros(model)
    frozen = mask_of(model.head)
    train(run, optimizer)

    assert (first != frozen).any()
    np.testing.assert_array_equal(mask_of(model.head), frozen)
    assert_stored_zeros(model)


def test_srste_ships_sparse_at_any_step(tmp_path):
    model, optimizer = scheduled(sl.SRSTE(until=100))
    train(model, optimizer)
    expected, before = mlp_reference(model, batch()), values(model.body.weight)

    paddle.jit.save(model, str(tmp_path / "masked"), input_spec=SPEC)
    sl.export(model, tmp_path / "plain", SPEC)
    sl.save(model, tmp_path / "packed")

    np.testing.assert_array_equal(values(model.body.weight), before)
    for name in ("masked", "plain"):
        assert_close(paddle.jit.load(str(tmp_path / name))(batch()), expected)
        program = tmp_path / f"{name}{'.json' if PADDLE_3 else '.pdmodel'}"
        assert b"pylayer" not in program.read_bytes().lower()
    assert_stored_zeros(sl.load(MLP(), tmp_path / "packed"))
    assert (values(sl.finalize(model).body.weight) == 0).mean() == 0.5
    assert_close(model(batch()), expected)


def test_srste_decays_under_a_grad_scaler_as_without_one():
    plain, optimizer = scheduled(sl.SRSTE(until=9, decay=0.3))
    scaled = copy.deepcopy(plain)
    scaled_optimizer = sl.decorate(momentum(scaled))
    scaler = working_scaler()

    for _ in range(3):
        for x in (batch(seed=2), batch(seed=3)):
            loss_of(plain, x).backward()
            scaler.scale(loss_of(scaled, x)).backward()
        optimizer.step()
        optimizer.clear_grad()
        scaler.step(scaled_optimizer)
        scaler.update()
        scaled_optimizer.clear_grad()

    assert_close(scaled.body.weight, values(plain.body.weight))


@pytest.mark.parametrize("mode", MODES)
def test_rigl_drops_by_size_and_grows_by_the_dense_gradient_of_all_micro_batches(mode):
    model = MLP()
    optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
    sl.sparsify(model, 0.75, optimizer=optimizer, schedule=sl.RigL(until=4, every=2, fraction=0.5))
    run = MODES[mode](model)
    train(run, optimizer, steps=1)
    old, parts = mask_of(model.body), [batch(seed=2), batch(seed=3)]
    gradient = sum(dense_gradients(model, x)[0] for x in parts)
    twin, twin_optimizer = copy.deepcopy(model.body.weight), copy.deepcopy(optimizer.state_dict())

    for x in parts:
        loss_of(run, x).backward()
    assert_close(model.body.weight.grad, gradient * old)
    optimizer.step()

    first, second = (values(twin_optimizer[f"{model.body.weight.name}_moment{n}_0"]) for n in "12")
    first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
    updated = values(twin) - 0.01 * (first / 0.19) / (np.sqrt(second / (1 - 0.999**2)) + 1e-8)
    sizes = np.abs(updated) * old
    staying = sizes >= np.sort(sizes.ravel())[-24]  # a quarter of the 32 is dropped at half time
    wanted = np.abs(gradient) * ~staying
    new = staying | (wanted >= np.sort(wanted.ravel())[-8])
    np.testing.assert_array_equal(mask_of(model.body), new)
    assert (new & ~old).any()
    assert_close(model.body.weight, updated * (new & old))
    for name, expected in (("moment1", first), ("moment2", second)):
        moment = values(optimizer.state_dict()[f"{model.body.weight.name}_{name}_0"])
        np.testing.assert_allclose(moment, expected * (new & old), rtol=1e-3)


@pytest.mark.parametrize(
    "pattern", ["1:4", sl.Block(0.75, (2, 2)), sl.Unstructured(0.75, allocation="erk")], ids=str
)
def test_rigl_keeps_any_pattern_and_stops(pattern):
    model, optimizer = scheduled(sl.RigL(until=6, every=2), pattern)
    masks = [mask_of(model.body)]

    for _ in range(9):
        train(model, optimizer, steps=1)
        masks.append(mask_of(model.body))
        assert sl.report(model).ok

    assert len({mask.sum() for mask in masks}) == 1
    changed = [step for step in range(1, 10) if (masks[step] != masks[step - 1]).any()]
    assert 2 in changed
    assert set(changed) <= {2, 4}


@pytest.mark.slow
def test_a_run_that_resumes_in_a_new_process_is_bit_identical(tmp_path):
    expected = {}
    for name in CASES:
        model, optimizer = started(name, seed=0)
        steps(model, optimizer, range(5))
        paddle.save(model.state_dict(), str(tmp_path / f"{name}.pdparams"))
        paddle.save(optimizer.state_dict(), str(tmp_path / f"{name}.pdopt"))
        steps(model, optimizer, range(5, 12))
        expected[name] = outcome(model)

    printed = run_python(ROOT / "tests" / "schedules" / "resumed_run.py", tmp_path)

    assert json.loads(printed.splitlines()[-1]) == expected


def test_resuming_without_the_position_warns():
    def fresh(end=9):
        return scheduled(sl.Gradual(begin=0, end=end, every=1))

    (saved, saved_optimizer), (model, optimizer) = fresh(), fresh()
    model.set_state_dict(saved.state_dict())
    with pytest.warns(UserWarning, match="masks were loaded, but not the position"):
        train(model, optimizer, steps=1)
    with pytest.warns(UserWarning, match="has no position"):
        fresh()[1].set_state_dict({})
    state = saved_optimizer.state_dict()
    with pytest.warns(UserWarning, match=r"from another schedule, and Gradual\(begin=0, end=20"):
        fresh(end=20)[1].set_state_dict(state)
    newer = {key.replace("_v2_", "_v3_"): value for key, value in state.items()}
    with pytest.raises(ValueError, match="version 3; upgrade"):
        fresh()[1].set_state_dict(newer)


def test_the_version_1_position_still_loads():
    _, optimizer = scheduled(sl.SRSTE(until=9))
    stored = '[{"version": 1, "schedule": "SRSTE(until=9, decay=0.0002)", "step": 4}]'

    optimizer.set_state_dict({"sparse_layers_schedules": stored})

    assert position(optimizer) == 4


@pytest.mark.parametrize("decorate", [sl.decorate, sl.asp.decorate], ids=["core", "asp"])
@pytest.mark.parametrize("name", CASES)
def test_model_fit_with_accumulation_counts_updates_and_resumes(name, decorate, tmp_path):
    def fit(wrapped):
        with paddle.utils.unique_name.guard():
            wrapped.fit(data, batch_size=2, accumulate_grad_batches=3, shuffle=False, verbose=0)

    def trainer():
        model, optimizer = started(name, seed=0)
        wrapped = paddle.Model(model)
        wrapped.prepare(decorate(optimizer), nn.MSELoss())
        return wrapped, optimizer

    (first, optimizer), (second, resumed) = trainer(), trainer()
    data = paddle.io.TensorDataset([paddle.randn([24, 8]), paddle.randn([24, 4])])

    fit(first)
    first.save(str(tmp_path / "net"))
    second.load(str(tmp_path / "net"))

    assert position(optimizer) == position(resumed) == 4
    assert outcome(first.network) == outcome(second.network)
    assert sl.report(second.network).ok
    fit(first)
    fit(second)
    assert position(resumed) == position(optimizer) == (4 if name == "srste-ended" else 8)
    assert outcome(first.network) == outcome(second.network)


@pytest.mark.parametrize("name", CASES)
def test_a_step_that_the_scaler_skips_does_not_count(name):
    (model, optimizer), scaler = started(name, seed=0), working_scaler()

    for factor in (1, np.inf, np.inf, 1, np.inf):
        scaler.scale(loss_of(model) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()

    assert position(optimizer) == (4 if name == "srste-ended" else 2)  # which ends on time
    assert sl.report(model).ok


@pytest.mark.parametrize("skipped", [(0, 1), (5,), (2, 5)])
@pytest.mark.parametrize("schedule", [sl.Gradual(begin=0, end=6, every=2), sl.SRSTE(until=6)])
def test_a_schedule_as_long_as_the_run_ends_with_it_despite_skipped_steps(schedule, skipped):
    model, optimizer = scheduled(schedule)

    for step in range(6):
        optimizer._set_auxiliary_var("found_inf", paddle.to_tensor([step in skipped]))
        train(model, optimizer, steps=1)
        if step == 3:
            optimizer.set_state_dict(optimizer.state_dict())

    assert_stored_zeros(model)


def test_an_update_counts_once_with_nested_or_several_optimizers():
    model = sl.sparsify(MLP(), schedule=sl.SRSTE(until=9))
    inner, head = sl.decorate(momentum(model.body)), sl.decorate(momentum(model.head))
    outer = sl.decorate(paddle.incubate.LookAhead(inner))

    loss_of(model).backward()
    outer.step()
    head.step()

    assert position(inner) == 1


def test_a_schedule_finds_an_optimizer_that_was_not_decorated():
    model = sl.sparsify(MLP(), schedule=sl.Gradual(begin=0, end=3, every=1))

    train(model, momentum(model))

    assert_stored_zeros(model)


@pytest.mark.parametrize(
    "ship",
    [
        lambda model, path: sl.export(model, path, SPEC),
        lambda model, path: sl.accelerate(model, batch(), precision="int8"),
        lambda model, path: sl.finalize(model),
    ],
)
@pytest.mark.usefixtures("kernels_win")
def test_shipping_before_the_target_is_refused_with_a_way_out(ship, tmp_path):
    model, optimizer = scheduled(sl.Gradual(begin=0, end=4, every=1), sl.Block(0.75, (1, 4)))
    train(model, optimizer, steps=1)
    before = snapshot(model)

    with pytest.raises(ValueError, match=r'has not reached its target.*update 1 of 4.*"existing"'):
        ship(model, tmp_path / "net")

    assert (snapshot(model), list(tmp_path.iterdir())) == (before, [])
    ship(sl.sparsify(model, "existing"), tmp_path / "net")


@pytest.mark.parametrize(
    "ship", [lambda model, path: paddle.jit.save(model, str(path), input_spec=SPEC), sl.save]
)
def test_saving_masks_before_the_target_warns(ship, tmp_path):
    early, optimizer = scheduled(sl.Gradual(begin=0, end=4, every=1), 0.75)
    train(early, optimizer, steps=1)
    assert "Gradual(begin=0, end=4, every=1) at update 1 of 4" in str(sl.report(early))
    late = copy.deepcopy(early)
    train(late, sl.decorate(momentum(late)))

    for model in (copy.deepcopy(early), early):
        with pytest.warns(UserWarning, match="has not reached its target.*update 1 of 4") as caught:
            ship(model, tmp_path / "net")
        assert sum("its target" in str(warning.message) for warning in caught) == 1
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*target")
        ship(late, tmp_path / "net")


@pytest.mark.parametrize("schedule", [sl.SRSTE(until=6), sl.RigL(until=6, every=2)], ids=str)
def test_an_average_is_right_in_a_dense_copy_and_warns_in_a_scheduled_one(schedule, tmp_path):
    model = MLP()
    dense = copy.deepcopy(model)
    _, optimizer = scheduled(schedule, model=model)
    stale = copy.deepcopy(model)

    for step in range(40):
        train(model, optimizer, steps=int(step < 8))
        for average in (dense, stale):
            for ours, theirs in zip(average.parameters(), model.parameters()):
                paddle.assign((ours + theirs) / 2, ours)

    assert_close(sl.sparsify(dense)(batch()), mlp_reference(model, batch()))
    with pytest.warns(UserWarning, match="no update has driven.*EMA"):
        sl.save(stale, tmp_path / "net")


@pytest.mark.parametrize(
    ("make", "error", "match"),
    [
        (lambda: sl.Gradual(begin=5, end=5, every=1), ValueError, "end .* at least 6"),
        (lambda: sl.Gradual(begin=0, end=0.5, every=1), TypeError, "end must be a whole number"),
        (lambda: sl.SRSTE(until=5, decay=-1), ValueError, "decay"),
        (lambda: sl.RigL(until=5, every=5), ValueError, "until"),
        (lambda: sl.RigL(until=9, every=2, fraction=1), ValueError, "fraction"),
    ],
)
def test_a_bad_setting_is_named(make, error, match):
    with pytest.raises(error, match=match):
        make()


def test_a_bad_schedule_changes_nothing():
    model = MLP()
    before = snapshot(model)

    with pytest.raises(TypeError, match="schedule must be"):
        sl.sparsify(model, schedule=sl.SRSTE)
    with pytest.raises(ValueError, match="give one of them"):
        sl.sparsify(model, data=[batch()], schedule=sl.SRSTE(until=3))

    assert snapshot(model) == before


@pytest.mark.parametrize(
    "schedule", [sl.Gradual(begin=0, end=4, every=2), sl.SRSTE(until=4)], ids=str
)
def test_an_optimizer_of_a_part_drives_frozen_convolutions_too(schedule):
    model, x = small_cnn()
    model[3].weight.stop_gradient = True
    optimizer = momentum(model[9])

    train(sl.sparsify(model, optimizer=optimizer, schedule=schedule), optimizer, steps=4, x=x)

    assert_stored_zeros(model)
    with pytest.warns(UserWarning, match="no optimizer drives"):
        sl.sparsify(MLP(), optimizer=optimizer, schedule=schedule)


def test_rigl_resets_the_state_of_every_optimizer():
    model = sl.sparsify(MLP(), 0.75, schedule=sl.RigL(until=9, every=2, fraction=0.9))
    optimizers, old = (
        [sl.decorate(momentum(part)) for part in (model.body, model.head)],
        mask_of(model.head),
    )

    for _ in range(2):
        loss_of(model).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.clear_grad()

    velocity = values(optimizers[1].state_dict()[f"{model.head.weight.name}_velocity_0"])
    assert position(optimizers[1]) == 2
    assert (old & ~mask_of(model.head)).any()
    assert not velocity[~mask_of(model.head)].any()


def test_the_warning_on_shipping_goes_by_the_masks(tmp_path):
    schedule = sl.Gradual(begin=0, end=2, every=1)
    (model, optimizer), (fresh, fresh_optimizer) = scheduled(schedule), scheduled(schedule)
    early = copy.deepcopy(model.state_dict())
    train(model, optimizer)

    fresh.set_state_dict(model.state_dict())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*target")
        sl.save(fresh, tmp_path / "net")
    sl.load(fresh, tmp_path / "net")
    with pytest.warns(UserWarning, match="masks were loaded"):
        train(fresh, fresh_optimizer, steps=1)
    assert_stored_zeros(fresh)
    model.set_state_dict(early)
    with pytest.warns(UserWarning, match="has not reached its target.*Load a later checkpoint"):
        sl.save(model, tmp_path / "net")


def test_sparsify_without_a_schedule_ends_it_and_a_scheduled_model_is_freed():
    model, optimizer = scheduled(sl.SRSTE(until=9))
    train(model, optimizer)

    assert_stored_zeros(sl.sparsify(model))
    assert not any("sparse_layers" in key for key in optimizer.state_dict())

    model, optimizer = scheduled(sl.RigL(until=9, every=2))
    train(model, optimizer)
    weight = weakref.ref(model.body.weight)
    del model, optimizer
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("updates", [0, 3])
def test_existing_ends_a_schedule_that_has_pruned_little_or_nothing(updates):
    model, optimizer = still_at_global_half(sl.Gradual(begin=1, end=20, every=1), head_scale=100)
    train(model, optimizer, steps=updates)
    expected = mlp_reference(model, batch())

    sl.finalize(sl.sparsify(model, "existing"))

    assert_close(model(batch()), expected)
