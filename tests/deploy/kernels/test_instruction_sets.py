"""The kernels' path follows a processor's features, whoever made it."""

import platform
import shutil
import subprocess

import pytest

from sparse_layers.deploy.kernels.building import SOURCES

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"),
        reason="needs qemu-user on x86-64",
    ),
]
MAIN = """
#include <cstdio>
#include "path.cc"
namespace sparse_layers {
const Float32Kernels kPortableFloat32{}, kAvx2Float32{}, kAvx512Float32{};
const Int8Kernels kPortableInt8{}, kAvx2Int8{}, kAvxVnniInt8{}, kAvx512Int8{}, kVnniInt8{};
}
int main() { std::puts(sparse_layers::chosen_path().name); }
"""
EXPECTED = {
    "Dhyana": "avx2",  # Hygon
    "Haswell,vendor=CentaurHauls": "avx2",  # Zhaoxin
    "Haswell,-xsave": "portable",  # the system does not save the registers
    "Haswell,-fma": "portable",
    "Nehalem": "portable",
}


def test_emulated_processors_get_the_best_path_that_they_can_run(tmp_path):
    (tmp_path / "main.cc").write_text(MAIN)
    subprocess.run(["g++", "-std=c++17", f"-I{SOURCES}", "main.cc"], cwd=tmp_path, check=True)

    def path_on(cpu):
        command = [shutil.which("qemu-x86_64"), "-cpu", cpu, tmp_path / "a.out"]
        return subprocess.run(command, capture_output=True, text=True, env={}).stdout.strip()

    assert {cpu: path_on(cpu) for cpu in EXPECTED} == EXPECTED
