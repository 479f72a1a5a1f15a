"""Solving for each weight in turn, on a copy of the model. The original is only read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from typing import Any

import paddle
from paddle import Tensor, nn

from .. import _paddle
from .._utils.tensors import count, exceeds, is_finite, nonzero, widened
from ..masks.distributed import Replicas
from ..masks.update import CalibrationResult, MaskUpdate, kept_magnitude
from ..methods.problem import Problem, Solver, masked, to_columns, to_stack
from ..model.copies import inference_copy
from ..model.layer_types import is_embedding, layouts_of
from ..model.weights import Weight, list_layers, list_weights
from .batches import read_batches
from .moments import Moments
from .pipeline import LayerCall, SequentialPipeline
from .progress import Progress
from .samples import can_sample, groups_of, is_plain, samples

_FALLBACK = "pruned by magnitude: "
_DEAD_ENERGY = 1e-10  # an input is dead at or below this share of the mean energy


def calibrate(
    model: nn.Layer, updates: dict[Weight, MaskUpdate], solver: Solver, data: Any
) -> list[tuple[Tensor, Tensor]]:
    """Replace the magnitude-based mask updates in `updates` with calibrated ones.

    Returns:
        Each bias that may be refitted, paired with its new values.

    Raises:
        ValueError: If the data is not finite, or the model fails on it.
    """
    batches = read_batches(data, model)
    # Under TF32, rounding leaves the Hessians without a Cholesky factor.
    with inference_copy(model) as copied, _paddle.without_tf32():
        calibration = _Calibration(model, copied, updates, solver)
        if calibration.layers:
            calibration.run(batches)
    return calibration.agreed_biases()


class _Calibration:
    """The state of one calibration: a copy of the model, and the weights to solve for.

    A weight's number is its index in `weights`. `layers` maps the copy's layers to those numbers,
    except for weights that already fit their masks or whose inputs cannot be observed.
    """

    def __init__(
        self, model: nn.Layer, copy: nn.Layer, updates: dict[Weight, MaskUpdate], solver: Solver
    ) -> None:
        self.updates, self.solver, self.copy = updates, solver, copy
        self.copies = dict(zip(map(id, model.parameters()), self.copy.parameters()))
        layers = {named.layer for named in list_layers(model)}
        owner_counts = Counter(
            id(p) for each in layers for p in _paddle.own_parameters(each).values()
        )
        order = {key: index for index, key in enumerate(self.copies)}
        self.weights = sorted(updates, key=lambda weight: order[id(weight.tensor)])
        self.biases = {
            w: b for w in self.weights if (b := self._refittable_bias(w, owner_counts)) is not None
        }
        copy_of = {id(w.tensor): w for w in list_weights(list_layers(self.copy))}
        self.layers: dict[nn.Layer, int] = {}
        for number, weight in enumerate(self.weights):
            copied = copy_of[id(self.copies[id(weight.tensor)])]
            _write(copied.tensor, weight.values())
            with _paddle.computing_on(weight.tensor):
                fits = not exceeds(nonzero(weight.values()), updates[weight].mask)
            users = [use.owner.layer for use in copied.uses if use.layout]
            if fits:
                updates[weight] = replace(updates[weight], calibration=CalibrationResult(0.0, None))
            elif reason := _why_unobservable(copied):
                self._fall_back(weight, reason)
            else:
                self.layers |= dict.fromkeys(users, number)

    def run(self, batches: list[Any]) -> None:
        """Run the batches through the copy, and solve for each weight when its layer is reached."""
        originals = [(w.tensor, w.values()) for w in self.weights]
        originals += [(bias, bias) for bias in self.biases.values()]
        dense = {
            id(self.copies[id(t)]): _paddle.as_buffer(values, "dense") for t, values in originals
        }
        pipeline = SequentialPipeline(
            self.copy, self.layers, dense if self.solver.follows_dense_model else None, batches
        )
        total = len(pipeline.open)
        with closing(pipeline), closing(Progress(total)) as progress:
            while pipeline.open:
                number, moments = self._collect_moments(pipeline.next_calls())
                if number is None:
                    break
                progress.show(total - len(pipeline.open), self.weights[number].main_use.owner.name)
                if pipeline.runs_repeatedly(number):
                    _, moments = self._collect_moments(pipeline.all_calls(number))
                with _paddle.computing_on(self.weights[number].tensor):
                    self._solve(self.weights[number], moments)
                pipeline.open.remove(number)
                del moments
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
            self.updates[weight] = replace(update, mask=mask, values=values)
        return [(b, replicas.agreed(b, self.copies[id(b)].detach())) for b in self.biases.values()]

    def _refittable_bias(self, weight: Weight, owner_counts: Counter[int]) -> Tensor | None:
        """Return the bias that may be refitted with this weight, or None.

        Neither may be shared with another layer. `owner_counts` counts each parameter's owners, by
        id.
        """
        layer, *others = dict.fromkeys(use.owner.layer for use in weight.uses)
        bias = _paddle.own_parameters(layer).get("bias")
        if bias is None or others or not (self.solver.follows_dense_model and is_plain(layer)):
            return None
        return bias if owner_counts[id(bias)] == 1 else None

    def _collect_moments(
        self, calls: Iterable[tuple[LayerCall, LayerCall | None]]
    ) -> tuple[int | None, Moments | None]:
        """Return the lowest weight number among these calls, and the moments of its inputs.

        The moments are None if the inputs cannot be sampled. Both are None if there are no calls.
        """
        number, moments = None, None
        for pruned, dense in calls:
            weight = self.weights[pruned.target]
            with _paddle.computing_on(weight.tensor):
                if number is None or pruned.target < number:
                    number, moments = pruned.target, Moments(self._matrices(weight))
                if pruned.target != number or moments is None:
                    continue
                if pruned.x is None or not can_sample(pruned.layer, pruned.x):
                    moments = None
                    continue
                dense_input = dense.x if dense and self.solver.follows_dense_model else None
                matched = dense_input is not None and dense_input.shape == pruned.x.shape
                dense_pieces = samples(pruned.layer, dense_input) if matched else iter(())
                for piece in samples(pruned.layer, pruned.x):
                    moments.add(piece, next(dense_pieces, None))
        return number, moments

    def _matrices(self, weight: Weight) -> Tensor:
        """Return the weight's values as `[groups, outputs, columns]`."""
        stack = self.updates[weight].layout.to_matrices(widened(weight.values().detach()))
        return to_columns(stack, self._taps(weight)).contiguous()

    def _taps(self, weight: Weight) -> int:
        """Return the number of kernel positions of the weight; 1 for a Linear."""
        return self.updates[weight].layout.stack[0] // groups_of(weight.main_use.owner.layer)

    def _solve(self, weight: Weight, moments: Moments | None) -> None:
        """Run the solver on one weight, write the result to the copy and record the mask update.

        Fall back to magnitude pruning if the moments are missing or unusable.
        """
        if moments is None:
            return self._fall_back(weight, "the layer's input does not fit the reduction axis")
        if moments.count < 2:
            return self._fall_back(weight, "the layer saw fewer than two samples")
        moments.finish()
        if not moments.are_finite():
            raise ValueError(
                f"the data gives NaN or infinity at the input of {weight.main_use.owner}"
            )
        update, bias, taps = self.updates[weight], self.biases.get(weight), self._taps(weight)
        problem = moments.problem(update.pattern, taps, centred=bias is not None)
        if not float(problem.energies().max()) > 0:
            return self._fall_back(weight, "the layer's inputs are all dead")
        solution = self.solver.solve(problem)
        mask, values = (update.layout.to_stored(to_stack(part, taps)) for part in solution)
        values = values.astype(weight.tensor.dtype)
        if not is_finite(values):
            return self._fall_back(weight, "its statistics are singular")
        copied = self.copies[id(weight.tensor)]
        _write(copied, values)
        if bias is not None:
            shifted = widened(bias) + moments.shortfall(solution.weight).reshape(bias.shape)
            _write(self.copies[id(bias)], shifted.astype(bias.dtype))
        calibration = CalibrationResult(
            moments.error(solution.weight, with_bias=bias is not None),
            _note(weight, problem, moments),
        )
        kept_share = kept_magnitude(weight.values(), mask)
        self.updates[weight] = MaskUpdate(
            update.layout,
            update.pattern,
            mask,
            kept_share,
            copied.detach(),
            calibration=calibration,
        )

    def _fall_back(self, weight: Weight, reason: str) -> None:
        """Prune the copy's weight with its magnitude mask, and record why it was not calibrated."""
        update = self.updates[weight] = replace(
            self.updates[weight], calibration=CalibrationResult(None, _FALLBACK + reason)
        )
        with _paddle.computing_on(weight.tensor):
            pruned = masked(widened(weight.values()), update.mask).astype(weight.tensor.dtype)
        _write(self.copies[id(weight.tensor)], pruned)


def _write(tensor: Tensor, values: Tensor) -> None:
    """Overwrite `tensor` with `values` in place, outside autograd."""
    paddle.assign(values.detach(), _paddle.alias(tensor))


def _why_unobservable(weight: Weight) -> str | None:
    """Return why the inputs that the weight multiplies cannot be observed, or None."""
    uses = [use for use in weight.uses if use.layout]
    if not uses or any(is_embedding(use.owner.layer) for use in uses):
        return "the layer does not multiply its input by it"
    if any(len(layouts_of(use.owner.layer)) > 1 for use in uses):
        return "the layer has several weights, and which input meets each is unknown"
    if len({use.layout for use in uses}) > 1:
        return "shared by layers that reduce over different axes"
    return None


def _note(weight: Weight, problem: Problem, moments: Moments) -> str | None:
    """Return the report's note on problems met in calibrating this weight, or None."""
    energies, notes = problem.energies(), []
    if dead := count(energies <= _DEAD_ENERGY * energies.mean()):
        notes.append(f"dead inputs: {dead}")
    if problem.samples <= energies.shape[2]:
        notes.append(
            f"singular statistics: {problem.samples} samples of {energies.shape[2]} inputs"
        )
    if moments.is_mismatched:
        notes.append("its inputs no longer match the dense model's, so it was fitted by itself")
    if not is_plain(weight.main_use.owner.layer):
        notes.append("assumed to multiply its first argument")
    return "; ".join(notes) or None
