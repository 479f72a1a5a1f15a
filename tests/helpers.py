"""Small models, and NumPy references that share no code with the library."""

import os
import platform
import subprocess
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn

ROOT = Path(__file__).parent.parent
PADDLE_3 = not paddle.__version__.startswith("2.")
needs_paddle_3 = pytest.mark.skipif(not PADDLE_3, reason="Paddle 2.6 cannot run this, dense or not")
needs_paddle_2 = pytest.mark.skipif(PADDLE_3, reason="Paddle 3 cannot run this, dense or not")


class MLP(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(8, 16)
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        return self.head(paddle.tanh(self.body(x)))


class ReadsChildWeight(MLP):
    def forward(self, x):
        hidden = paddle.tanh(paddle.matmul(x, self.body.weight) + self.body.bias)
        return self.head.forward(hidden)


def small_cnn():
    """A model and an input for it."""
    stem = [nn.Conv2D(3, 8, 3), nn.BatchNorm2D(8), nn.ReLU()]
    body = [nn.Conv2D(8, 8, 3), nn.BatchNorm2D(8), nn.ReLU(), nn.Conv2D(8, 16, 1)]
    head = [nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(16, 4)]
    return nn.Sequential(*stem, *body, *head), paddle.randn([2, 3, 8, 8])


def small_transformer():
    block = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu")
    return nn.TransformerEncoder(block, 2), paddle.randn([2, 5, 16])


def batch(rows=6, seed=1):
    return paddle.to_tensor(np.random.default_rng(seed).normal(size=(rows, 8)).astype("float32"))


def values(tensor):
    """A tensor's values as a new array; `.numpy()` of bfloat16 would give raw bits."""
    half = tensor.dtype in (paddle.float16, paddle.bfloat16)
    return np.array((tensor.astype("float32") if half else tensor).numpy())


def mask_of(layer):
    return values(layer.weight_mask) != 0


def sparse_layers_in(model):
    found = [s for s in model.sublayers(include_self=True) if hasattr(s, "weight_mask")]
    assert found
    return found


def linear_with(matrix):
    """A Linear whose `[out, in]` matrix is `matrix`."""
    matrix = np.asarray(matrix, dtype="float32")
    layer = nn.Linear(matrix.shape[1], matrix.shape[0])
    layer.weight.set_value(np.ascontiguousarray(matrix.T))
    return layer


def nm_reference(weight, n=2, m=4, axis=0):
    """Keep the n largest magnitudes of every m along `axis`, the first among equals."""
    moved = np.moveaxis(np.abs(weight), axis, -1)
    mask = np.zeros(moved.shape, bool)
    for start in range(0, moved.shape[-1], m):
        order = np.argsort(-moved[..., start : start + m], axis=-1, kind="stable")
        np.put_along_axis(mask, start + order[..., :n], True, axis=-1)
    return np.moveaxis(mask, -1, axis)


def tiles_of(matrix, m=4):
    """`[tiles, m, m]`, of a matrix whose sides are multiples of `m`."""
    return matrix.reshape(-1, m, matrix.shape[1] // m, m).swapaxes(1, 2).reshape(-1, m, m)


def mlp_reference(model, x):
    """The output of an `MLP` with its masks applied."""
    body, head = (values(s.weight) * mask_of(s) for s in (model.body, model.head))
    return np.tanh(values(x) @ body + values(model.body.bias)) @ head + values(model.head.bias)


def conv_reference(x, weight, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1), groups=1):
    """An NCHW convolution without bias, in float64."""
    x = np.pad(x.astype("float64"), ((0, 0), (0, 0), *padding))
    spans = [(k - 1) * d + 1 for k, d in zip(weight.shape[2:], dilation)]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, axis=(2, 3))
    windows = windows[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    parts = zip(np.split(windows, groups, axis=1), np.split(weight, groups))
    return np.concatenate([np.einsum("nchwij,ocij->nohw", w, k) for w, k in parts], axis=1)


def write_behind_masks(model):
    """Put non-zeros in every pruned place, by a route that leaves Paddle no trace of the write."""
    for layer in sparse_layers_in(model):
        dirty = np.where(mask_of(layer), values(layer.weight), 7).astype(values(layer.weight).dtype)
        with paddle.no_grad():
            layer.weight.copy_(paddle.to_tensor(dirty).astype(layer.weight.dtype), True)
        assert values(layer.weight)[~mask_of(layer)].all()


def assert_stored_zeros(model, sparsity=0.5):
    for layer in sparse_layers_in(model):
        pruned = ~mask_of(layer)
        assert pruned.mean() == pytest.approx(sparsity, abs=0.01)
        assert not values(layer.weight)[pruned].any()


def assert_close(actual, expected):
    actual = values(actual) if isinstance(actual, paddle.Tensor) else actual
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def assert_matches(actual, expected):
    """Equal to within 1e-4 of the largest expected value."""
    actual, expected = (
        values(side) if isinstance(side, paddle.Tensor) else side for side in (actual, expected)
    )
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= 1e-4 * np.abs(expected).max()


def loss_of(model, x=None):
    return (model(batch() if x is None else x) - 1).square().mean()


def train(model, optimizer, steps=3, x=None):
    for _ in range(steps):
        loss_of(model, x).backward()
        optimizer.step()
        optimizer.clear_grad()


def momentum(model, **options):
    return paddle.optimizer.Momentum(0.05, parameters=model.parameters(), **options)


def warm_momentum(model):
    """An optimizer whose velocity would revive weights that are pruned from now on."""
    optimizer = momentum(model)
    train(model, optimizer)
    return optimizer


def working_scaler(scale=1024.0, **options):
    """Paddle has the kernels on a CPU, and only its constructor turns the scaler off there."""

    class Place:
        def __getattr__(self, name):
            return lambda: name == "is_gpu_place"

    module = __import__("paddle.amp.grad_scaler", fromlist=["_"])
    tracer = type("Tracer", (), {"_expected_place": Place()})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "_dygraph_tracer", lambda: tracer)
        scaler = paddle.amp.GradScaler(
            init_loss_scaling=scale, decr_every_n_nan_or_inf=99, **options
        )
    assert scaler.is_enable()
    return scaler


@contextmanager
def tensor_views(enabled):
    """Without views, the library takes on a CPU the branch that it takes on a GPU."""
    before = paddle.get_flags("FLAGS_use_stride_kernel")
    paddle.set_flags({"FLAGS_use_stride_kernel": enabled})
    try:
        yield
    finally:
        paddle.set_flags(before)


@contextmanager
def no_warning():
    """Fail if the library warns in the block."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert [str(w.message) for w in caught if w.category.__name__ == "SparsityWarning"] == []


def prune_by_hand(model, sparsity):
    """Give each Linear zeros and no mask, by multiplying, so that half of them are -0.0."""
    for layer in (s for s in model.sublayers(include_self=True) if isinstance(s, nn.Linear)):
        weight = values(layer.weight)
        layer.weight.set_value(weight * (np.abs(weight) > np.quantile(np.abs(weight), sparsity)))
    return model


def snapshot(model):
    """All that the library might change, in a form that `==` compares."""
    state = {k: (str(v.dtype), values(v).tobytes()) for k, v in model.state_dict().items()}
    layers = [
        (
            sorted(vars(s)),
            type(s._parameters),
            len(s._forward_pre_hooks),
            len(s._forward_post_hooks),
        )
        for s in model.sublayers(include_self=True)
    ]
    return state, layers, [sorted(vars(p)) for p in model.parameters()]


def instruction_paths():
    info = Path("/proc/cpuinfo")
    flags = info.read_text().split() if platform.machine() == "x86_64" and info.exists() else []
    needs = {"vnni": "avx512_vnni", "avx512": "avx512f", "avxvnni": "avx_vnni", "avx2": "avx2"}
    return [name for name, flag in needs.items() if flag in flags] + ["portable"]


def run_python(*arguments, cwd=None, env=()):
    """Run Python in a new process, where this checkout and these helpers can be imported."""
    path = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": path, **dict(env)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
