"""Single operators on an input of shape [batch, 4, height, 8], and the layers that they use."""

import paddle
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec
from paddle.vision import ops

SPEC = [InputSpec([None, 4, None, 8], name="x")]


def height(x):
    return paddle.shape(x)[2]


def one_box(x):
    boxes = paddle.to_tensor([[0.0, 1.0, 5.0, 4.0]])
    return boxes, paddle.ones([1], "int32")


FUNCTIONS = {
    "activations": lambda x: [
        f(x)
        for f in (
            *(F.relu6, F.leaky_relu, F.elu, F.selu, F.celu, F.gelu, F.mish, F.softplus, F.swish),
            *(F.hardsigmoid, F.hardswish, F.hardtanh, F.log_sigmoid, F.softsign, F.tanhshrink),
        )
    ],
    "arithmetic": lambda x: [
        *(x**2, x.abs() ** x, x.abs().rsqrt(), x.erf(), x.sin(), x.floor(), x.sign(), -x),
        *(x % 0.7, x.clip(-0.5, 1), x.maximum(x * x), 1 / (x.abs() + 1), x.round()),
    ],
    "add_n": lambda x: paddle.add_n([x, x.exp(), x * x]),
    "argmax": lambda x: [x.argmax(1), x.argmin(-1, keepdim=True), x.argmax(dtype="int32")],
    "casts": lambda x: [(x * 5).astype(t).astype("float32") for t in ("int32", "bool", "float64")],
    "comparisons": lambda x: paddle.where((x > 0) & ~(x >= 1) | (x == x * 2), x, x * 0),
    "constants": lambda x: x * paddle.to_tensor([1.0, 2, 3, 4] * 2) + paddle.assign([[0.5] * 8]),
    "computed_axis": lambda x: paddle.concat([x, x * 2], axis=paddle.shape(x)[1] - 3),
    "computed_padding": lambda x: F.pad(
        x, paddle.stack([height(x).astype("int32") % 4] * 8).flatten()[:4]
    ),
    "computed_shape": lambda x: x.reshape([paddle.shape(x)[0], height(x) * 2, -1]),
    "computed_slice": lambda x: x[:, :, 1 : height(x) - 1],
    "cumsum": lambda x: [x.cumsum(1), x.cumsum(), x.logsumexp(2)],
    "detach": lambda x: x.detach() + x,
    "einsum": lambda x: paddle.einsum("bchw,bdhw->bcd", x, x),
    "expand": lambda x: [
        x[:, :1].expand_as(x),
        x.tile([1, 2, 1, 1]),
        x[:, :1].expand([-1, 3, -1, -1]),
    ],
    "fft": lambda x: paddle.fft.rfft(x).abs(),
    "filled": lambda x: paddle.full([height(x), 8], 2.0) + paddle.arange(8.0) + paddle.ones_like(x),
    "gathers": lambda x: [
        x.gather(paddle.to_tensor([3, 0]), axis=1),
        x.index_select(paddle.to_tensor([1, 1]), axis=3),
        x.gather_nd(paddle.nonzero(x > 1)),
        x.masked_select(x > 1),
        x.take_along_axis(x.argmax(1, keepdim=True), 1, broadcast=False),
    ],
    "grid_sample": lambda x: F.grid_sample(x, x[:, :2].transpose([0, 2, 3, 1]).tanh()),
    "interpolation": lambda x: [
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, size=[5, 7], mode="bilinear", align_corners=True),
        F.interpolate(x, size=paddle.shape(x)[2:] * 2, mode="bicubic"),
        F.interpolate(x, size=[height(x) + 1, 4], mode="bilinear"),
    ],
    "matmul": lambda x: [
        x @ x.transpose([0, 1, 3, 2]),
        paddle.bmm(x[0], x[0].transpose([0, 2, 1])),
    ],
    "meshgrid": lambda x: paddle.stack(paddle.meshgrid(x[0, 0, :, 0], x[0, 0, 0])),
    "norms": lambda x: [F.normalize(x), x.norm(p=2, axis=-1), x.std(1), F.layer_norm(x, 8)],
    "one_hot": lambda x: F.one_hot(x.argmax(1), 4),
    "padding": lambda x: [F.pad(x, [1, 2, 0, 1], mode) for mode in ("constant", "reflect")],
    "pixels": lambda x: [F.pixel_shuffle(x, 2), F.channel_shuffle(x, 2), F.unfold(x, [2, 2])],
    "pooling": lambda x: [
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 2, exclusive=False),
        F.adaptive_avg_pool2d(x, [1, 2]),
        F.adaptive_max_pool2d(x, 1),
    ],
    "reductions": lambda x: [x.mean(), x.sum([1, 3], keepdim=True), x.max(2), x.prod(1), x.amin(0)],
    "reversed": lambda x: [x[:, ::-1], x[..., 5:1:-2], x.flip([2]), x[:, ::2], x.roll(2, 3)],
    "roi_align": lambda x: ops.roi_align(x[:1], *one_box(x), 2),
    "sorting": lambda x: [*x.topk(3), x.sort(1), x.argsort(descending=True)],
    "splits": lambda x: [*x.split([1, -1], 1), x.chunk(2, 3)[1], x.unbind(1)[2]],
    "squeezes": lambda x: x.unsqueeze([1, -1]).squeeze(1).flatten(1, 2),
    "triangles": lambda x: x.tril(1) + 2 * x.triu(),
    "unstack": lambda x: x.unstack(1)[2] * 2,
}


class Function(nn.Layer):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, x):
        return self.apply_function(x * 1.5)

    @paddle.jit.not_to_static
    def apply_function(self, x):
        return FUNCTIONS[self.name](x)


class Assigned(nn.Layer):
    def forward(self, x):
        y = x * 2
        before = y + 1
        y[:, 1:3] = 0.5
        y[:, 0] = x[:, 3]
        return y, before


class Shared(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2D(4, 4, 3, padding=1), nn.BatchNorm2D(4)

    def forward(self, x):
        return self.norm(self.conv(self.conv(x).tanh()))


class Deformable(nn.Layer):
    def __init__(self):
        super().__init__()
        self.offsets, self.conv = nn.Conv2D(4, 18, 3, padding=1), ops.DeformConv2D(4, 4, 3, 1, 1)

    def forward(self, x):
        return self.conv(x, self.offsets(x))


class Recurrent(nn.Layer):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        return self.cell(x.mean(1))[0]


LAYERS = {
    "assigned": Assigned,
    "batch_norm": lambda: nn.Sequential(nn.ReLU(), nn.BatchNorm2D(4)),
    "channels_last": lambda: nn.Sequential(
        nn.Conv2D(8, 4, 3, padding="SAME", data_format="NHWC"),
        nn.BatchNorm2D(4, data_format="NHWC"),
    ),
    "deformable": Deformable,
    "dropout": lambda: nn.Sequential(nn.Tanh(), nn.Dropout(0.3, mode="downscale_in_infer")),
    "grouped_transposed": lambda: nn.Sequential(
        nn.Conv2DTranspose(4, 6, 3, 2, 1, 1, groups=2), nn.BatchNorm2D(6)
    ),
    "other_norms": lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.PReLU(4), nn.InstanceNorm2D(4)),
    "shared": Shared,
    "simple_rnn": lambda: Recurrent(nn.SimpleRNN(8, 4, activation="relu")),
}
NAMES = [*FUNCTIONS, *LAYERS]


def make(name):
    return LAYERS[name]() if name in LAYERS else Function(name)
