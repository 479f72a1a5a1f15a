"""Building `sanitized.cc`, and writing random cases for it."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from helpers import assert_matches, conv_reference
from kernel_helpers import (
    attention_reference,
    int8_reference,
    layer_norm_reference,
    max_pool_reference,
)
from random_chains import ATTENTION, RandomChain

from sparse_layers.deploy.kernels import packing

SLIDE, AVERAGE, NORMALIZE, ATTEND, SOFTMAX, CHAIN = range(6)
PACKS = packing.pack, packing.pack_int8, packing.pack_depthwise


def build(compiler, sources, folder):
    """Compile the kernels in `sources` with the command `compiler`, and return the program."""
    files = [
        *set(sources.glob("*.cc")) - {sources / "operator.cc"},
        Path(__file__).with_name("sanitized.cc"),
    ]
    command = [*compiler, "-std=c++17", "-w", "-fopenmp", f"-I{sources}"]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda f: subprocess.run([*command, "-c", f], cwd=folder, check=True), files))
    subprocess.run([*command, *folder.glob("*.o"), "-o", folder / "run"], check=True)
    return folder / "run"


def write(path, job, sizes, arrays, y):
    parts = [np.int64([job, y.size]), np.int64(sizes), *arrays]
    path.write_bytes(b"".join(np.int64(a.nbytes).tobytes() + a.tobytes() for a in parts))
    return y.ravel()


def write_product(path, rng, pack, damage=None):
    """Write a convolution, or max pooling if `pack` is None, and return what it should give."""
    groups, last, images = rng.choice([1, 1, 3]), rng.integers(2), rng.integers(1, 3)
    rows, channels = rng.choice([1, 5, 16, 33, 270]), rng.choice([1, 3, 16, 21, 64])
    kernel, stride, dilation, padding, spare = rng.integers(
        [1, 1, 1, 0, 0], [4, 3, 3, 3, 9], (2, 5)
    ).T
    if pack is None:
        groups, rows, channels, last, dilation, padding = rows, 1, 1, 0, (1, 1), padding % kernel
    elif pack is packing.pack_depthwise:
        groups, rows, channels, last, spare = rows, groups, 1, 0, 3 * spare
        if rng.random() < 0.6:  # the windows that have loops of their own
            kernel, dilation = np.full(2, rng.choice([3, 5])), (1, 1)
    elif pack is packing.pack_int8 and rng.random() < 0.5:
        kernel, channels = kernel // kernel, rng.choice([channels, 430])
    if rng.random() < 0.25:
        images, padding, spare = 1, 0 * padding, 0 * spare  # a single token
    span, sides = (kernel - 1) * dilation + 1, [(p, p) for p in padding]
    size = np.maximum(1, span - 2 * padding) + spare
    weight = rng.normal(size=(groups * rows, channels, *kernel)).astype("float32")
    if rng.random() < 0.4:
        weight[:, np.arange(channels) % 4 < 2] = 0
    else:
        weight *= rng.random(weight.shape) < rng.choice([0.03, 0.2, 0.6])
    x = rng.normal(size=(images, groups * channels, *size)).astype("float32")
    if pack is None:
        y, packed = max_pool_reference(x, kernel, stride, sides), np.uint8([])
    else:
        reference = int8_reference if pack is packing.pack_int8 else conv_reference
        y = reference(x, weight, stride, sides, dilation, groups)
        matrices = weight.reshape(groups, rows, channels, -1).transpose(0, 3, 1, 2)
        packed = pack(matrices.reshape(-1, rows, channels), groups)
    packed = damage(packed.copy(), rng) if damage else packed
    axes = np.stack([size, y.shape[2:], kernel, stride, dilation, padding], axis=1)
    order = (0, 2, 3, 1) if last else (0, 1, 2, 3)
    sizes = images, x.shape[1], y.shape[1], last
    return write(path, SLIDE, sizes, [x.transpose(order), axes, packed], y.transpose(order))


def write_rows(path, rng, job):
    rows, length = rng.integers(1, 90, 2)
    x, (gamma, beta) = (rng.normal(size=(n, length)).astype("float32") for n in (rows, 2))
    y = x.mean(axis=1) if job == AVERAGE else layer_norm_reference(x, gamma, beta, 1e-2)
    y = np.exp(x) / np.exp(x).sum(axis=1, keepdims=True) if job == SOFTMAX else y
    return write(path, job, x.shape, [x, gamma, beta], y)


def write_attention(path, rng):
    heads, queries, keys, key_size, value_size = sizes = rng.integers(1, [4, 90, 90, 20, 40])
    shapes = (queries, key_size), (keys, key_size), (keys, value_size), (queries, keys)
    arrays = [rng.normal(size=(1, heads, *shape)).astype("float32") for shape in shapes]
    return write(path, ATTEND, sizes, arrays, attention_reference(*arrays, 1))


def write_chain(path, rng, is_int8):
    """The cache is small, so that the chain runs in pieces."""
    is_tokens = rng.random() < 0.4
    chain = RandomChain(rng, is_tokens, is_int8)

    def sizes_of(value):
        return (value.shape[2], 1, 1) if is_tokens else value.shape[1:]

    arrays = [chain.x, np.int64(sizes_of(chain.x))]
    for link, own, y in chain.layers:
        sides = zip(sizes_of(chain.value(link.source))[1:], sizes_of(y)[1:])
        window = np.reshape(link.window or [1, 1, 1, 0, 0] * 2, (2, 5))[:, :4]
        read = [link.second + 1, -1, -1]
        heads = []
        if link.kind == ATTENTION:
            read, mask = [-1, link.second + 1, link.third + 1], own[0] if own else np.ones([1] * 4)
            heads = [link.inputs, y.shape[1], *np.greater(mask.shape, 1) * mask.strides // 4]
        arrays += [
            np.int32([link.kind, link.source + 1, *read, sizes_of(y)[0]]),
            np.hstack([list(sides), window]),
            np.int64(heads),
            np.concatenate(own) if own else np.uint8([]),
        ]
    images = chain.x.size // np.prod(sizes_of(chain.x))
    sizes = is_tokens, images, rng.choice([1 << 13, 1 << 15, 1 << 17]), len(chain.layers)
    return write(path, CHAIN, sizes, arrays, chain.y)


def write_sound_cases(folder, rng):
    """Return the outputs that each case should give, by its path, and whether to the last bit."""
    cases = {}
    for count, is_exact, writer in [
        (60, False, partial(write_product, pack=packing.pack)),
        (60, True, partial(write_product, pack=packing.pack_int8)),
        (40, False, partial(write_product, pack=packing.pack_depthwise)),
        (10, True, partial(write_product, pack=None)),
        (5, False, partial(write_rows, job=AVERAGE)),
        (5, False, partial(write_rows, job=NORMALIZE)),
        (15, False, write_attention),
        (5, False, partial(write_rows, job=SOFTMAX)),
        (30, False, partial(write_chain, is_int8=False)),
        (30, True, partial(write_chain, is_int8=True)),
    ]:
        for _ in range(count):
            path = folder / f"sound{len(cases)}"
            cases[path] = writer(path, rng), is_exact
    return cases


def check_outputs(cases):
    for path, (expected, is_exact) in cases.items():
        outputs = path.with_suffix(".y")
        check = np.testing.assert_array_equal if is_exact else assert_matches
        check(np.fromfile(outputs, "float32"), expected)
        outputs.unlink()
