"""Small networks with each way in which real ones split, merge and share their channels."""

import paddle
from architectures import conv_block
from paddle import nn
from paddle.nn import functional as F


class RMSNorm(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.weight = self.create_parameter([width])

    def forward(self, x):
        return x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight


def rotated(x, cos, sin):
    return x * cos + paddle.concat([-x[..., 4:], x[..., :4]], axis=-1) * sin


def repeated(x, batch, tokens):
    """Give each of 4 key heads to 2 query heads."""
    return x.unsqueeze(2).expand([batch, 4, 2, tokens, 8]).reshape([batch, 8, tokens, 8])


class LlamaBlock(nn.Layer):
    """Grouped-query attention with rotary positions, and a fused gate."""

    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = RMSNorm(64), RMSNorm(64)
        self.q, self.k, self.v, self.o = (
            nn.Linear(64, n, bias_attr=False) for n in (64, 32, 32, 64)
        )
        self.gate_up, self.down = nn.Linear(64, 192, bias_attr=False), nn.Linear(96, 64)
        angles = paddle.arange(128.0).unsqueeze(1) * paddle.tile(0.3 ** paddle.arange(4.0), [2])
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, x):
        batch, tokens, h = paddle.shape(x)[0], paddle.shape(x)[1], self.norm1(x)
        q = self.q(h).reshape([batch, tokens, -1, 8]).transpose([0, 2, 1, 3])
        k = self.k(h).reshape([batch, tokens, 4, 8]).transpose([0, 2, 1, 3])
        v = self.v(h).reshape([batch, tokens, 4, 8]).transpose([0, 2, 1, 3])
        cos, sin = self.cos[:tokens], self.sin[:tokens]
        k, v = repeated(rotated(k, cos, sin), batch, tokens), repeated(v, batch, tokens)
        scores = paddle.matmul(rotated(q, cos, sin), k, transpose_y=True) / 8**0.5
        scores = scores + paddle.triu(paddle.full([tokens, tokens], -1e4), 1)
        heads = paddle.matmul(F.softmax(scores), v).transpose([0, 2, 1, 3])
        x = x + self.o(heads.reshape([batch, tokens, 64]))
        gate, up = paddle.chunk(self.gate_up(self.norm2(x)), 2, axis=-1)
        return x + self.down(F.silu(gate) * up)


class MergedHeads(nn.Layer):
    """Attention with the heads in the batch axis, and a scale from a size that it reads."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 96), nn.Linear(32, 16)

    def forward(self, x):
        batch, tokens = paddle.shape(x)[0], paddle.shape(x)[1]
        parts = paddle.split(self.qkv(x), 3, axis=-1)
        q, k, v = [self.merged(part, batch, tokens) for part in parts]
        scale = paddle.shape(parts[0])[2].astype("float32") ** -0.5
        heads = paddle.bmm(F.softmax(paddle.bmm(q, k.transpose([0, 2, 1])) * scale), v)
        heads = heads.reshape([batch, 4, tokens, 8]).transpose([0, 2, 1, 3])
        return self.out(heads.reshape([0, 0, -1]))

    def merged(self, x, batch, tokens):
        return x.reshape([0, 0, 4, 8]).transpose([0, 2, 1, 3]).reshape([batch * 4, tokens, 8])


class EinsumHeads(nn.Layer):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 96), nn.Linear(32, 16)

    def forward(self, x):
        q, k, v = paddle.unbind(self.qkv(x).reshape([0, 0, 3, 4, 8]), axis=2)
        weights = F.softmax(paddle.einsum("bqhd,bkhd->bhqk", q, k))
        return self.out(paddle.einsum("bhqk,bkhd->bqhd", weights, v).flatten(2))


class Decoder(nn.Layer):
    """Group norm, grouped and transposed convolutions, slices, a gate and a pixel shuffle."""

    def __init__(self):
        super().__init__()
        self.stem, self.prelu = conv_block(3, 32), nn.PReLU(32)
        self.grouped, self.norm = nn.Conv2D(32, 64, 3, padding=1, groups=8), nn.GroupNorm(8, 64)
        self.mix, self.left = nn.Conv2D(64, 64, 1), nn.Conv2D(32, 32, 3, padding=1)
        self.squeeze, self.excite = nn.Linear(64, 16), nn.Linear(16, 64)
        self.up, self.wide = nn.Conv2DTranspose(64, 32, 2, 2), nn.Conv2D(32, 64, 1)
        self.scale, self.last = self.create_parameter([1, 32, 1, 1]), nn.Conv2D(16, 3, 1)

    def forward(self, x):
        x = self.mix(self.norm(self.grouped(self.prelu(self.stem(x)))))
        x = paddle.concat([self.left(x[:, :32]), x[:, 32:]], axis=1)
        gate = F.sigmoid(self.excite(F.relu(self.squeeze(x.mean(axis=[2, 3])))))
        x = self.up(x * gate.reshape([-1, 64, 1, 1]).expand_as(x)) * self.scale
        return self.last(F.pixel_shuffle(self.wide(x), 2))
