"""The callback for `paddle.Model.fit`."""

import numpy as np
import paddle
import pytest
from helpers import MLP, batch, momentum, no_warning, run_python, values

import sparse_layers as sl
from sparse_layers.integrations import SparsityCallback

GRADUAL = {"pattern": 0.75, "schedule": {"type": "Gradual", "begin": 0, "end": "100%", "every": 1}}


def fitted(callback, **options):
    paddle.seed(0)
    with paddle.utils.unique_name.guard():
        model = paddle.Model(MLP())
        model.prepare(momentum(model.network), paddle.nn.MSELoss())
        data = paddle.io.TensorDataset([batch(10), paddle.ones([10, 4])])
        model.fit(data, batch_size=2, shuffle=False, verbose=0, callbacks=[callback], **options)
    return values(model.network.body.weight)


@pytest.mark.parametrize(
    "options",
    [
        {"epochs": 2},
        {"epochs": 3, "accumulate_grad_batches": 2},
        {"num_iters": 7},
        {"num_iters": 3},
    ],
)
def test_a_schedule_over_the_whole_run_ends_with_the_last_update(options):
    with no_warning():
        assert np.mean(fitted(SparsityCallback(GRADUAL), **options) == 0) == 0.75


def test_a_run_that_stops_warns_and_resumes(tmp_path):
    whole = fitted(SparsityCallback(GRADUAL), epochs=4)
    with pytest.warns(sl.SparsityWarning, match="at update 5 of 20"):
        fitted(SparsityCallback(GRADUAL, steps=20), epochs=1, save_dir=str(tmp_path))

    with no_warning():
        resumed = fitted(SparsityCallback(GRADUAL, steps=20, resume=tmp_path / "final"), epochs=3)

    np.testing.assert_allclose(resumed, whole, atol=1e-6)


def test_early_stopping_starts_to_watch_when_the_schedule_has_ended(tmp_path):
    model = paddle.Model(MLP())
    model.prepare(paddle.optimizer.SGD(0.0, parameters=model.parameters()), paddle.nn.MSELoss())
    # The dense model is exact and nothing is learnt, so each epoch of pruning is worse.
    data = paddle.io.TensorDataset([x := batch(10), model.network(x).detach()])
    block = {"pattern": 0.75, "schedule": {"type": "Gradual", "begin": 0, "end": 4, "every": 1}}
    stopper = paddle.callbacks.EarlyStopping(patience=1, min_delta=1e-6, verbose=0)
    callbacks = [stopper, SparsityCallback(block)]

    model.fit(data, data, 10, epochs=9, save_dir=str(tmp_path), verbose=0, callbacks=callbacks)

    best = paddle.load(str(tmp_path / "best_model.pdparams"), return_numpy=True)
    assert np.mean(best["body.weight"] == 0) == 0.75
    assert stopper.stopped_epoch == 5


def test_a_wrong_key_is_found_before_training():
    with pytest.raises(ValueError, match='did you mean "exclude"'):
        SparsityCallback({"exlude": "head"})


@pytest.mark.slow
def test_importing_the_package_imports_no_toolkit():
    toolkits = "{'ppcls', 'ppdet', 'paddlenlp', 'paddleformers'}"
    run_python(
        "-c", f"import sys, sparse_layers.integrations; assert not {toolkits} & {{*sys.modules}}"
    )


def test_shares_and_updates_may_be_mixed():
    schedule = {"type": "Gradual", "begin": "20%", "end": 8, "every": "10%"}

    weight = fitted(SparsityCallback({"pattern": 0.75, "schedule": schedule}), epochs=2)

    assert np.mean(weight == 0) == 0.75


def test_a_callback_resumes_only_once(tmp_path):
    fitted(SparsityCallback({}), save_dir=str(tmp_path))
    callback = SparsityCallback({}, resume=tmp_path / "final")
    fitted(callback)

    np.testing.assert_array_equal(fitted(callback), fitted(SparsityCallback({})))


def test_a_method_that_needs_data_is_refused():
    with pytest.raises(ValueError, match="call sparsify with data= first"):
        SparsityCallback({"method": "wanda"})
