"""One weight's input statistics, and solving for it from them at any pattern."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from paddle import Tensor, nn

from .. import _paddle
from .._utils.progress import Clock
from .._utils.tensors import count, is_finite, nonzero, widened
from ..data.batches import Batch
from ..data.examples import tensors_in
from ..evaluation.running import call
from ..methods.problem import Fisher, Problem, Solution, to_columns, to_stack
from ..model.existing import why_not_sparse
from ..model.interception import intercepting
from ..model.layer_types import is_embedding, layouts_of
from ..model.selectors import selector_for
from ..model.weights import Weight, list_layers
from ..patterns import Pattern
from .moments import Moments
from .samples import (
    Sampling,
    can_sample,
    groups_of,
    is_plain,
    output_samples,
    samples,
    samplings_for,
)

_DEAD_ENERGY = 1e-10  # an input is dead at or below this share of the mean energy


class Fit(NamedTuple):
    """A pruned weight and its mask in stored order, its new bias, and what finds its error."""

    mask: Tensor
    values: Tensor
    bias: Tensor | None
    error: Callable[[], float]


class Statistics:
    """The moments of a weight's inputs. Call `add` for each batch, then `finish`, then `solve`.

    Attributes:
        bias: The bias that is refitted with the weight, or None.
        fisher: How the layer's errors are weighed, or None for all alike.
    """

    def __init__(self, weight: Weight, bias: Tensor | None, fisher: Fisher | None) -> None:
        assert weight.main_use.layout is not None
        self.weight, self.bias, self._layout = weight, bias, weight.main_use.layout
        self.fisher = fisher
        self._taps = self._layout.stack[0] // groups_of(weight.main_use.owner.layer)
        self._moments, self._fits_inputs = Moments(self._matrices(weight.values())), True

    def add(
        self,
        layer: nn.Layer,
        x: Tensor | None,
        dense: Tensor | None,
        sampling: Sampling,
        owed: Tensor | None = None,
    ) -> None:
        """Add an input of the weight's `layer`, with the dense model's input there if known.

        Args:
            owed: What the layer's outputs must also make up for, in their shape.
        """
        if x is None or not can_sample(layer, x):
            self._fits_inputs = False
        elif self._fits_inputs:
            is_matched = dense is not None and dense.shape == x.shape
            dense_pieces = samples(layer, dense, sampling) if is_matched else iter(())
            columns = self._moments.weight.shape[2]
            owed_pieces = (
                iter(()) if owed is None else output_samples(layer, owed, sampling, columns)
            )
            for piece in samples(layer, x, sampling):
                self._moments.add(piece, next(dense_pieces, None), next(owed_pieces, None))

    def finish(self) -> str | None:
        """End the collection, and return why the statistics are unusable, or None.

        Raises:
            ValueError: If they are not finite.
        """
        if not self._fits_inputs:
            return "the layer's input does not fit the reduction axis"
        if self._moments.count < 2:
            return "the layer saw fewer than two samples"
        self._moments.finish()
        if not self._moments.are_finite():
            owner = self.weight.main_use.owner
            raise ValueError(f"the data gives NaN or infinity at the input of {owner}")
        return None if float(self._energies().max()) > 0 else "the layer's inputs are all dead"

    def problem(self, pattern: Pattern) -> Problem:
        """Return the task of pruning the weight, with its present values, to `pattern`."""
        self._moments.weight = self._matrices(self.weight.values())
        plain = self._moments.problem(pattern, self._taps, centred=self.bias is not None)
        support = nonzero(plain.weight)
        return replace(
            plain, fisher=self.fisher, support=None if why_not_sparse(support) else support
        )

    def solve(self, pattern: Pattern, solver: Callable[[Problem], Solution]) -> Fit | None:
        """Return the weight pruned to `pattern`, or None if the statistics are singular."""
        return self.fit_of(solver(self.problem(pattern)))

    def fit_of(self, solution: Solution) -> Fit | None:
        """Return a solution of the last `problem` in stored form, or None if it is not finite."""
        mask, values = (self._layout.to_stored(to_stack(part, self._taps)) for part in solution)
        values, bias = values.astype(self.weight.tensor.dtype), self.bias
        if not is_finite(values):
            return None
        if bias is not None:
            shift = self._moments.shortfall(solution.weight).reshape(bias.shape)
            bias = (widened(bias.detach()) + shift).astype(bias.dtype)
        error = partial(self._moments.error, solution.weight, bias is not None)
        return Fit(mask, values, bias, error)

    def note(self) -> str | None:
        """Return the report's note on problems with these statistics, or None."""
        energies, seen, notes = self._energies(), self._moments.count, []
        if dead := count(energies <= _DEAD_ENERGY * energies.mean()):
            notes.append(f"dead inputs: {dead}")
        if seen <= energies.shape[2]:
            notes.append(f"singular statistics: {seen} samples of {energies.shape[2]} inputs")
        if self._moments.is_mismatched:
            notes.append("its inputs no longer match the dense model's, so it was fitted by itself")
        if not is_plain(self.weight.main_use.owner.layer):
            notes.append("assumed to multiply its first argument")
        return "; ".join(notes) or None

    def _energies(self) -> Tensor:
        return self._moments.energies(centred=self.bias is not None)

    def _matrices(self, values: Tensor) -> Tensor:
        """Return the weight's values as `[groups, outputs, columns]`."""
        stack = self._layout.to_matrices(widened(values.detach()))
        return to_columns(stack, self._taps).contiguous()


def collect_statistics(
    model: nn.Layer,
    weights: list[Weight],
    fishers: Mapping[str, Fisher],
    batches: Sequence[Batch],
    clock: Clock,
) -> tuple[dict[Weight, Statistics], dict[Weight, str]]:
    """Return each weight's statistics, from one pass, or the reason why it has none."""
    reasons = {weight: reason for weight in weights if (reason := why_unobservable(weight))}
    biases = refittable_biases(model, weights)
    found = {
        weight: Statistics(weight, biases.get(weight), fishers.get(selector_for(weight)))
        for weight in weights
        if weight not in reasons
    }
    by_layer = {use.owner.layer: found[w] for w in found for use in w.uses if use.layout}

    def observe(layer: nn.Layer, args: Any, kwargs: Any, forward: Callable[[], Any]) -> Any:
        by_layer[layer].add(layer, next(tensors_in([args, kwargs]), None), None, sampling)
        return forward()

    with intercepting(by_layer, observe):
        for batch, sampling in zip(batches, samplings_for(batches)):
            clock.tick(sampling.seed / len(batches), "collecting statistics")
            call(model, batch.inputs)
    reasons |= {weight: reason for weight in found if (reason := found[weight].finish())}
    return {weight: found[weight] for weight in found if weight not in reasons}, reasons


def why_unobservable(weight: Weight) -> str | None:
    """Return why the inputs that the weight multiplies cannot be observed, or None."""
    uses = [use for use in weight.uses if use.layout]
    if not uses or any(is_embedding(use.owner.layer) for use in uses):
        return "the layer does not multiply its input by it"
    if any(len(layouts_of(use.owner.layer)) > 1 for use in uses):
        return "the layer has several weights, and which input meets each is unknown"
    if len({use.layout for use in uses}) > 1:
        return "shared by layers that reduce over different axes"
    return None


def refittable_biases(model: nn.Layer, weights: list[Weight]) -> dict[Weight, Tensor]:
    """Return the bias that is added to each weight's product, unless either is shared."""
    layers = {named.layer for named in list_layers(model)}
    owners = Counter(id(p) for layer in layers for p in _paddle.own_parameters(layer).values())
    biases = {}
    for weight in weights:
        layer, *others = dict.fromkeys(use.owner.layer for use in weight.uses)
        bias = _paddle.own_parameters(layer).get("bias")
        if bias is not None and not others and is_plain(layer) and owners[id(bias)] == 1:
            biases[weight] = bias
    return biases
