"""Merging a model's parallel branches before it is pruned, as the toolkits' exporters do after."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress

import numpy as np
import paddle
from paddle import Tensor, nn

from .. import _paddle
from .._utils.copying import deep_copy
from .._utils.tables import listed
from ..model.branches import has_branches, merging_method
from ..model.weights import NamedLayer, list_layers

_TOLERANCE = 0.02  # of the outputs' norm; a GPU's TF32 convolutions are within 0.001


class MergedModel:
    """A model whose blocks are merged in place, and which still loads checkpoints with branches.

    Raises:
        ValueError: If a block's own merging method changes the block's outputs.
    """

    def __init__(self, model: nn.Layer) -> None:
        self._model, blocks = model, _blocks_of(model)
        self._unmerged = deep_copy(model) if blocks else None
        before = set(model.state_dict())
        self._untrained = _merge(model)
        after = set(model.state_dict())
        self._added, self._removed = after - before, before - after

    def load(self, keys: Collection[str], load: Callable[[nn.Layer], object]) -> None:
        """Load a checkpoint with these keys, through the toolkit's function `load`."""
        if self._unmerged is None or self._is_merged(keys):
            load(self._model)
            self._untrained = []
            return
        # An optimizer's state is stored under generated names, so this must not use any up.
        with paddle.utils.unique_name.guard("merged_"):
            source = deep_copy(self._unmerged)
            load(source)
            self._untrained = _merge(source)
        own = self._model.state_dict(use_hook=False)
        state = {key: value.astype(own[key].dtype) for key, value in source.state_dict().items()}
        self._model.set_state_dict(state)

    def check_resumable(self, keys: Collection[str], setting: str) -> None:
        """Raise ValueError for a checkpoint with branches, which belongs under `setting`."""
        if not self._is_merged(keys):
            raise ValueError(
                "this checkpoint has parallel branches, so it is from a dense run, which a sparse "
                f"one cannot resume; give it as {setting}"
            )

    def _is_merged(self, keys: Collection[str]) -> bool:
        return self._added.issubset(keys) and self._removed.isdisjoint(keys)

    def check_trained(self) -> None:
        """Raise ValueError for blocks that were merged before they had learnt anything."""
        if self._untrained:
            raise ValueError(
                "these blocks have no trained weights, and would learn less well with their "
                "branches merged; train the dense model first, and start from its checkpoint:"
                + listed(self._untrained)
            )


def _blocks_of(model: nn.Layer) -> list[NamedLayer]:
    """Return the innermost layers that can merge branches, and have not yet."""
    found = {named.layer: named for named in list_layers(model) if merging_method(named.layer)}
    containers = {outer.layer for named in found.values() for outer in named.ancestry()[1:]}
    return [n for layer, n in found.items() if layer not in containers and has_branches(layer)]


def _merge(model: nn.Layer) -> list[str]:
    """Merge every block, and return the names of those whose batch norms had seen no data."""
    blocks = _blocks_of(model)
    untrained = [str(named) for named in blocks if _is_untrained(named.layer)]
    for named in blocks:
        _merge_block(named)
    return untrained


def _is_untrained(block: nn.Layer) -> bool:
    means = [own for name, own in block.named_parameters() if name.endswith("._mean")]
    return bool(means) and not any(own.numpy().any() for own in means)


def _merge_block(named: NamedLayer) -> None:
    block, method = named.layer, merging_method(named.layer)
    assert method is not None
    was_training, was_frozen = block.training, all(p.stop_gradient for p in block.parameters())
    block.eval()
    x, expected = _example_for(named)
    getattr(block, method)()
    # The exporter calls it again, when the branches are gone.
    vars(block)[method] = _already_merged
    with paddle.no_grad():
        error = float((block(x) - expected).norm())
    if error > _TOLERANCE * float(expected.norm()):
        raise ValueError(
            f"{method}() changes the outputs of {named}, so the toolkit would export a wrong "
            "model; correct that method before you prune"
        )
    _remove_unused(block, x)
    for parameter in block.parameters() if was_frozen else ():
        parameter.trainable = False
    if was_training:
        block.train()


def _already_merged() -> None:
    """Stands in for the merging method of a block that is merged."""


def _example_for(named: NamedLayer) -> tuple[Tensor, Tensor]:
    """Return an image that a block accepts, and the block's outputs for it."""
    convolutions = (own for own in named.layer.sublayers() if isinstance(own, nn.Conv2D))
    for channels in dict.fromkeys(c.weight.shape[1] * _paddle.conv_groups(c) for c in convolutions):
        image = np.random.default_rng(0).standard_normal((2, channels, 8, 8), "float32")
        with suppress(ValueError), paddle.no_grad():
            x = paddle.to_tensor(image)
            return x, named.layer(x)
    raise ValueError(f"{named} has branches to merge, but does not take a batch of NCHW images")


def _remove_unused(block: nn.Layer, x: Tensor) -> None:
    """Remove the branches that no longer take part. `DataParallel` would wait for them."""
    probe = deep_copy(block)
    names, parameters = zip(*probe.named_parameters())
    for name, parameter in zip(names, parameters):
        parameter.stop_gradient = name.endswith(("._mean", "._variance"))
    with paddle.enable_grad():
        probe(x).sum().backward()
    used = {name.partition(".")[0] for name, own in zip(names, parameters) if own.grad is not None}
    for member in {name.partition(".")[0] for name in names} - used:
        setattr(block, member, None)
