"""Running models over batches and comparing their outputs, against plain NumPy."""

import numpy as np
import paddle
import pytest
from compression_helpers import Text, sentences
from helpers import values
from hypothesis import given
from hypothesis import strategies as st
from paddle import nn
from paddle.static import InputSpec

import sparse_layers as sl
from sparse_layers.data.batches import Batch, read_batches
from sparse_layers.evaluation import metrics, timing
from sparse_layers.evaluation.metrics import Reference
from sparse_layers.evaluation.predictors import Predictor
from sparse_layers.graph.files import program_file

ALL = [metrics.RELATIVE_ERROR, metrics.CENTRED_ERROR, metrics.changed_values(0, 0)]


class Returning(nn.Layer):
    """Returns the outputs that are listed for the batch whose number it gets."""

    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def forward(self, number):
        return [paddle.to_tensor(np.asarray(output)) for output in self.batches[number]]


def difference(metric, new, old):
    return Reference(Returning(old), list(map(Batch, range(len(old)))), metric).compare(
        Returning(new)
    )


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.integers(0, 99))
def test_each_metric_is_its_formula_on_the_worst_output(rows, seed):
    normal = np.random.default_rng(seed).normal
    old = [normal(3, 1, (count, 4)) for count in rows]
    new = [each + normal(size=each.shape) for each in old]
    norm = np.linalg.norm

    losses = [difference(m, list(zip(old, new)), list(zip(old, old))).loss for m in ALL[:2]]

    assert losses == pytest.approx(
        [
            max(norm(x - y) / norm(y) for x, y in zip(new, old)),
            max(norm(x - y) / norm(y - y.mean()) for x, y in zip(new, old)),
        ]
    )


@pytest.mark.parametrize("metric", ALL)
def test_nan_is_never_taken_for_agreement(metric):
    assert difference(metric, [[[[np.nan, np.nan]]]], [[[[2.0, 1.0]]]]).loss >= 1


@pytest.mark.parametrize("metric", ALL)
def test_a_changed_shape_is_lost_or_else_reported(metric):
    found = difference(metric, [[np.eye(3)[:2]]], [[np.eye(3)]])

    assert found == (None if metric.skips_reshaped else 1, True)


def test_labels_count_for_the_error_only_if_no_float_output_does():
    old = [[[3.0, 4.0], [1, 2]]]

    assert difference(metrics.RELATIVE_ERROR, [[[3.0, 4.5], [1, 7]]], old).loss == 0.1
    assert difference(metrics.RELATIVE_ERROR, [[[3.0], [1, 7]]], old).loss == 0.5


def test_logits_that_are_ruled_out_do_not_hide_a_change():
    found = difference(metrics.RELATIVE_ERROR, [[[0.0, 4.0, -1e4]]], [[[3.0, 4.0, -1e4]]])

    assert found.loss == 0.6


@pytest.mark.parametrize("rows", [2, 64])
@pytest.mark.parametrize("large", [lambda x: 1000 * x, lambda x: x + 1000])
def test_large_channels_do_not_hide_a_change_in_the_others(rows, large):
    old = np.random.default_rng(0).normal(size=(rows, 16))
    old[:, :4] = large(old[:, :4])
    new = old * np.where(np.arange(16) < 4, 1, 0.5)

    assert difference(metrics.RELATIVE_ERROR, [[new]], [[old]]).loss > 0.4


def test_a_layer_and_its_export_give_the_real_tokens_alone(tmp_path):
    model, data = Text(), list(sentences(2, padding_id=0))
    specs = [InputSpec([None, 12], "int64", "ids")]
    named = [{"ids": ids, "attention_mask": real} for ids, real in data]
    sl.export(model, tmp_path / "net", specs)

    for runnable in (model, Predictor(program_file(tmp_path / "net"))):
        found = Reference(runnable, read_batches(named, model, None), metrics.RELATIVE_ERROR)
        for (output,), (ids, real) in zip(found.outputs, data):
            expected = values(model(paddle.to_tensor(ids)))[real == 1]
            np.testing.assert_allclose(output, expected, atol=1e-5)


def test_the_timer_alternates_and_keeps_each_best_time(monkeypatch):
    clock, order, stalls = [0.0], [], iter([9, 9, 5, 0, 0, 5, 5, 5])
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def taking(seconds):
        return lambda: (order.append(seconds), clock.append(clock.pop() + seconds + next(stalls)))

    assert timing.best_times([taking(1), taking(2)], seconds=1, rounds=(3, 9)) == [1, 2]
    assert order == [1, 2] * 4
