"""`ModelEMA` averages weights, and not masks."""

import numpy as np
import paddle
import pytest
from helpers import MLP, batch, mask_of, momentum, no_warning, small_cnn, train, values

import sparse_layers as sl
from sparse_layers.integrations import ModelEMA

SCHEDULES = [
    sl.Gradual(begin=0, end=6, every=1),
    sl.SRSTE(until=6),
    sl.RigL(until=6, every=2),
    None,
]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_average_has_the_models_masks_at_every_step(schedule, tmp_path):
    model = MLP()
    optimizer = momentum(model)
    sl.sparsify(model, 0.75, optimizer=optimizer, schedule=schedule)
    ema, expected = ModelEMA(model, decay=0.9), values(model.body.weight)

    with no_warning():
        for step in range(1, 9):
            train(model, optimizer, 1)
            ema.update(model)
            expected = 0.9 * expected + 0.1 * values(model.body.weight)
            if not (isinstance(schedule, sl.SRSTE) and step < 6):
                expected *= mask_of(model.body)
            ema.module(batch())
            np.testing.assert_array_equal(mask_of(ema.module.body), mask_of(model.body))
            np.testing.assert_allclose(values(ema.module.body.weight), expected, atol=1e-6)
        sl.export(ema.module, tmp_path / "net", batch())

    assert np.mean(expected == 0) == 0.75


def test_running_statistics_are_averaged_too():
    model, x = small_cnn()
    ema = ModelEMA(sl.sparsify(model), decay=0.75)
    model(x)

    ema.update(model)

    np.testing.assert_allclose(values(ema.module[1]._mean), 0.25 * values(model[1]._mean))


def test_the_average_of_a_half_precision_model_keeps_small_changes():
    model = MLP()
    model.to(dtype="bfloat16")
    sl.sparsify(model)
    model.body.bias.set_value(paddle.ones([16]).astype("bfloat16"))
    ema = ModelEMA(model, decay=0.999)
    model.body.bias.set_value(paddle.full([16], 2.0).astype("bfloat16"))

    ema.update(model)

    np.testing.assert_allclose(values(ema.module.body.bias), 1.001, rtol=1e-6)


def test_an_average_from_before_sparsify_is_refused():
    model = MLP()
    ema = ModelEMA(model)

    with pytest.raises(ValueError, match="make the ModelEMA after sparsify"):
        ema.update(sl.sparsify(model))
    with pytest.raises(ValueError, match="below 1"):
        ModelEMA(model, decay=1)


def test_an_average_from_before_a_reordering_is_refused():
    model = MLP()
    ema = ModelEMA(model)
    sl.permute_channels(model, batch())

    with pytest.raises(ValueError, match="new ModelEMA after permute_channels"):
        ema.update(model)
    ModelEMA(model).update(model)
