"""Solving for each weight in turn, on a copy of the model. The original is only read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import replace

from paddle import Tensor, nn

from .. import _paddle
from .._utils.progress import Clock
from .._utils.tensors import exceeds, nonzero, overwrite, widened
from ..channels.planning import TracedChannels
from ..data.batches import Batch
from ..masks.distributed import Replicas
from ..masks.update import CalibrationResult, MaskUpdate, kept_magnitude
from ..methods.problem import Fisher, Solver, masked
from ..methods.surgeon import refit
from ..model.copies import inference_copy, matching_weights
from ..model.selectors import selector_for
from ..model.weights import Weight
from ..patterns.channels import KeptInputs
from .fisher import measure_fishers
from .pipeline import LayerCall, SequentialPipeline
from .residuals import find_residuals
from .samples import Sampling, samplings_for
from .statistics import Statistics, refittable_biases, why_unobservable

_FALLBACK = "pruned by magnitude: "


def calibrate(
    model: nn.Layer,
    updates: dict[Weight, MaskUpdate],
    solver: Solver,
    batches: list[Batch],
    fishers: Mapping[str, Fisher] | None = None,
    show: Callable[[float, str, str], None] | None = None,
    traced: TracedChannels | None = None,
) -> list[tuple[Tensor, Tensor]]:
    """Replace the magnitude-based mask updates in `updates` with calibrated ones.

    Args:
        fishers: What `measure_fishers` gave for the model, if it has been called already.
        show: Is told of the progress, in place of a bar.
        traced: The graph of the weights that are under `Channels`.

    Returns:
        Each bias that may be refitted, paired with its new values.

    Raises:
        ValueError: If the model fails on the data, or a layer's input is not finite.
    """
    # Under TF32, rounding leaves the Hessians without a Cholesky factor.
    with inference_copy(model) as copied, _paddle.without_tf32():
        calibration = _Calibration(model, copied, updates, solver, traced)
        if calibration.layers:
            with closing(Clock("sparsify")) as clock:
                calibration.run(batches, fishers, show or clock.show)
    return calibration.agreed_biases()


class _Calibration:
    """The state of one calibration: a copy of the model, and the weights to solve for.

    A weight's number is its index in `weights`. `layers` maps the copy's layers to those numbers,
    except for weights that already fit their masks or whose inputs cannot be observed.
    """

    def __init__(
        self,
        model: nn.Layer,
        copy: nn.Layer,
        updates: dict[Weight, MaskUpdate],
        solver: Solver,
        traced: TracedChannels | None,
    ) -> None:
        self.updates, self.solver, self.copy = updates, solver, copy
        self.copies = dict(zip(map(id, model.parameters()), self.copy.parameters()))
        order = {key: index for index, key in enumerate(self.copies)}
        self.weights = sorted(updates, key=lambda weight: order[id(weight.tensor)])
        self.biases = refittable_biases(model, self.weights) if solver.follows_dense_model else {}
        self.layers: dict[nn.Layer, int] = {}
        self.copied_weights = matching_weights(copy, model, self.weights)
        for number, (weight, copied) in enumerate(zip(self.weights, self.copied_weights)):
            overwrite(copied.tensor, weight.values())
            with _paddle.computing_on(weight.tensor):
                fits = not exceeds(nonzero(weight.values()), updates[weight].mask)
            users = [use.owner.layer for use in copied.uses if use.layout]
            # A layer that keeps all its channels still makes up for earlier ones.
            if fits and not (traced and weight in traced.readers):
                updates[weight] = replace(updates[weight], calibration=CalibrationResult(0.0, None))
            elif reason := why_unobservable(copied):
                self._fall_back(weight, reason)
            else:
                self.layers |= dict.fromkeys(users, number)
        readers = {self.weights[number]: layer for layer, number in self.layers.items()}
        readers = {w: layer for w, layer in readers.items() if traced and w in traced.readers}
        self.residuals = find_residuals(copy, traced, readers) if traced else {}

    def run(
        self,
        batches: list[Batch],
        fishers: Mapping[str, Fisher] | None,
        show: Callable[[float, str, str], None],
    ) -> None:
        """Run the batches through the copy, and solve for each weight when its layer is reached."""
        if fishers is None and self.solver.needs_fisher:
            patterns = {n: self.updates[self.weights[n]].pattern for n in self.layers.values()}
            solved = [
                self.copied_weights[n] for n in patterns if not isinstance(patterns[n], KeptInputs)
            ]
            fishers = measure_fishers(self.copy, solved, batches, show) if solved else {}
        self.fishers = [(fishers or {}).get(selector_for(w)) for w in self.copied_weights]
        originals = [(w.tensor, w.values()) for w in self.weights]
        originals += [(bias, bias) for bias in self.biases.values()]
        dense = {
            id(self.copies[id(t)]): _paddle.as_buffer(values, "dense") for t, values in originals
        }
        pipeline = SequentialPipeline(
            self.copy,
            self.layers,
            dense if self.solver.follows_dense_model else None,
            batches,
            self.residuals,
        )
        total = len(pipeline.open)
        samplings = samplings_for(batches)
        with closing(pipeline):
            while pipeline.open and (found := self._collect(pipeline.next_calls(), samplings)):
                number, done = found[0], total - len(pipeline.open)
                name = self.weights[number].main_use.owner.name
                show(done / total, f"{done}/{total} weights", name)
                if pipeline.runs_repeatedly(number):
                    found = self._collect(pipeline.all_calls(number), samplings) or found
                with _paddle.computing_on(self.weights[number].tensor):
                    self._solve(found[1])
                pipeline.open.remove(number)
                del found
        for number in pipeline.open:
            self._fall_back(self.weights[number], "the layer was not called on the data")

    def agreed_biases(self) -> list[tuple[Tensor, Tensor]]:
        """Take the first replica's masks and weights, and return each bias with its new values.

        Replicas have seen different data, so their own results would differ.
        """
        replicas = Replicas()
        for weight in (weight for weight in self.weights if replicas.has(weight.tensor)):
            update, copied = self.updates[weight], self.copies[id(weight.tensor)].detach()
            mask = nonzero(replicas.agreed(weight.tensor, update.mask.astype("float32")))
            values = replicas.agreed(weight.tensor, copied)
            if isinstance(pattern := update.pattern, KeptInputs):
                kept = update.layout.to_matrices(mask).any(axis=[0, 1]).numpy()
                pattern = KeptInputs.of(kept, pattern.parent)
            self.updates[weight] = replace(update, pattern=pattern, mask=mask, values=values)
        return [(b, replicas.agreed(b, self.copies[id(b)].detach())) for b in self.biases.values()]

    def _collect(
        self, calls: Iterable[tuple[LayerCall, LayerCall | None]], samplings: list[Sampling]
    ) -> tuple[int, Statistics] | None:
        """Return the lowest weight number among these calls, and the statistics of its inputs."""
        found = None
        for pruned, dense in calls:
            weight = self.weights[pruned.target]
            with _paddle.computing_on(weight.tensor):
                if found is None or pruned.target < found[0]:
                    fisher = self.fishers[pruned.target]
                    found = pruned.target, Statistics(weight, self.biases.get(weight), fisher)
                if pruned.target == found[0]:
                    dense_x = dense.x if dense and self.solver.follows_dense_model else None
                    owed = _owed(pruned, dense)
                    found[1].add(pruned.layer, pruned.x, dense_x, samplings[pruned.batch], owed)
        return found

    def _solve(self, statistics: Statistics) -> None:
        """Run the solver on one weight, write the result to the copy and record the mask update.

        Fall back to magnitude pruning if the statistics are unusable.
        """
        weight, update = statistics.weight, self.updates[statistics.weight]
        if reason := statistics.finish():
            return self._fall_back(weight, reason)
        solve = refit if isinstance(update.pattern, KeptInputs) else self.solver.solve
        if not (fit := statistics.solve(update.pattern, solve)):
            return self._fall_back(weight, "its statistics are singular")
        copied = self.copies[id(weight.tensor)]
        overwrite(copied, fit.values)
        if fit.bias is not None:
            overwrite(self.copies[id(statistics.bias)], fit.bias)
        self.updates[weight] = MaskUpdate(
            update.layout,
            update.pattern,
            fit.mask,
            kept_magnitude(weight.values(), fit.mask),
            copied.detach(),
            calibration=CalibrationResult(fit.error(), statistics.note()),
        )

    def _fall_back(self, weight: Weight, reason: str) -> None:
        """Prune the copy's weight with its magnitude mask, and record why it was not calibrated."""
        update = self.updates[weight] = replace(
            self.updates[weight], calibration=CalibrationResult(None, _FALLBACK + reason)
        )
        with _paddle.computing_on(weight.tensor):
            pruned = masked(widened(weight.values()), update.mask).astype(weight.tensor.dtype)
        overwrite(self.copies[id(weight.tensor)], pruned)


def _owed(pruned: LayerCall, dense: LayerCall | None) -> Tensor | None:
    """Return what the pruned model's residual lacks of the dense model's, if both are known."""
    if dense is None or dense.residual is None or pruned.residual is None:
        return None
    is_matched = dense.residual.shape == pruned.residual.shape
    return dense.residual - pruned.residual if is_matched else None
