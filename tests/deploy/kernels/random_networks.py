"""Seeded random networks, in either layout, from the parts that real ones have."""

import numpy as np
import paddle
from kernel_helpers import with_lifelike_norms
from paddle import nn
from paddle.nn import functional as F

ACTIVATIONS = [nn.ReLU, nn.ReLU6, nn.Hardswish, nn.Hardsigmoid, nn.Silu, nn.LeakyReLU, nn.ELU]
# Paddle 3 cannot trace these into a .pdmodel.
ONLY_IN_OWN_FORMAT = [nn.GELU, nn.Sigmoid, nn.Softplus, nn.Tanh]


class OwnConv(nn.Conv2D):
    """Stays dense, since it has a forward of its own."""

    def forward(self, x):
        return nn.Conv2D.forward(self, x)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + self[1](self[0](x))


class Excitation(nn.Layer):
    def __init__(self, width, layout):
        super().__init__()
        self.pool = nn.AdaptiveAvgPool2D(1, layout)
        self.conv = nn.Conv2D(width, width, 1, data_format=layout)

    def forward(self, x):
        return x * F.hardsigmoid(self.conv(self.pool(x)))


class Joined(nn.Layer):
    def __init__(self, width, layout):
        super().__init__()
        self.axis, self.side = layout.index("C"), nn.Conv2D(width, 8, 1, data_format=layout)
        self.mix = nn.Conv2D(width + 8, width, 1, data_format=layout)

    def forward(self, x):
        return self.mix(paddle.concat([x, self.side(x)], self.axis))


class Tokens(nn.Layer):
    def __init__(self, layout):
        super().__init__()
        self.layout = layout

    def forward(self, x):
        return x.flatten(1, 2) if self.layout == "NHWC" else x.flatten(2).transpose([0, 2, 1])


class Attention(nn.Layer):
    def __init__(self, width, heads):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.norm, self.heads, self.width = nn.LayerNorm(width), heads, width

    def split(self, x):
        return x.reshape([0, 0, self.heads, self.width // self.heads]).transpose([0, 2, 1, 3])

    def forward(self, x):
        q, k, v = self.split(self.q(x)), self.split(self.k(x)), self.split(self.v(x))
        mixed = paddle.matmul(F.softmax(paddle.matmul(q, k, transpose_y=True) * 0.3), v)
        return self.norm(x + self.out(mixed.transpose([0, 2, 1, 3]).reshape([0, 0, self.width])))


def random_network(seed, own_format=True):
    """Return a model, its input's shape with some sizes open, and two inputs of that shape."""
    rng = np.random.default_rng(seed)
    paddle.seed(seed)
    np.random.seed(seed)
    layout, width = ("NCHW", "NHWC")[seed % 2], int(rng.choice([8, 16]))
    activations = ACTIVATIONS + ONLY_IN_OWN_FORMAT * own_format
    on = {"data_format": layout}

    def pick(options):
        return options[rng.integers(len(options))]

    def conv(cls=nn.Conv2D, groups=1):
        size = pick([1, 3])
        return cls(width, width, size, padding=size // 2, groups=groups, **on)

    modes = ["nearest", "bilinear", "bicubic"]
    parts = [
        conv,
        lambda: conv(OwnConv),
        lambda: conv(groups=pick([2, width])),
        lambda: nn.Conv2D(width, width, 3, padding=1, padding_mode="replicate", **on),
        lambda: nn.Conv2DTranspose(width, width, 2, 2, **on),
        lambda: nn.Upsample(scale_factor=pick([1.5, 2]), mode=pick(modes), **on),
        lambda: nn.BatchNorm2D(width, **on),
        lambda: nn.GroupNorm(2, width, **on),
        lambda: nn.PReLU(width, **on),
        lambda: nn.MaxPool2D(3, 2, 1, **on),
        lambda: nn.AvgPool2D(3, pick([1, 2]), 1, pick([True, False]), pick([True, False]), **on),
        lambda: nn.AvgPool2D(2, **on),
        lambda: nn.Softmax(layout.index("C")),
        lambda: Residual(conv(), pick(activations)()),
        lambda: Excitation(width, layout),
        lambda: Joined(width, layout),
    ]
    layers = [pick([nn.Identity, activations[-1]])(), nn.Conv2D(8, width, 3, padding=1, **on)]
    for index in rng.choice(len(parts), 4, replace=False):
        layers += [
            parts[index](),
            pick([nn.Identity, pick(activations)])(),
            pick([nn.Identity, conv])(),
        ]
    ends = [
        list,
        lambda: [conv()],
        lambda: [nn.AdaptiveAvgPool2D(1, layout), nn.Flatten(), nn.Linear(width, 8), nn.Softmax()],
        lambda: [Tokens(layout), Attention(width, pick([1, 2])), nn.Linear(width, 8)],
    ]
    ends = ends if own_format else ends[:3]  # Paddle 3 cannot trace the last into a .pdmodel
    model = with_lifelike_norms(nn.Sequential(*layers, *ends[seed // 2 % len(ends)]()))

    # With eight of everything, a tensor whose axes were turned still has the right shape.
    first = {"N": 2, "C": 8, "H": pick([8, 12]), "W": 8}
    other = first | pick([{}, {"N": 3}, {"N": 1, "H": 10, "W": 14}])
    shape = [first[axis] if first[axis] == other[axis] else None for axis in layout]
    inputs = [rng.normal(size=[sizes[axis] for axis in layout]) for sizes in (first, other)]
    return model, shape, [x.astype("float32") for x in inputs]
