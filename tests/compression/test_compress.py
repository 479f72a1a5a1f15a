"""`compress` returns the fastest model that holds. Made-up times keep the clock out of it."""

import warnings

import numpy as np
import paddle
import pytest
from compression_helpers import correlated, cosine, mlp, run, zeros_in
from helpers import momentum, snapshot, train
from paddle import nn
from paddle.static import InputSpec
from program_helpers import exported, served

import sparse_layers as sl
from sparse_layers._utils.progress import Clock, OutOfTime
from sparse_layers.cli import main
from sparse_layers.compression import applying, scoring, search, verification
from sparse_layers.compression import compress as compressing
from sparse_layers.deploy.serving import Exports
from sparse_layers.evaluation.drops import Judge
from sparse_layers.evaluation.predictors import Predictor

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("made_up_times"),
    pytest.mark.filterwarnings("error::sparse_layers.SparsityWarning"),
]
SERVED_TIMES = Exports.times
DATA, FRESH = correlated(16, rows=64), np.concatenate(correlated(16, rows=64, seed=1))


def agreement(new, old):
    return np.mean(new.argmax(1) == old.argmax(1))


@pytest.mark.parametrize(
    ("metric", "measure", "drop", "precision"),
    [(" Cosine", cosine, 0.01, "int8"), ("argmax", agreement, 0.1, "float32")],
)
def test_the_result_is_sparse_and_holds_on_new_data(metric, measure, drop, precision, tmp_path):
    model = mlp()
    before = snapshot(model)

    result = sl.compress(
        model, iter(DATA), metric=metric, max_drop=drop, precision=precision, shrink=False
    )

    assert snapshot(model) == before
    assert type(result.fast) is type(model)
    assert 1 - result.best.score < result.best.bound <= drop
    assert result.best.seconds == min(c.seconds for c in result.candidates if c.holds)
    assert 0.3 < result.best.sparsity == pytest.approx(zeros_in(result.model[:4]))
    assert result.model[4].weight.numpy().all()
    assert precision in {layer.precision for layer in sl.report(result.fast).layers}
    sl.export(result.fast, tmp_path / "fast", [InputSpec([None, 32], name="x")])
    for outputs in (served(tmp_path, {"x": FRESH})[0], run(result.model, FRESH)):
        assert measure(outputs, run(model, FRESH)) > 1 - drop
    train(result.model, sl.decorate(momentum(result.model)), 1, paddle.to_tensor(DATA[0]))
    assert zeros_in(result.model[:4]) == pytest.approx(result.best.sparsity)


def test_a_metric_function_judges_the_accelerated_model_itself(tmp_path):
    model, scores = mlp(), {}

    def metric(candidate):
        scores[candidate] = 100 * cosine(run(candidate, FRESH), run(model, FRESH))
        return scores[candidate]

    result = sl.compress(model, DATA, metric=metric, max_drop=2, exclude="4")
    result.plot(tmp_path / "trials.png")

    assert [c.score for c in result.candidates] == list(scores.values())
    assert 98 <= result.best.score == scores[result.fast]
    assert result.model[4].weight.numpy().all()
    rows = str(result).splitlines()
    assert [row[:10] for row in rows[1:5]] == [
        "dense     ",
        "dense int8",
        "uniform   ",
        "trial 1   ",
    ]
    assert [row.startswith(result.best.name) for row in rows if "chosen" in row] == [True]
    assert (tmp_path / "trials.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("drop", "winner"), [(1, "dense int8"), (0, "dense")])
def test_it_says_so_if_sparsity_adds_nothing(drop, winner):
    def metric(candidate):
        found = sl.report(candidate)
        return -10 * (found.sparsity > 0.05) - any(layer.precision for layer in found.layers)

    with pytest.warns(sl.SparsityWarning, match="not pruned"):
        result = sl.compress(mlp(), DATA, metric=metric, max_drop=drop)

    assert (result.best.name, zeros_in(result.model)) == (winner, 0)
    assert "not pruned" in str(result)


def test_a_model_without_a_backward_pass_keeps_what_has_held(monkeypatch):
    class InPlace(nn.Sequential):
        def forward(self, x):
            return paddle.tanh(super().forward(x)).scale_(2.0)

    monkeypatch.setattr(search, "_MOST_TRIALS", 1)
    scores = iter([1, 1, 0.5, 0.88])

    with pytest.warns(sl.SparsityWarning, match="not pruned"):
        result = sl.compress(
            InPlace(*mlp()),
            correlated(64),
            metric=lambda _: next(scores),
            max_drop=0.1,
        )

    assert result.best.name == "dense int8"
    assert "gives no gradients" in str(result)


def test_with_no_time_it_returns_dense_int8():
    with pytest.warns(sl.SparsityWarning, match="the time ran out"):
        result = sl.compress(mlp(), DATA, metric="cosine", minutes=1e-9)

    assert [candidate.name for candidate in result.candidates] == ["dense", "dense int8"]
    assert result.best.name == "dense int8"


def test_too_little_data_is_refused_with_the_samples_that_are_needed():
    with pytest.raises(ValueError, match=r"231 are needed.*at least 578 samples"):
        sl.compress(mlp(), correlated(16, rows=8), metric="argmax")


def test_the_verdict_is_on_an_export_and_on_samples_that_shaped_no_trial(monkeypatch):
    fitted, judged, drop, calibrate = set(), [], Judge.drop, applying.calibrate

    def spy_on_drop(self, model, batches, expected=None, later_samples=None):
        judged.append((type(model), bool(later_samples), set(map(id, batches))))
        return drop(self, model, batches, expected, later_samples)

    def spy_on_calibrate(model, updates, solver, batches, *others):
        fitted.update(map(id, batches))
        return calibrate(model, updates, solver, batches, *others)

    monkeypatch.setattr(Judge, "drop", spy_on_drop)
    monkeypatch.setattr(applying, "calibrate", spy_on_calibrate)

    sl.compress(mlp(), DATA, metric="cosine")

    kind, is_steering, verdict = judged[-1]
    steering = set().union(*(batches for _, steers, batches in judged if steers))
    assert (issubclass(kind, Predictor), is_steering) == (True, False)
    assert sorted(map(len, (fitted, steering, verdict))) == [3, 6, 7]
    assert len(fitted | steering | verdict) == len(DATA)


def test_a_trial_that_fails_its_verdict_is_not_returned(monkeypatch):
    def verdict(self, model, is_fitted):
        return scoring.Score(0.9, 0.2) if is_fitted else scoring.Score(1, 0)

    monkeypatch.setattr(scoring.TaskScorer, "verdict", verdict)

    with pytest.warns(sl.SparsityWarning, match="not pruned"):
        result = sl.compress(mlp(), DATA, metric="cosine")

    assert result.best.name == "dense int8"
    assert 0.9 in [candidate.score for candidate in result.candidates]


@pytest.mark.parametrize(("allowed", "winner"), [(3, "dense int8"), (2, "partly int8")])
def test_the_score_and_not_a_layers_error_decides_what_is_int8(allowed, winner, monkeypatch):
    model = mlp()
    errors = [
        s.int8_error
        for s in sl.report(sl.accelerate(model, DATA[0], precision="int8", tune=False)).layers
    ]
    monkeypatch.setattr(compressing, "DEFAULT_MAX_ERROR", 0.999 * max(errors))

    def metric(candidate):
        return -sum(layer.precision == "int8" for layer in sl.report(candidate).layers)

    with pytest.warns(sl.SparsityWarning, match="not pruned"):
        result = sl.compress(model, DATA, metric=metric, max_drop=allowed, minutes=1e-9)

    assert (result.best.name, result.best.score) == (winner, -allowed)


def test_depthwise_layers_get_their_kernel_although_int8_loses_too_much():
    model = nn.Sequential(nn.Conv2D(8, 8, 3, groups=8), nn.Conv2D(8, 4, 1))

    def metric(candidate):
        return -any(layer.precision == "int8" for layer in sl.report(candidate).layers)

    with pytest.warns(sl.SparsityWarning, match="not pruned"):
        result = sl.compress(
            model, [x.reshape(-1, 8, 4, 4) for x in DATA], metric=metric, minutes=1e-9
        )

    assert result.best.name == "float32 kernels"
    assert [layer.precision for layer in sl.report(result.fast).layers] == ["float32", None]


def test_a_result_that_is_no_faster_is_no_gain(monkeypatch):
    times = iter([1.0, *[0.97] * 9])
    monkeypatch.setattr(verification, "_eager_seconds", lambda *_: next(times))

    with pytest.warns(sl.SparsityWarning, match="clearly faster"):
        result = sl.compress(mlp(), DATA, metric="cosine")

    assert (result.best.name, result.candidates[1].holds) == ("dense", True)


def test_data_that_misses_most_classes_prunes_only_if_told_to():
    model, data = mlp(outputs=400), correlated(16, rows=64)
    model[4].bias.set_value(np.where(np.arange(400) < 10, 0, -50).astype("float32"))

    with pytest.warns(sl.SparsityWarning, match=r"of the 400 classes.*seen_classes_only"):
        guarded = sl.compress(model, data, metric="argmax", max_drop=0.2)
    told = sl.compress(model, data, metric="argmax", max_drop=0.2, seen_classes_only=True)

    assert zeros_in(guarded.model) == 0 < zeros_in(told.model)


def test_a_run_that_ends_before_its_trials_returns_the_uniform_model(monkeypatch):
    monkeypatch.setattr(
        search.Measurements, "measure_channels", lambda self: Clock("", -1).tick(0, "")
    )

    result = sl.compress(mlp(), DATA, metric="cosine", max_drop=0.05)

    assert (result.best.name, zeros_in(result.model[:4])) == ("uniform", 0.5)


def test_an_output_layer_is_pruned_if_it_is_picked_by_itself():
    result = sl.compress(mlp(), DATA, metric="cosine", max_drop=0.1, include=["0", "4"])

    assert zeros_in(result.model[4]) > 0


def test_masks_that_the_model_had_are_kept():
    model = sl.sparsify(mlp(), "2:4", include="4")

    result = sl.compress(model, DATA, metric="cosine", exclude="4")

    assert np.array_equal(result.model[4].weight_mask.numpy(), model[4].weight_mask.numpy())
    assert sl.report(result.model).ok


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ZeroDivisionError])
def test_an_interruption_leaves_the_model_alone(failure):
    model = mlp()
    before = snapshot(model)

    def metric(candidate):
        if sl.report(candidate).sparsity > 0.1:
            raise failure
        return 1

    with pytest.raises(failure):
        sl.compress(model, DATA, metric=metric)

    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "accuracy"}, 'metric must be one of "auto"'),
        ({"metric": lambda model: float("nan")}, "no finite score"),
        ({"max_drop": 1}, "0.01 is for one point"),
        ({"max_drop": 0}, "above 0"),
        ({"minutes": 0}, "minutes must be"),
        ({"precision": "int4"}, "precision must be"),
        ({"portable": "openvino"}, "portable must be"),
        ({"portable": True, "shrink": False}, "only from cutting channels"),
        ({"data": DATA[:2]}, "at least three batches"),
        ({"model": mlp(outputs=1), "metric": "argmax"}, "have no argmax"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        sl.compress(**{"model": mlp(), "data": DATA, **options})


def test_the_command_writes_a_folder_and_times_it_in_the_predictor(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(Exports, "times", SERVED_TIMES)
    warnings.simplefilter("ignore", sl.SparsityWarning)  # by real times, any candidate may win
    source = exported(mlp(), [InputSpec([None, 32], name="x")], tmp_path / "source")
    np.save(tmp_path / "x.npy", np.concatenate(DATA[:4]))
    flags = "--data", tmp_path / "x.npy", "--max-drop", "2%", "--metric", "cosine"

    code = main(["compress", *map(str, [source, tmp_path / "target", *flags])])

    assert code == 0
    assert "ms in the predictor" in capsys.readouterr().out
    new, old = (served(folder, {"x": FRESH})[0] for folder in (tmp_path / "target", source))
    assert cosine(new, old) > 0.96


@pytest.mark.parametrize("pdmodel", [False, True])
def test_candidates_are_judged_in_the_format_of_their_source(pdmodel, tmp_path, monkeypatch):
    source = exported(mlp(), [InputSpec([None, 32], name="x")], tmp_path / "source", pdmodel)
    formats, outputs_for = set(), Predictor.outputs_for

    def noting(self, feed):
        formats.add(self.program.suffix)
        return outputs_for(self, feed)

    monkeypatch.setattr(Predictor, "outputs_for", noting)
    monkeypatch.setattr(search, "_MOST_TRIALS", 1)

    result = sl.compress(sl.load_program(source), DATA, metric="cosine", max_drop=0.05)

    assert formats == {file.suffix for file in source.iterdir()} & {".json", ".pdmodel"}
    assert "eager mode" not in str(result)
    assert "more minutes" not in str(result)


def test_a_search_that_is_cut_short_says_so(monkeypatch):
    def out_of_time(*arguments):
        raise OutOfTime

    monkeypatch.setattr(search, "calibrated", out_of_time)

    result = sl.compress(mlp(), DATA, metric="cosine", max_drop=0.05)

    assert result.best.name == "uniform"
    assert "more minutes may gain more" in str(result)
