"""Seeded random networks shrink to what their masked forms compute, in both layouts and IRs."""

import numpy as np
import paddle
import pytest
from architectures import noise
from channel_helpers import size_of, with_live_signal
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec
from program_helpers import assert_same, called, exported, served

import sparse_layers as sl


class Step(nn.Layer):
    """One random block from `channels` channels to `self.outputs`."""

    def __init__(self, generator, channels, layout):
        super().__init__()
        self.kind = str(generator.choice(list(KINDS)))
        self.layout, self.axis = layout, 1 if layout == "NCHW" else 3
        self.inputs, width = channels, int(generator.choice([8, 16, 24]))
        self.outputs = KINDS[self.kind][0](channels, width)
        self.cut = int(generator.integers(1, 4)) * channels // 4

        def convolution(inputs, outputs, kernel=1, groups=1):
            return nn.Conv2D(
                inputs, outputs, kernel, 1, kernel // 2, groups=groups, data_format=layout
            )

        self.to_width = convolution(channels, width, int(generator.choice([1, 3])))
        self.back, self.same = convolution(width, channels), convolution(channels, channels)
        self.depthwise = convolution(channels, channels, 3, channels)
        self.grouped, self.wide = (
            convolution(channels, width, 3, 4),
            convolution(channels, 4 * width),
        )
        self.norm = nn.BatchNorm2D(width, data_format=layout)
        self.group_norm = nn.GroupNorm(4, channels, data_format=layout)
        self.prelu = nn.PReLU(channels, data_format=layout)
        self.scale = self.create_parameter([channels, 1, 1] if self.axis == 1 else [channels])

    def forward(self, x):
        return KINDS[self.kind][1](self, x)


def gated(step, x):
    pooled = F.adaptive_avg_pool2d(x, 1, data_format=step.layout)
    return x * F.sigmoid(step.back(F.relu(step.to_width(pooled))))


def swapped(step, x):
    first, second = paddle.split(x, [step.cut, step.inputs - step.cut], axis=step.axis)
    return paddle.concat([F.relu(second), first], axis=step.axis)


def sliced(step, x):
    return paddle.slice(step.wide(x), [step.axis], [4], [4 + step.outputs])


def halved(step, x):
    gate, value = paddle.chunk(step.wide(x), 2, axis=step.axis)
    return F.silu(gate) * value


def spread(step, x):
    larger = F.pixel_shuffle(step.wide(x), 2, data_format=step.layout)
    return F.max_pool2d(larger, 2, data_format=step.layout)


def same(channels, width):
    return channels


# How many channels each kind gives, and what it computes.
KINDS = {
    "convolution": (lambda c, w: w, lambda s, x: F.hardswish(s.norm(s.to_width(x)))),
    "residual": (same, lambda s, x: x + s.back(F.sigmoid(s.norm(s.to_width(x))))),
    "own residual": (same, lambda s, x: x + s.same(x) * s.scale),
    "dense": (lambda c, w: c + w, lambda s, x: paddle.concat([x, s.to_width(x)], s.axis)),
    "twice": (lambda c, w: 2 * c, lambda s, x: paddle.concat([x, x.tanh()], s.axis)),
    "depthwise": (same, lambda s, x: s.prelu(s.depthwise(x))),
    "grouped": (lambda c, w: w, lambda s, x: s.grouped(x)),
    "group norm": (same, lambda s, x: s.group_norm(x)),
    "shuffle": (same, lambda s, x: F.channel_shuffle(x, 2, data_format=s.layout)),
    "softmax": (same, lambda s, x: x * F.softmax(s.same(x), axis=s.axis)),
    "mean": (same, lambda s, x: x * s.to_width(x).mean(axis=s.axis, keepdim=True).tanh()),
    "gate": (same, gated),
    "swap": (same, swapped),
    "slice": (lambda c, w: w, sliced),
    "halves": (lambda c, w: 2 * w, halved),
    "pixels": (lambda c, w: w, spread),
}


def random_network(seed, layout):
    generator = np.random.default_rng(seed)
    layers, channels = [nn.Conv2D(3, 16, 3, padding=1, data_format=layout)], 16
    for _ in range(generator.integers(2, 6)):
        layers.append(Step(generator, channels, layout))
        channels = layers[-1].outputs
    head = [nn.AdaptiveAvgPool2D(2, data_format=layout), nn.Flatten(), nn.Linear(4 * channels, 16)]
    return nn.Sequential(*layers, *head, nn.ReLU(), nn.Linear(16, 3)), generator


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("seed", range(6))
def test_a_random_network_shrinks_exactly(seed, layout, tmp_path):
    """`make test` runs this in PIR, and `make test-paddle2` in the old IR."""
    seed = 2 * seed + (layout == "NHWC")
    model, generator = random_network(seed, layout)
    order = (0, 1, 2, 3) if layout == "NCHW" else (0, 2, 3, 1)
    calls = [[noise(*shape).transpose(order).copy()] for shape in ((3, 3, 6, 6), (1, 3, 8, 12))]
    specs = [InputSpec([(None, 3, None, None)[axis] for axis in order], name="x")]
    with_live_signal(model, calls[0])
    if generator.integers(2):
        model, specs = sl.load_program(exported(model, specs, tmp_path / "source")), None
    pattern = sl.Channels(generator.choice([0.3, 0.6]), multiple=int(generator.choice([1, 4])))

    sl.sparsify(model, pattern, example=calls[0])
    small = sl.shrink(model, specs)
    sl.export(small, tmp_path / "small" / "net")

    promised = sl.report(model, calls[0])
    for layer in promised.layers:  # every channel that a mask prunes is gone
        assert not layer.inputs_kept or layer.inputs_kept[0] in (layer.shrunk_shape or layer.shape)
    assert size_of(small) < size_of(model)
    for inputs in calls:
        assert_same(called(small, inputs), expected := called(model, inputs))
        assert_same(served(tmp_path / "small", {"x": inputs[0]}), expected)
