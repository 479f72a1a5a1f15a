"""Small models with the operators of real vision, OCR, speech and Transformer networks."""

from typing import NamedTuple

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec
from paddle.vision import models, ops


def conv_block(inputs, outputs, kernel=3, stride=1, activation=nn.Silu):
    convolution = nn.Conv2D(inputs, outputs, kernel, stride, kernel // 2, bias_attr=False)
    return nn.Sequential(convolution, nn.BatchNorm2D(outputs), activation())


class ViT(nn.Layer):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2D(3, 32, 8, stride=8)
        self.token, self.positions = map(self.create_parameter, ([1, 1, 32], [1, 17, 32]))
        self.norm1, self.norm2 = nn.LayerNorm(32), nn.LayerNorm(32)
        self.qkv, self.out, self.head = nn.Linear(32, 96), nn.Linear(32, 32), nn.Linear(32, 10)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 32))

    def forward(self, image):
        x = self.patches(image).flatten(2).transpose([0, 2, 1])
        token = self.token.expand([paddle.shape(x)[0], -1, -1])
        x = paddle.concat([token, x], axis=1) + self.positions
        qkv = self.qkv(self.norm1(x)).reshape([-1, 17, 3, 4, 8]).transpose([2, 0, 3, 1, 4])
        weights = F.softmax(qkv[0].matmul(qkv[1].transpose([0, 1, 3, 2])) * 8**-0.5)
        x = x + self.out(weights.matmul(qkv[2]).transpose([0, 2, 1, 3]).reshape([-1, 17, 32]))
        return self.head((x + self.mlp(self.norm2(x)))[:, 0])


class Bert(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(50, 32, padding_idx=0), nn.Embedding(40, 32)
        self.norm, self.pooler = nn.LayerNorm(32), nn.Linear(32, 32)
        block = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu")
        self.encoder = nn.TransformerEncoder(block, 2)

    def forward(self, input_ids, attention_mask):
        ones = paddle.ones_like(input_ids)
        x = self.norm(self.words(input_ids) + self.positions(paddle.cumsum(ones, axis=-1) - ones))
        x = self.encoder(x, (1 - attention_mask.unsqueeze([1, 2]).astype("float32")) * -1e4)
        return paddle.matmul(x, self.words.weight, transpose_y=True), self.pooler(x[:, 0]).tanh()


class Crnn(nn.Layer):
    def __init__(self):
        super().__init__()
        blocks = conv_block(3, 16, 3, 2, nn.Hardswish), conv_block(16, 32, 3, 2, nn.ReLU)
        self.backbone = nn.Sequential(*blocks, nn.MaxPool2D((4, 1)))
        self.lstm, self.head = nn.LSTM(32, 16, 2, direction="bidirectional"), nn.Linear(32, 20)

    def forward(self, x):
        features = self.backbone(x).squeeze(2).transpose([0, 2, 1])
        return F.softmax(self.head(self.lstm(features)[0]))


class Yolo(nn.Layer):
    def __init__(self):
        super().__init__()
        self.low = nn.Sequential(conv_block(3, 16, 3, 2), conv_block(16, 16, 3, 4))
        self.high, self.merge = conv_block(16, 32, 3, 2), conv_block(48, 16, 1)
        self.heads = nn.LayerList([nn.Conv2D(channels, 2 * 8, 1) for channels in (16, 32)])

    def forward(self, image, im_shape):
        low = self.low(image)
        high = self.high(low)
        low = self.merge(paddle.concat([low, F.interpolate(high, scale_factor=2)], axis=1))
        decoded = [
            ops.yolo_box(head(x), im_shape, [10, 13, 16, 30], 3, 0.01, stride)
            for head, x, stride in zip(self.heads, (low, high), (8, 16))
        ]
        boxes, scores = (paddle.concat(parts, axis=1) for parts in zip(*decoded))
        scores = scores.transpose([0, 2, 1])
        found, counts, _ = ops.matrix_nms(boxes, scores, 0.01, 0.01, 50, 5, background_label=-1)
        return found, counts, self.heads[0](low).mean()


class Conformer(nn.Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("basis", paddle.randn([24, 16]))
        self.expand, self.depthwise = nn.Conv1D(16, 32, 1), nn.Conv1D(16, 16, 5, 1, 2, groups=16)
        self.norm, self.gru = nn.BatchNorm1D(16), nn.GRU(16, 16)
        self.upsample = nn.Conv1DTranspose(16, 8, 4, stride=2, padding=1)

    def forward(self, frames, lengths):
        x = paddle.log((frames @ self.basis).square() + 1e-3).transpose([0, 2, 1])
        is_padding = paddle.arange(paddle.shape(x)[2]).unsqueeze(0) >= lengths.unsqueeze(1)
        x = paddle.where(is_padding.unsqueeze(1), paddle.zeros_like(x), x)
        x = F.silu(self.norm(self.depthwise(F.glu(self.expand(x), axis=1))))
        x, last = self.gru(x.transpose([0, 2, 1]), sequence_length=lengths)
        return F.log_softmax(self.upsample(x.transpose([0, 2, 1])), axis=1), last


def small_resnet():
    model = models.resnet18(num_classes=10)
    model.layer2 = model.layer3 = model.layer4 = nn.Identity()
    model.fc = nn.Linear(64, 10)
    return model


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("float32")


def tokens(batch, length):
    ids = np.random.default_rng(length).integers(1, 50, (batch, length))
    ids[0, length // 2 :] = 0
    return ids, (ids > 0).astype("int64")


class Case(NamedTuple):
    make: object
    specs: list
    inputs: list  # two calls, of different sizes


IMAGES = [InputSpec([None, 3, None, None], name="x")]
TWO_SIZES = [[noise(2, 3, 32, 32)], [noise(1, 3, 48, 64)]]
CASES = {
    "ResNet": Case(small_resnet, IMAGES, TWO_SIZES),
    "MobileNetV3": Case(lambda: models.mobilenet_v3_small(False, 0.35), IMAGES, TWO_SIZES),
    "ViT": Case(
        ViT,
        [InputSpec([None, 3, 32, 32], name="image")],
        [[noise(2, 3, 32, 32)], [noise(3, 3, 32, 32)]],
    ),
    "BERT": Case(
        Bert,
        [InputSpec([None, None], "int64", name) for name in ("input_ids", "attention_mask")],
        [tokens(2, 8), tokens(3, 13)],
    ),
    "CRNN": Case(
        Crnn,
        [InputSpec([None, 3, 16, None], name="x")],
        [[noise(2, 3, 16, 32)], [noise(1, 3, 16, 60)]],
    ),
    "YOLO": Case(
        Yolo,
        [InputSpec([None, 3, None, None], name="image"), InputSpec([None, 2], "int32", "im_shape")],
        [[noise(n, 3, s, s), np.full((n, 2), s, "int32")] for n, s in ((2, 32), (1, 64))],
    ),
    "Conformer": Case(
        Conformer,
        [InputSpec([None, None, 24], name="frames"), InputSpec([None], "int64", "lengths")],
        [[noise(2, 12, 24), np.array([12, 7])], [noise(1, 20, 24), np.array([20])]],
    ),
}


def with_real_statistics(model):
    """Fresh batch norms and biases change nothing, so a wrong fold would go unseen."""
    generator = np.random.default_rng(0)
    for parameter in (p for p in model.parameters() if p.ndim == 1):
        parameter.set_value(generator.uniform(0.5, 1.0, parameter.shape).astype("float32"))
    model.eval()
    return model
