"""Accuracy against sparsity on Fashion-MNIST, for each recipe. Every run has the same steps."""

from __future__ import annotations

import argparse
import copy
import json
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import _timing  # noqa: F401

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

import fashion_mnist
import job
import paddle
from matplotlib.figure import Figure

import sparse_layers as sl

SEEDS = (0, 1, 2)
# These run on every seed. The other points of the plot run on the first.
MAIN = [("dense", 0.0), ("SRSTE", "2:4"), ("Gradual", 0.9), ("RigL", 0.9), ("fixed mask", 0.9)]
CHANNELS = "35% channels"  # which leaves just under half of the multiply-adds
MAIN += [("Gradual", CHANNELS)]
FURTHER = [("SRSTE", 0.9)] + [(r, 0.98) for r in ("Gradual", "RigL", "fixed mask", "SRSTE")]
Results = dict[str, dict[str, dict[str, float]]]  # by recipe, pattern and seed


def schedule_for(recipe: str, steps: int) -> object:
    return {
        "Gradual": sl.Gradual(begin=steps // 10, end=steps * 6 // 10, every=50),
        "SRSTE": sl.SRSTE(until=steps * 8 // 10),
        "RigL": sl.RigL(until=steps * 3 // 4, every=50),
    }.get(recipe)


def run(folder: Path, epochs: int, recipe: str, pattern: str | float, seed: int) -> list[tuple]:
    training, test = (fashion_mnist.load(folder, mode) for mode in ("train", "test"))
    paddle.seed(seed)
    model = job.small_cnn(side=28, conv_bias=False)
    if recipe != "dense":
        # Trained weights show which layers need them. The other recipes choose before training.
        is_global = recipe == "Gradual" and pattern != CHANNELS
        shared = sl.Unstructured(pattern, allocation="global") if is_global else pattern
        schedule = schedule_for(recipe, job.steps(training, epochs))
        sl.sparsify(model, shared, schedule=schedule, example=training.images[:1])
    job.train(model, training, epochs, seed)
    assert recipe == "dense" or sl.report(model).ok
    found = [(recipe, pattern, seed, job.accuracy(model, test))]
    if recipe == "dense":
        data = [training.images[start : start + 64] for start in range(0, 512, 64)]
        for method in ("magnitude", "wanda", "sparsegpt", "admm"):
            for once in ("2:4", 0.9, 0.98) if method == "admm" else ["2:4"]:
                given = None if method == "magnitude" else data
                pruned = sl.sparsify(copy.deepcopy(model), once, method=method, data=given)
                found.append((f"one-shot {method}", once, seed, job.accuracy(pruned, test)))
    return found


def show(results: Results) -> None:
    for recipe, by_pattern in results.items():
        for pattern, by_seed in by_pattern.items():
            runs = [100 * accuracy for accuracy in by_seed.values()]
            listed = ", ".join(f"{accuracy:.2f}" for accuracy in runs)
            print(f"{recipe}, {pattern}: {statistics.mean(runs):.2f}% ({listed})")


def plot(results: Results, path: Path) -> None:
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    dense = 100 * statistics.mean(results["dense"]["0.0"].values())
    axes.axhline(dense, color="black", linestyle=":", label="dense")
    for recipe in ("SRSTE", "Gradual", "RigL", "fixed mask", "one-shot admm"):
        points = sorted(
            (
                50 if pattern == "2:4" else 100 * (1 - float(pattern)),
                [100 * a for a in runs.values()],
            )
            for pattern, runs in results[recipe].items()
            if pattern != CHANNELS
        )
        means = [statistics.mean(runs) for _, runs in points]
        spread = [[abs(edge(r) - m) for (_, r), m in zip(points, means)] for edge in (min, max)]
        axes.errorbar(
            [kept for kept, _ in points], means, spread, marker="o", capsize=3, label=recipe
        )
    axes.set(xscale="log", xlim=(60, 1.7), ylim=(dense - 6, dense + 0.7))
    axes.set(xlabel="sparsity", ylabel="test accuracy (%); bars span the seeds")
    axes.set_xticks([50, 10, 2], ["2:4", "90%", "98%"])
    axes.minorticks_off()
    axes.legend(loc="lower left")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="folder of the idx files; else Paddle downloads")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, of one thread each")
    parser.add_argument(
        "--out", type=Path, default="out/recipes", help="a folder; runs resume in it"
    )
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    record = options.out / f"{options.epochs}-epochs.json"
    results: Results = json.loads(record.read_text()) if record.exists() else {}
    wanted = [(*case, seed) for seed in SEEDS for case in MAIN] + [(*c, SEEDS[0]) for c in FURTHER]
    due = [(r, p, s) for r, p, s in wanted if str(s) not in results.get(r, {}).get(str(p), {})]
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for future in [pool.submit(run, options.data, options.epochs, *case) for case in due]:
            for recipe, pattern, seed, accuracy in future.result():
                results.setdefault(recipe, {}).setdefault(str(pattern), {})[str(seed)] = accuracy
            record.write_text(json.dumps(results))
    show(results)
    plot(results, options.out / "recipes.png")


if __name__ == "__main__":
    main()
