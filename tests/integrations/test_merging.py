"""Merging parallel branches, on blocks like those of the toolkits."""

import numpy as np
import paddle
import pytest
from helpers import values
from paddle import nn

from sparse_layers.integrations.merging import MergedModel


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Conv2D(4, 4, 3, padding=1), nn.Conv2D(4, 4, 1)
        self.merged = None

    def forward(self, x):
        return self.merged(x) if self.merged else self.wide(x) + self.narrow(x)

    def rep(self):
        self.merged = nn.Conv2D(4, 4, 3, padding=1)
        narrow = np.pad(values(self.narrow.weight), [(0, 0), (0, 0), (1, 1), (1, 1)])
        self.merged.weight.set_value(values(self.wide.weight) + narrow)


def test_checkpoints_with_and_without_branches_load_into_a_merged_model():
    trained, x = nn.Sequential(Block()), paddle.randn([1, 4, 6, 6])
    first, second = nn.Sequential(Block()), nn.Sequential(Block())

    for source, target in ((trained, first), (first, second)):
        state = source.state_dict()
        MergedModel(target).load(state, lambda model, state=state: model.set_state_dict(state))

    np.testing.assert_allclose(values(second(x)), values(trained(x)), atol=1e-5)
    assert list(second.state_dict()) == ["0.merged.weight", "0.merged.bias"]


def test_a_frozen_block_stays_frozen():
    model = Block()
    for parameter in model.parameters():
        parameter.trainable = False

    MergedModel(model)

    assert [parameter.trainable for parameter in model.parameters()] == [False, False]


def test_a_merge_that_changes_the_outputs_is_refused():
    class Gated(Block):
        def forward(self, x):
            return super().forward(x) * (1 if self.merged else 0.5)

    with pytest.raises(ValueError, match=r"rep\(\) changes the outputs of Gated"):
        MergedModel(Gated())
