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
from sparse_layers.evaluation.metrics import METRICS, Reference
from sparse_layers.evaluation.running import run

ALL = [
    *METRICS.values(),
    metrics.RELATIVE_ERROR,
    metrics.CENTRED_ERROR,
    metrics.changed_values(0, 0),
]


class Returning(nn.Layer):
    """Returns the outputs that are listed for the batch whose number it gets."""

    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def forward(self, number):
        return [paddle.to_tensor(np.asarray(output)) for output in self.batches[number]]


def difference(metric, new, old):
    return Reference(Returning(old), map(Batch, range(len(old))), metric).compare(Returning(new))


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.integers(0, 99))
def test_each_metric_is_its_formula_on_the_worst_output(rows, seed):
    normal = np.random.default_rng(seed).normal
    old = [normal(3, 1, (count, 4)) for count in rows]
    new = [each + normal(size=each.shape) for each in old]
    a, b, norm = np.concatenate(new), np.concatenate(old), np.linalg.norm

    losses = [difference(m, list(zip(old, new)), list(zip(old, old))).loss for m in ALL[:4]]

    assert losses == pytest.approx(
        [
            1 - np.mean((a * b).sum(1) / norm(a, axis=1) / norm(b, axis=1)),
            np.mean(a.argmax(1) != b.argmax(1)),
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


def test_a_layer_and_its_export_give_the_real_tokens_alone(tmp_path):
    model, data = Text(), list(sentences(2, padding_id=0))
    sl.export(model, tmp_path / "net", [InputSpec([None, 12], "int64")])
    batches = read_batches(data, model, None)

    for runnable in (model, tmp_path / "net"):
        for (output,), (ids, real) in zip(run(runnable, batches), data):
            expected = values(model(paddle.to_tensor(ids)))[real == 1]
            np.testing.assert_allclose(output, expected, atol=1e-5)


def test_the_timer_alternates_and_keeps_each_best_time(monkeypatch):
    clock, order, stalls = [0.0], [], iter([9, 9, 5, 0, 0, 5, 5, 5])
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def taking(seconds):
        return lambda: (order.append(seconds), clock.append(clock.pop() + seconds + next(stalls)))

    assert timing.best_times([taking(1), taking(2)], seconds=1, rounds=(3, 9)) == [1, 2]
    assert order == [1, 2] * 4
