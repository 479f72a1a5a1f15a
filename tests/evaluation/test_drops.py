"""Reading the task from outputs, counting its lost units, and the bound on their share."""

from itertools import groupby, product

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from paddle import nn

from sparse_layers.data.batches import Batch
from sparse_layers.evaluation.drops import Judge, upper_bound
from sparse_layers.evaluation.tasks.base import softmax
from sparse_layers.evaluation.tasks.objects import regions_of

SAMPLES = 32


class Giving(nn.Layer):
    """Returns the outputs that it holds for the samples whose numbers lead its input."""

    def __init__(self, *outputs):
        super().__init__()
        self.outputs = outputs

    def forward(self, x):
        rows = x.numpy()[:, 0].astype(int)
        return [paddle.to_tensor(output[rows]) for output in self.outputs]


def numbered(rows, width=1, dtype="float32", **fields):
    return Batch(np.tile(np.array(rows, dtype)[:, None], width), **fields)


def drop_of(new, old, metric="auto", batches=None):
    new, old = (side if isinstance(side, tuple) else (side,) for side in (new, old))
    batches = batches or [numbered(range(len(old[0])))]
    return Judge(metric, Giving(*old), batches).drop(Giving(*new), batches)


def normal(*shape):
    return np.random.default_rng(0).normal(size=(SAMPLES, *shape))


def logits(*shape, classes):
    labels = np.random.default_rng(1).integers(0, classes, (SAMPLES, *shape))
    return 12 * np.eye(classes)[labels] + normal(*shape, classes)


def squares():
    """Maps with a large region and a small one, each in a place of its own."""
    maps = np.full((SAMPLES, 1, 40, 80), 0.01)
    for index, each in enumerate(maps):
        each[0, 2:30, index : index + 30], each[0, 35:37, 2 * index : 2 * index + 2] = 0.99, 0.99
    return maps


def anchors():
    """Rows of four corners and three scores, of which two anchors in each image are objects."""
    corners = 40.0 * np.arange(1, 51)[:, None] + [0, 0, 30, 30]
    scores = np.full((SAMPLES, 50, 3), 0.01)
    for index, each in enumerate(scores):
        each[index, 0] = each[index + 9, 2] = 0.99
    return np.concatenate([np.tile(corners, (SAMPLES, 1, 1)), scores], -1)


def listed(rows):
    """The same after NMS: class, score and corners, padded with the class -1."""
    found = np.tile([-1.0, 0, 0, 0, 0, 0], (SAMPLES, 3, 1))
    for image, each in zip(found, rows):
        for row, (anchor, label) in zip(image, np.argwhere(each[:, 4:] > 0.3)):
            row[:] = label, each[anchor, 4 + label], *each[anchor, :4]
    return found


@pytest.mark.parametrize(
    ("outputs", "name", "axis"),
    [
        (logits(classes=2), "classifier", -1),
        (logits(classes=1000), "classifier", -1),
        (softmax(logits(classes=300)), "classifier", -1),
        (logits(classes=5).argmax(-1), "classifier", -1),
        (softmax(logits(20, classes=90)), "recogniser", -1),
        (logits(16, 24, classes=6), "segmenter", -1),
        (np.moveaxis(logits(16, 24, classes=6), -1, 1), "segmenter", 1),
        (logits(20, classes=9).swapaxes(1, 2) + np.arange(9)[:, None], "recogniser", 1),
        (logits(20, classes=9) + np.arange(9), "recogniser", -1),
        (6 * np.sign(normal(12)) + normal(12)[::-1], "multilabel", -1),
        (0.5 + 0.49 * np.sign(normal(12)), "multilabel", -1),
        (0.5 + 0.49 * np.sign(normal(1)), "classifier", -1),
        (squares(), "map", 1),
        (anchors(), "detector", -1),
        (anchors().swapaxes(1, 2), "detector", 1),
        (normal(384) / 4, "embedding", -1),
        (normal(6) * [500, 500, 1, 1, 1, 1], "regression", -1),
    ],
)
def test_the_task_and_its_axis_are_read_and_nothing_is_lost_to_itself(outputs, name, axis):
    found = drop_of(outputs, outputs)

    assert (found.task.name, found.task.axis) == (name, axis)
    assert found.estimate == pytest.approx(0, abs=1e-9)
    assert drop_of(outputs[::-1], outputs).estimate > 0.3
    if outputs.dtype.kind == "f":
        assert drop_of(outputs * np.nan, outputs).estimate > 0.95


@pytest.mark.parametrize(
    ("outputs", "metric", "message"),
    [
        (normal(1), "auto", 'several tasks.*"classifier", "regression"'),
        (anchors(), "cosine", 'boxes with scores.*"detector"'),
        (normal(6) * [500, 500, 1, 1, 1, 1], "cosine", "cannot see a loss"),
        (normal(8) + 100, "cosine", "nearly the same answer"),
        (normal(8), "segmenter", "do not suit"),
        (normal(8) * np.nan, "auto", "gives NaN"),
    ],
)
def test_what_cannot_be_read_is_refused(outputs, metric, message):
    with pytest.raises(ValueError, match=message):
        drop_of(outputs, outputs, metric)


def test_a_near_tie_costs_little_and_argmax_counts_it_whole():
    old = softmax(logits(classes=3))
    old[:2], new = [[0.5, 0.45, 0.05], [0.9, 0.02, 0.08]], old.copy()
    new[:2] = [0, 1, 0]

    assert drop_of(new, old).estimate == pytest.approx((0.05 + 0.88) / SAMPLES)
    assert drop_of(new, old, "argmax").estimate == pytest.approx(2 / SAMPLES)


@pytest.mark.parametrize("temperature", [1, 2, 4])
def test_the_estimate_follows_the_labels_even_if_the_model_is_never_sure(temperature):
    draw = np.random.default_rng(0)
    labels = draw.integers(10, size=20_000)
    evidence = 4.5 * np.eye(10)[labels] + draw.normal(size=(20_000, 10))
    old = 4.5 * evidence / temperature  # at 1, the true log-odds
    new = evidence + draw.normal(size=evidence.shape)

    found = drop_of(new, old)

    lost = np.mean(old.argmax(1) == labels) - np.mean(new.argmax(1) == labels)
    assert found.estimate == pytest.approx(lost, rel=0.1)


def test_the_class_axis_of_a_sequence_follows_the_input():
    old = 5 * normal(5, 40)
    new = old + 99 * np.eye(5)[0, :, None]

    class OnSignals(Giving):
        def forward(self, x):
            return super().forward(x[:, 0])

    batches = [Batch(np.tile(np.arange(SAMPLES, dtype="float32")[:, None, None], (1, 8, 40)))]
    found = Judge("tagger", OnSignals(old), batches).drop(OnSignals(new), batches)

    assert found.estimate == pytest.approx(np.mean(old.argmax(1) != 0), abs=0.05)
    assert "channels first" in str(found.task)


def test_flags_are_lost_although_the_largest_stays():
    old = 4 * normal(10)

    assert drop_of(old - 4, old, "multilabel").estimate > 0.7


def test_labels_and_masks_beside_the_main_output_count():
    labels, sure = logits(classes=5).argmax(1), 0.5 + 0.49 * np.sign(normal())

    assert drop_of((4 - labels, sure), (labels, sure)).estimate == np.mean(labels != 2)
    assert drop_of((anchors(), -normal(50, 8)), (anchors(), normal(50, 8))).estimate == 1


def test_outputs_that_a_named_task_leaves_out_are_listed():
    model = Giving(logits(classes=5), normal(384) / 4)

    assert "outputs at [1]" in str(Judge("classifier", model, [numbered(range(SAMPLES))]))


@pytest.mark.parametrize(("mean", "spread"), [(0, 1), (1013, 1), (0.05, 0.01)])
def test_regression_is_one_minus_r_squared_at_any_offset(mean, spread):
    old = mean + spread * normal(2)
    new = (old + old.mean(axis=0)) / 2

    assert drop_of(new, old, "regression").estimate == pytest.approx(0.25, abs=1e-3)


def test_a_single_plane_can_be_read_as_two_classes():
    old, new = squares().round(), squares().round()
    new[:, :, :12] = 0

    ious = [((new == c) & (old == c)).sum() / ((new == c) | (old == c)).sum() for c in range(2)]
    assert drop_of(new, old, "segmenter").estimate == pytest.approx(1 - np.mean(ious))


def test_one_sample_bounds_nothing():
    assert drop_of(normal(64)[:1], normal(64)[:1], "cosine").bound == 1


def test_a_tagger_counts_real_tokens():
    old, real = logits(10, classes=5), np.tile(np.arange(10) < 4, (SAMPLES, 1))
    new = old.copy()
    new[:, 3:] = np.roll(old[:, 3:], 1, -1)

    found = drop_of(new, old, "argmax", [numbered(range(SAMPLES), 10, "int64", real=real)])

    assert (found.task.name, found.estimate) == ("tagger", 0.25)


@given(st.integers(0, 999))
def test_a_line_costs_by_the_sum_over_all_its_alignments(seed):
    def text(frames):
        return tuple(label for label, _ in groupby(frames) if label)

    def chance(wanted):
        paths = (path for path in product(range(3), repeat=4) if text(path) == wanted)
        return sum(old[0, range(4), path].prod() for path in paths)

    draw = np.random.default_rng(seed).normal
    old = softmax(logits(4, classes=3))
    old[1:, ::2] = 1, 0, 0  # the blank is the commonest
    old[0], new = softmax(draw(size=(4, 3))), old.copy()
    new[0] = softmax(draw(size=(4, 3)))
    own, other = (chance(text(side[0].argmax(1))) for side in (old, new))

    expected = max(own - other, max(0, 1 - other / own) ** 32)
    assert SAMPLES * drop_of(new, old).estimate == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("label", "chance", "cost"), [(98, 0.3, 0.4), (99, 0.3, 0), (99, 1e-6, 1)])
def test_a_space_is_lost_only_if_the_dense_model_was_sure(label, chance, cost):
    old = np.eye(100)[np.arange(SAMPLES)[:, None] * [0, 1, 0, 0, 0]]
    old[1, 3, [0, label]], new = (chance, 1 - chance), old.copy()

    assert SAMPLES * drop_of(new, old).estimate == pytest.approx(cost, abs=0.001)


def test_a_segmenter_loses_the_mean_of_each_classes_iou():
    old = np.random.default_rng(0).choice(3, (SAMPLES, 8, 8), p=[0.9, 0.08, 0.02])
    new = np.where(old == 2, 0, old)

    ious = [((new == c) & (old == c)).sum() / ((new == c) | (old == c)).sum() for c in range(3)]
    assert drop_of(new, old).estimate == pytest.approx(1 - np.mean(ious))


def test_a_small_region_counts_as_much_as_a_large_one():
    new = squares()
    new[:, :, 33:] = 0.01

    assert drop_of(new, squares()).estimate == pytest.approx(0.5, abs=0.02)


@given(st.integers(0, 999))
def test_regions_are_what_a_flood_fill_finds(seed):
    flags = np.random.default_rng(seed).random((9, 11)) < 0.6
    numbers, padded = np.arange(1, 100).reshape(9, 11) * flags, [(1, 1), (1, 1)]
    for _ in range(99):
        wide = np.pad(numbers, padded)
        sides = wide[:-2, 1:-1], wide[2:, 1:-1], wide[1:-1, :-2], wide[1:-1, 2:]
        numbers = np.max([numbers, *sides], axis=0) * flags

    found = regions_of(flags)

    assert len(set(zip(found.flat, numbers.flat))) == len(set(found.flat)) == len(set(numbers.flat))


@pytest.mark.parametrize(
    "form",
    [lambda x: x, lambda x: (x[..., :4], x[..., 4:].swapaxes(1, 2)), listed],
    ids=["joined", "apart", "after NMS"],
)
def test_a_detector_loses_boxes_that_vanish_but_not_those_that_shift_a_little(form):
    new = anchors()
    new[..., :4] += 2
    new[:16, :, 6] = 0.01

    assert drop_of(form(new), form(anchors())).estimate == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("apart", [{"file": "long.npy"}, {"width": 3}])
def test_a_file_or_size_is_not_hidden_by_the_rest(apart):
    old = np.tile(logits(classes=4), (30, 1))
    new = np.concatenate([np.roll(old[:6], 1, -1), old[6:]])
    batches = [numbered(range(20), **apart), numbered(range(20, 960))]

    found = drop_of(new, old, "argmax", batches)

    assert found.bound >= found.estimate >= 5 / 20
    assert found.by_group[found.group] == pytest.approx(6 / 20)
    assert f"at most {found.overall[1]:.2%} with 90%" in str(found)
    assert found.overall[1] < 0.02


@pytest.mark.parametrize(
    ("samples", "rate", "tokens"),
    [(100, 0.01, 1), (300, 0.02, 1), (2000, 0.01, 1), (100, 0.05, 40)],
)
def test_the_bound_covers_nine_draws_in_ten_and_is_not_far_off(samples, rate, tokens):
    """All of a sample's tokens are lost together."""
    draws = np.random.default_rng(0).random((1000, samples, 1)) < rate
    units = np.full((samples, 1), float(tokens))

    bounds = np.array([upper_bound(lost * units, units) for lost in draws])

    assert np.mean(bounds >= rate) >= 0.9
    assert np.median(bounds) < rate + 3 * (rate / samples) ** 0.5 + 1 / samples


def test_the_samples_that_are_asked_for_suffice_if_nothing_is_lost():
    old = np.tile(logits(classes=4), (10, 1))
    needed = Judge("auto", Giving(old), [numbered(range(320))]).samples_needed(0.01)

    enough, fewer = (drop_of(old[:count], old[:count]).bound for count in (needed, needed - 5))

    assert enough <= 0.01 < fewer
