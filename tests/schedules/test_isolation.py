"""A training step depends on nothing else in the process, and leaves nothing in it."""

import gc
import threading

import numpy as np
import paddle
import pytest
from helpers import (
    MLP,
    ROOT,
    assert_close,
    batch,
    loss_of,
    mask_of,
    mlp_reference,
    no_warning,
    tensor_views,
    train,
    values,
    working_scaler,
    write_behind_masks,
)

import sparse_layers as sl
from sparse_layers import asp

SCHEDULES = [
    sl.Gradual(begin=0, end=6, every=1),
    sl.SRSTE(until=99, decay=0.3),
    sl.RigL(until=99, every=2),
]


def started(schedule, decorate=sl.decorate):
    paddle.seed(0)
    with paddle.utils.unique_name.guard():
        model = MLP()
    optimizer = decorate(paddle.optimizer.AdamW(0.05, parameters=model.parameters()))
    return sl.sparsify(model, 0.5, schedule=schedule), optimizer


def trained(schedule, steps=6):
    model, optimizer = started(schedule)
    train(model, optimizer, steps)
    return values(model.body.weight)


@pytest.mark.parametrize("decorate", [sl.decorate, asp.decorate], ids=["core", "asp"])
@pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)
def test_no_step_searches_the_heap(schedule, decorate, monkeypatch):
    expected = trained(schedule)
    model, optimizer = started(schedule, decorate)
    for name in ("get_objects", "get_referrers"):
        monkeypatch.setattr(gc, name, None)

    with no_warning():
        train(model, optimizer, steps=6)

    np.testing.assert_array_equal(values(model.body.weight), expected)


def test_sparsify_retraces_a_model_that_the_collector_hides():
    model = paddle.jit.to_static(MLP(), full_graph=True)
    model(batch())
    gc.freeze()
    try:
        write_behind_masks(sl.sparsify(model))
    finally:
        gc.unfreeze()

    assert_close(model(batch()), mlp_reference(model, batch()))


def test_a_search_of_the_heap_raises_nothing_in_another_thread():
    errors, stop = [], threading.Event()

    def build_tuples():
        while not stop.is_set():
            try:
                tuple(str(number) for number in range(1000))
            except SystemError as error:
                errors.append(error)

    thread = threading.Thread(target=build_tuples)
    thread.start()
    try:
        for _ in range(5):
            started(None, asp.decorate)
    finally:
        stop.set()
        thread.join()

    assert errors == []


def test_srste_uses_the_scale_of_the_scaler_that_steps_it():
    for scaler in [working_scaler(2.0), working_scaler(1024.0)]:
        model, optimizer = started(SCHEDULES[1])
        for _ in range(3):
            scaler.scale(loss_of(model)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad()

        assert_close(model.body.weight, trained(SCHEDULES[1], steps=3))


def test_under_srste_only_a_layers_own_forward_sees_masked_weights():
    model, _ = started(SCHEDULES[1])

    def forward(net=None):
        return model.body.weight

    assert forward() is forward(model) is model.body.weight
    assert_close(
        model.head.forward(paddle.eye(16)) - model.head.bias,
        values(model.head.weight) * mask_of(model.head),
    )


@pytest.mark.parametrize("views", [True, False])
@pytest.mark.parametrize("schedule", [None, *SCHEDULES[1:]], ids=repr)
def test_steps_leave_no_objects_behind(schedule, views):
    def objects_after(steps):
        train(model, optimizer, steps, x)
        gc.collect()
        return len(gc.get_objects())

    with tensor_views(views):
        (model, optimizer), x = started(schedule), batch()
        before = objects_after(10)

        assert objects_after(60) - before < 30


@pytest.mark.skipif(
    not hasattr(paddle.optimizer.AdamW, "sharded_state_dict"), reason="needs Paddle 3.2"
)
@pytest.mark.parametrize("decorate", [sl.decorate, asp.decorate], ids=["core", "asp"])
@pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)
def test_a_run_resumes_from_a_sharded_state_dict_that_is_filled_in_place(schedule, decorate):
    (model, optimizer), (again, other) = started(schedule, decorate), started(schedule, decorate)
    for run, steps in (((model, optimizer), 3), ((again, other), 1)):
        with paddle.utils.unique_name.guard():  # Paddle parses the names of its accumulators
            train(*run, steps)
    saved = optimizer.sharded_state_dict(model.sharded_state_dict())

    again.set_state_dict(model.state_dict())
    for key, target in other.sharded_state_dict(again.sharded_state_dict()).items():
        paddle.assign(saved[key].local_tensor, target.local_tensor)
    train(again, other)

    np.testing.assert_array_equal(values(again.body.weight), trained(schedule))


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_optimizer_state_resumes(version):
    model, optimizer = started(SCHEDULES[0])

    with no_warning():
        optimizer.set_state_dict(
            paddle.load(str(ROOT / "tests" / "stored" / f"position-v{version}.pdopt"))
        )

    assert sl.report(model).layers[0].schedule.endswith("at update 3 of 6")


@pytest.mark.parametrize("damage", [None, "text", np.zeros(2), np.array([np.nan])], ids=str)
def test_a_damaged_position_is_refused(damage):
    _, optimizer = started(SCHEDULES[0])
    state = {
        key: damage if key.endswith("step") else v for key, v in optimizer.state_dict().items()
    }

    with pytest.raises(ValueError, match="damaged schedule position"):
        optimizer.set_state_dict(state)
