"""The kernels under AddressSanitizer, on sound weights and on damage that has valid checksums."""

import shutil
import subprocess

import numpy as np
import pytest
from helpers import PADDLE_3, ROOT, assert_matches, conv_reference, instruction_paths

from sparse_layers.deploy.kernels import building, packing

pytestmark = pytest.mark.skipif(not PADDLE_3, reason="these do not depend on Paddle's version")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """On a machine without AVX-512, the portable path takes its shape to stand in for it."""
    folder = shutil.copytree(building.SOURCES, tmp_path_factory.mktemp("sanitized") / "csrc")
    (folder / "operator.cc").unlink()
    portable = folder / "path_portable.cc"
    narrow, wide = "kWidth = 4, kAccumulators = 12", "kWidth = 16, kAccumulators = 24"
    assert narrow in portable.read_text()
    assert wide in (folder / "path_avx512.cc").read_text()
    if "avx512" not in instruction_paths():
        portable.write_text(portable.read_text().replace(narrow, wide))
    # On recent kernels, a position-independent program can land in the sanitizer's own memory.
    flags = ["-std=c++17", "-O1", "-w", "-fopenmp", "-fsanitize=address", "-no-pie", f"-I{folder}"]
    sources = [*folder.glob("*.cc"), ROOT / "tests" / "deploy" / "kernels" / "sanitized.cc"]
    subprocess.run(["g++", *flags, *sources, "-o", folder / "run"], check=True)
    return folder / "run"


def write_case(path, rng, damage=None):
    """Write a random convolution for `sanitized.cc`, and return what it should give."""
    groups, last, images = rng.choice([1, 1, 3]), rng.integers(2), rng.integers(1, 3)
    rows, channels = rng.choice([1, 5, 16, 33, 270]), rng.choice([1, 3, 16, 21, 64])
    kernel, stride, dilation, padding, spare = rng.integers(
        [1, 1, 1, 0, 0], [4, 3, 3, 3, 9], (2, 5)
    ).T
    if rng.random() < 0.25:
        images, padding, spare = 1, 0 * padding, 0 * spare  # a single token
    span = (kernel - 1) * dilation + 1
    size = np.maximum(1, span - 2 * padding) + spare
    weight = rng.normal(size=(groups * rows, channels, *kernel)).astype("float32")
    if rng.random() < 0.4:
        weight[:, np.arange(channels) % 4 < 2] = 0
    else:
        weight *= rng.random(weight.shape) < rng.choice([0.03, 0.2, 0.6])
    x = rng.normal(size=(images, groups * channels, *size)).astype("float32")
    y = conv_reference(x, weight, stride, [(p, p) for p in padding], dilation, groups)
    matrices = weight.reshape(groups, rows, channels, -1).transpose(0, 3, 1, 2)
    packed = packing.pack(matrices.reshape(-1, rows, channels), groups)
    packed = damage(packed.copy(), rng) if damage else packed
    axes = np.stack([size, y.shape[2:], kernel, stride, dilation, padding], axis=1)
    sizes = np.int64([images, x.shape[1], y.shape[1], last, len(packed), *axes.flat])
    order = (0, 2, 3, 1) if last else (0, 1, 2, 3)
    path.write_bytes(sizes.tobytes() + packed.tobytes() + x.transpose(order).tobytes())
    return y.transpose(order).ravel()


def resealed_damage(packed, rng):
    """Change a few bytes, mostly in headers, and then make both checksums right again."""
    words = packed.view("<u8")
    start = int(words[6])
    for _ in range(rng.integers(1, 4)):
        low, high = [(12, start), (start, start + 112), (start, len(packed))][rng.integers(3)]
        packed[min(rng.integers(low, high + 1), len(packed) - 1)] = rng.choice([0, 1, 16, 17, 255])
    words[4:6] = words[start // 8 :].sum(), 0
    words[5] = -int(words[: start // 8].sum()) % 2**64
    return packed


def run(program, path, cases):
    # A segfault still fails the test, but the sanitizer's handler for it can print without end.
    options = "detect_leaks=0:handle_segv=0:hard_rss_limit_mb=2000"
    env = {"SPARSE_LAYERS_ISA": path, "OMP_NUM_THREADS": "3", "ASAN_OPTIONS": options}
    # One process each, or the scratch memory of a large case would hide a small one's overrun.
    runs = [
        subprocess.run([program, case], env=env, capture_output=True, text=True, timeout=20)
        for case in cases
    ]
    assert [(done.returncode, done.stderr) for done in runs if done.returncode] == []
    return [done.stdout for done in runs]


# One test, so that one worker builds the program.
@pytest.mark.slow
def test_no_read_or_write_is_out_of_bounds(program, tmp_path):
    rng = np.random.default_rng(0)
    sound = {tmp_path / f"sound{i}": write_case(tmp_path / f"sound{i}", rng) for i in range(60)}
    damaged = [tmp_path / f"damaged{i}" for i in range(120)]
    for case in damaged:
        write_case(case, rng, resealed_damage)

    for path in instruction_paths():
        assert not any(run(program, path, sound))
        for case, expected in sound.items():
            assert_matches(np.fromfile(f"{case}.y", "float32"), expected)
        refusals = run(program, path, damaged)
        assert "" in refusals
        assert any("a slice is out of bounds" in refusal for refusal in refusals)
