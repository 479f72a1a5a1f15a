"""Seeded random chains of layers, with the outputs that NumPy gives for them."""

from typing import NamedTuple

import numpy as np
from helpers import conv_reference
from kernel_helpers import (
    attention_reference,
    int8_reference,
    layer_norm_reference,
    max_pool_reference,
)

from sparse_layers.deploy.kernels import packing
from sparse_layers.deploy.kernels.operators import CHAIN_INPUT, OPERAND, Link

PRODUCT, MAX_POOL, LAYER_NORM, ATTENTION = range(4)
EPSILON, SCALE = 0.01, 0.3


class Layer(NamedTuple):
    link: Link
    arrays: list  # a packed weight, a norm's weight and bias, or a mask
    output: np.ndarray


class RandomChain:
    """In int8 it holds only what NumPy gives to the last bit."""

    def __init__(self, rng, is_tokens, is_int8, side=24):
        self.rng, self.is_int8, self.layers = rng, is_int8, []
        sizes = rng.integers(1, [4, side + 1, side + 1])
        self.x = (
            self.normal(sizes[0], 3 * sizes[1], 8)
            if is_tokens
            else self.normal(sizes[0], 5, *sizes[1:])
        )
        parts = [self.linear] * 3 if is_tokens else [self.convolution] * 3 + [self.pool]
        if not is_int8:
            parts += [self.norm, self.attention] if is_tokens else [self.depthwise] * 3
        for _ in range(rng.integers(2, 11)):
            # Mostly the last value, and else an earlier one, as in a shortcut.
            back = rng.choice([1, 1, 1, 1, 2, 3])
            parts[rng.integers(len(parts))](max(CHAIN_INPUT, len(self.layers) - back))

    @property
    def y(self):
        return self.layers[-1].output.astype("float32")

    def value(self, index):
        return self.x if index == CHAIN_INPUT else self.layers[index].output

    def normal(self, *shape):
        return self.rng.normal(size=shape).astype("float32")

    def weight(self, *shape):
        kept = self.rng.random(shape[:2])[:, np.arange(shape[1]) // 4] < self.rng.choice([0.5, 1])
        kept[:, 0] = True
        return self.normal(*shape) * kept[..., None, None] / np.float32(np.prod(shape[1:]) ** 0.5)

    def add_product(self, link, weight, groups, y):
        matrices = weight.reshape(groups, -1, weight.shape[1], weight[0, 0].size)
        pack = packing.pack_int8 if self.is_int8 else packing.pack
        pack = packing.pack_depthwise if groups > 1 else pack
        packed = pack(matrices.transpose(0, 3, 1, 2).reshape(-1, *matrices.shape[1:3]), groups)
        alike = [i for i in range(CHAIN_INPUT, len(self.layers)) if self.value(i).shape == y.shape]
        if alike and self.rng.random() < 0.7:
            link = link._replace(second=int(self.rng.choice(alike[-2:])), steps="residual")
            y = y + self.value(link.second)
        self.layers.append(Layer(link, [packed], y))

    def multiply(self, x, weight, *window):
        return (int8_reference if self.is_int8 else conv_reference)(x, weight, *window)

    def linear(self, source, outputs=None):
        x, outputs = self.value(source), outputs or int(self.rng.choice([8, 8, 12, 70, 260]))
        weight = self.weight(outputs, x.shape[2], 1, 1)
        y = self.multiply(x.reshape(-1, x.shape[2], 1, 1), weight, (1, 1), [(0, 0)] * 2, (1, 1), 1)
        link = Link(PRODUCT, source, OPERAND, OPERAND, x.shape[2], outputs)
        self.add_product(link, weight, 1, y.reshape(*x.shape[:2], outputs))

    def norm(self, source):
        arrays = list(self.normal(2, self.value(source).shape[2]))
        y = layer_norm_reference(self.value(source), *arrays, EPSILON)
        self.layers.append(Layer(Link(LAYER_NORM, source), arrays, y))

    def attention(self, source):
        heads, (batch, tokens, _) = int(self.rng.choice([1, 4])), self.x.shape
        for width in (8, 8, int(self.rng.choice([8, 64]))):
            self.linear(source, width)
        indices = range(len(self.layers) - 3, len(self.layers))
        split = [self.value(i).reshape(batch, tokens, heads, -1).swapaxes(1, 2) for i in indices]
        shape = np.where(self.rng.random(4) < 0.5, 1, [batch, heads, tokens, tokens])
        masks = [self.normal(*shape)] * self.rng.integers(2)
        y = attention_reference(*split, sum(masks), SCALE).swapaxes(1, 2).reshape(batch, tokens, -1)
        link = Link(ATTENTION, *indices, heads, y.shape[2], steps="mask" * len(masks))
        self.layers.append(Layer(link, masks, y))

    def window(self, kernels):
        """Return a size that fits any image, a stride, the padding, and the operator's numbers."""
        kernel, stride = int(self.rng.choice(kernels)), self.rng.choice([1, 1, 1, 2], 2).tolist()
        padding = [(kernel // 2, kernel // 2)] * 2
        return kernel, stride, padding, [n for s in stride for n in (kernel, s, 1, *padding[0])]

    def convolution(self, source, groups=1):
        x = self.value(source)
        kernel, stride, padding, numbers = self.window([3, 3, 5, 7] if groups > 1 else [1, 1, 3])
        outputs = groups if groups > 1 else int(self.rng.choice([5, 5, 18, 40]))
        weight = self.weight(outputs, x.shape[1] // groups, kernel, kernel)
        link = Link(PRODUCT, source, OPERAND, OPERAND, x.shape[1], outputs, numbers)
        y = self.multiply(x, weight, stride, padding, (1, 1), groups)
        self.add_product(link, weight, groups, y)

    def depthwise(self, source):
        self.convolution(source, self.value(source).shape[1])

    def pool(self, source):
        kernel, stride, padding, numbers = self.window([3])
        y = max_pool_reference(self.value(source), (kernel, kernel), stride, padding)
        self.layers.append(Layer(Link(MAX_POOL, source, window=numbers), [], y))
