"""The kernels under AddressSanitizer, on sound weights and on damage that has valid checksums."""

import shutil
import subprocess

import numpy as np
import pytest
from helpers import PADDLE_3, instruction_paths
from kernel_cases import PACKS, build, check_outputs, write_product, write_sound_cases

from sparse_layers.deploy.kernels import building

pytestmark = pytest.mark.skipif(not PADDLE_3, reason="these do not depend on Paddle's version")
STANDS_IN_FOR_AVX_VNNI = {"avx2", "avxvnni"}.intersection(instruction_paths()) == {"avx2"}


def replace_in(source, old, new):
    assert old in source.read_text()
    source.write_text(source.read_text().replace(old, new))


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """A path that this processor lacks has a stand-in of its shape, on instructions that it has."""
    folder = shutil.copytree(building.SOURCES, tmp_path_factory.mktemp("sanitized") / "csrc")
    narrow, wide = "kWidth = 4, kAccumulators = 12", "kWidth = 16, kAccumulators = 24"
    assert wide in (folder / "path_avx512.cc").read_text()
    if "avx512" not in instruction_paths():
        replace_in(folder / "path_portable.cc", narrow, wide)
    if STANDS_IN_FOR_AVX_VNNI:
        # AVX-512 has the same instruction in another encoding, and AVX2 gives the same sums.
        if "vnni" in instruction_paths():
            replace_in(folder / "dot.h", "%{vex%} ", "")
        else:
            replace_in(folder / "dot.h", "defined(SPARSE_LAYERS_VNNI)", "0")
        replace_in(folder / "path.cc", "if (has.avx_vnni)", "if (has.avx2)")
    # On recent kernels, a position-independent program can land in the sanitizer's own memory.
    return build(["g++", "-O1", "-fsanitize=address", "-no-pie"], folder, folder)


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
    sound = write_sound_cases(tmp_path, rng)
    damaged = [
        [tmp_path / f"{pack.__name__}{i}" for i in range(count)]
        for pack, count in zip(PACKS, (120, 160, 80))
    ]
    for pack, cases in zip(PACKS, damaged):
        for case in cases:
            write_product(case, rng, pack, resealed_damage)

    for path in instruction_paths() + ["avxvnni"] * STANDS_IN_FOR_AVX_VNNI:
        assert not any(run(program, path, sound))
        check_outputs(sound)
        refusals = [run(program, path, cases) for cases in damaged]
        assert all("" in kind and any(kind) for kind in refusals)
        assert all("a slice is out of bounds" in "".join(kind) for kind in refusals[:2])
