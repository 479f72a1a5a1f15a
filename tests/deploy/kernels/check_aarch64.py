"""The portable path on 64-bit ARM, in an emulator. `make test-aarch64` runs this file."""

import subprocess

import numpy as np
from kernel_cases import build, check_outputs, write_sound_cases

from sparse_layers.deploy.kernels import building


def test_every_kernel_matches_numpy(tmp_path):
    compiler = ["aarch64-linux-gnu-g++", *building._FLAGS, "-static"]
    program = build(compiler, building.SOURCES, tmp_path)
    cases = write_sound_cases(tmp_path, np.random.default_rng(1))

    subprocess.run(["env", "OMP_NUM_THREADS=2", "qemu-aarch64", program, *cases], check=True)

    check_outputs(cases)
