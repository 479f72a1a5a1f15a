"""Small models in which it is known which layers matter, and data with structure to exploit."""

import numpy as np
import paddle
from helpers import values
from paddle import nn


def correlated(count, rows=32, width=32, seed=0):
    """Batches that lie near a subspace, away from the origin."""
    basis = np.random.default_rng(width).normal(size=(width // 4, width))
    generator = np.random.default_rng(seed)
    signal = generator.normal(size=(count, rows, len(basis))) @ basis
    return list((signal + 0.3 * generator.normal(size=signal.shape) + 1).astype("float32"))


def mlp(width=32, outputs=10):
    layers = nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    return nn.Sequential(*layers)


class Branches(nn.Layer):
    """Two layers that are alike, but of which one barely reaches the output."""

    def __init__(self):
        super().__init__()
        self.loud, self.quiet = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        return {"sum": [self.loud(x).tanh() + 0.01 * self.quiet(x).tanh()], "note": None}


class Text(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.mix, self.tag = nn.Embedding(50, 16), nn.Linear(16, 16), nn.Linear(16, 8)

    def forward(self, ids, attention_mask=None):
        return self.tag(self.mix(10 * self.words(ids)).tanh())


def sentences(count, padding_id):
    """The same real tokens for any `padding_id`."""
    generator = np.random.default_rng(0)
    for _ in range(count):
        real = np.arange(12) < generator.integers(1, 12, (8, 1))
        yield np.where(real, generator.integers(2, 50, (8, 12)), padding_id), real.astype("int64")


def run(model, x):
    outputs = paddle.utils.flatten(model(paddle.to_tensor(x)))
    return values(next(output for output in outputs if isinstance(output, paddle.Tensor)))


def error_of(model, dense, batches):
    """The squared error on these batches as a share of the variance."""
    new, old = (run(each, np.concatenate(batches)) for each in (model, dense))
    return np.mean((new - old) ** 2) / old.var()


def zeros_in(model):
    weights = [values(p).ravel() for p in model.parameters() if p.ndim > 1]
    return float(np.mean(np.concatenate(weights) == 0))


def cosine(new, old):
    return np.mean((new * old).sum(1) / np.linalg.norm(new, axis=1) / np.linalg.norm(old, axis=1))
