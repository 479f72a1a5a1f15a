"""Solving each weight of a copy of the model in turn. The model itself is only read."""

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
from ..model.copies import forbid_calls, inference_copy
from ..model.layer_types import is_embedding, layouts_of
from ..model.weights import Weight, list_layers, list_weights
from .batches import read_batches
from .moments import Moments
from .pipeline import LayerCall, SequentialPipeline
from .progress import Progress
from .samples import can_sample, groups_of, is_plain, samples

_FALLBACK = "pruned by magnitude: "
_DEAD = 1e-10  # of the mean energy of an input


def calibrate(
    model: nn.Layer, updates: dict[Weight, MaskUpdate], solver: Solver, data: Any
) -> list[tuple[Tensor, Tensor]]:
    """Replace choices that were made by magnitude, and return any biases with their new values.

    Raises:
        ValueError: If the data is not finite, or the model fails on it.
    """
    batches = read_batches(data, model)
    calibration = _Calibration(model, updates, solver)
    if calibration.layers:
        with forbid_calls(model):
            calibration.run(batches)
    return calibration.agreed_biases()


class _Calibration:
    def __init__(self, model: nn.Layer, updates: dict[Weight, MaskUpdate], solver: Solver) -> None:
        self.updates, self.solver, self.copy = updates, solver, inference_copy(model)
        self.copies = dict(zip(map(id, model.parameters()), self.copy.parameters()))
        layers = {named.layer for named in list_layers(model)}
        holders = Counter(id(p) for each in layers for p in _paddle.own_parameters(each).values())
        order = {key: index for index, key in enumerate(self.copies)}
        self.weights = sorted(updates, key=lambda weight: order[id(weight.tensor)])
        self.biases = {w: b for w in self.weights if (b := self._own_bias(w, holders)) is not None}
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
                number, moments = self._gather(pipeline.next_calls())
                if number is None:
                    break
                progress.show(total - len(pipeline.open), self.weights[number].main_use.owner.name)
                if pipeline.runs_repeatedly(number):
                    _, moments = self._gather(pipeline.all_calls(number))
                with _paddle.computing_on(self.weights[number].tensor):
                    self._solve(self.weights[number], moments)
                pipeline.open.remove(number)
                del moments
        for number in pipeline.open:
            self._fall_back(self.weights[number], "the layer was not called on the data")

    def agreed_biases(self) -> list[tuple[Tensor, Tensor]]:
        """Replicas have seen different data, so all take the first one's results."""
        replicas = Replicas()
        for weight in (weight for weight in self.weights if replicas.has(weight.tensor)):
            update, copied = self.updates[weight], self.copies[id(weight.tensor)].detach()
            mask = nonzero(replicas.agreed(weight.tensor, update.mask.astype("float32")))
            values = replicas.agreed(weight.tensor, copied)
            self.updates[weight] = replace(update, mask=mask, values=values)
        return [(b, replicas.agreed(b, self.copies[id(b)].detach())) for b in self.biases.values()]

    def _own_bias(self, weight: Weight, holders: Counter[int]) -> Tensor | None:
        """The bias that may be refitted with this weight, if there is one."""
        layer, *others = dict.fromkeys(use.owner.layer for use in weight.uses)
        bias = _paddle.own_parameters(layer).get("bias")
        if bias is None or others or not (self.solver.follows_dense_model and is_plain(layer)):
            return None
        return bias if holders[id(bias)] == 1 else None

    def _gather(
        self, calls: Iterable[tuple[LayerCall, LayerCall | None]]
    ) -> tuple[int | None, Moments | None]:
        """The first weight among these calls, and its moments unless its inputs cannot be read."""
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
                other = dense.x if dense and self.solver.follows_dense_model else None
                matched = other is not None and other.shape == pruned.x.shape
                dense_pieces = samples(pruned.layer, other) if matched else iter(())
                for piece in samples(pruned.layer, pruned.x):
                    moments.add(piece, next(dense_pieces, None))
        return number, moments

    def _matrices(self, weight: Weight) -> Tensor:
        stack = self.updates[weight].layout.to_matrices(widened(weight.values().detach()))
        return to_columns(stack, self._taps(weight)).contiguous()

    def _taps(self, weight: Weight) -> int:
        return self.updates[weight].layout.stack[0] // groups_of(weight.main_use.owner.layer)

    def _solve(self, weight: Weight, moments: Moments | None) -> None:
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
        share = kept_magnitude(weight.values(), mask)
        self.updates[weight] = MaskUpdate(
            update.layout, update.pattern, mask, share, copied.detach(), calibration=calibration
        )

    def _fall_back(self, weight: Weight, reason: str) -> None:
        update = self.updates[weight] = replace(
            self.updates[weight], calibration=CalibrationResult(None, _FALLBACK + reason)
        )
        with _paddle.computing_on(weight.tensor):
            pruned = masked(widened(weight.values()), update.mask).astype(weight.tensor.dtype)
        _write(self.copies[id(weight.tensor)], pruned)


def _write(tensor: Tensor, values: Tensor) -> None:
    paddle.assign(values.detach(), _paddle.alias(tensor))


def _why_unobservable(weight: Weight) -> str | None:
    uses = [use for use in weight.uses if use.layout]
    if not uses or any(is_embedding(use.owner.layer) for use in uses):
        return "the layer does not multiply its input by it"
    if any(len(layouts_of(use.owner.layer)) > 1 for use in uses):
        return "the layer has several weights, and which input meets each is unknown"
    if len({use.layout for use in uses}) > 1:
        return "shared by layers that reduce over different axes"
    return None


def _note(weight: Weight, problem: Problem, moments: Moments) -> str | None:
    energies, notes = problem.energies(), []
    if dead := count(energies <= _DEAD * energies.mean()):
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
