"""Compiling the operator against the installed Paddle, once, and loading it.

Paddle's `cpp_extension.load` would take seconds in every process, needs the compiler even when its
cache is warm, and fails when two processes start together.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import paddle

from ..._paddle import custom
from ..._utils import files, processes

SOURCES = Path(__file__).with_name("csrc")
# Apple's compiler has no OpenMP, so the kernels use one thread there.
_OPENMP = ["-fopenmp"] if sys.platform == "linux" else []
_FLAGS = ["-std=c++17", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-fPIC", "-w", *_OPENMP]
_INSTALL = (
    "install GCC 8 or later, or Clang (`apt install g++`, `dnf install gcc-c++`, "
    "`xcode-select --install`), or set CXX to one"
)
_loading = threading.Lock()


def load_kernels() -> None:
    """Register the sparse CPU kernels with Paddle in this process.

    Call it before opening a program that was saved from `accelerate`'s result. The first call on a
    machine compiles the kernels, into `$SPARSE_LAYERS_CACHE` or else `~/.cache/sparse_layers`.

    Raises:
        RuntimeError: If they need compiling and there is no C++ compiler, or the build fails.

    Example:
        >>> load_kernels()
        >>> predictor = paddle.inference.create_predictor(config)
    """
    with _loading:
        _load()


def load_kernels_if_built() -> None:
    """Register the kernels if that takes no compiler. `load_kernels` reports any obstacle."""
    with suppress(OSError, ImportError, RuntimeError):
        if sys.platform != "win32" and _is_loadable(library_path()):
            load_kernels()


@functools.cache
def _load() -> None:
    """Load the kernel library, and build it first if it is missing or does not load."""
    if sys.platform == "win32":
        raise RuntimeError("the sparse CPU kernels do not build on Windows; use Linux or WSL")
    library = library_path()
    if not _is_loadable(library):
        _build_once(library, _find_compiler())
    try:
        custom.load_operators(library)
    except Exception as error:
        raise RuntimeError(f"cannot load {library}: {error}") from error


def library_path() -> Path:
    """Return the library's cache path for these sources and this Paddle, whatever the compiler."""
    digest = hashlib.sha256(repr((_FLAGS, custom.build_identity(), platform.libc_ver())).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = Path(os.environ.get("SPARSE_LAYERS_CACHE") or Path(caches, "sparse_layers"))
    name = f"kernels-paddle{paddle.__version__}-{platform.machine()}-{digest.hexdigest()[:16]}.so"
    return Path(os.path.abspath(os.path.expanduser(folder))) / name


def _is_loadable(library: Path) -> bool:
    """Whether the library exists, is whole, and finds the libraries that it was linked with.

    Loading a truncated library would crash the process, so it ends with a digest of its bytes.
    """
    data = library.read_bytes() if library.is_file() else b""
    if hashlib.sha256(data[:-32]).digest() != data[-32:]:
        return False
    try:
        ctypes.CDLL(str(library))
    except OSError:
        return False
    return True


def _find_compiler() -> list[str]:
    """Return the C++ compiler command: `$CXX`, or else the first common compiler on the path."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f'CXX names "{chosen[0]}", which was not found' if chosen else "none was found"
    raise RuntimeError(f"the sparse CPU kernels need a C++ compiler, and {missing}; {_INSTALL}")


def _build_once(library: Path, compiler: list[str]) -> None:
    """Build the library under a file lock, unless another process has built it meanwhile."""
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with _locked(library.with_suffix(".lock")):
            if not _is_loadable(library):
                _print_status(
                    f"building the sparse CPU kernels into {library.parent}, once; about a minute"
                )
                _build(library, compiler)
    except OSError as error:
        raise RuntimeError(
            f"cannot build the sparse CPU kernels in {library.parent} ({error}); set "
            "SPARSE_LAYERS_CACHE to a folder that can be written"
        ) from error


def _build(library: Path, compiler: list[str]) -> None:
    """Compile and link the sources, append the digest, and move the result to `library`."""
    # The finished file is renamed atomically, so a killed build leaves no partial library.
    with files.staging(library) as folder:
        headers = [f"-I{path}" for path in custom.header_folders()]
        objects = {str(folder / f"{s.stem}.o"): str(s) for s in sorted(SOURCES.glob("*.cc"))}
        _run_compilers(
            [[*compiler, *_FLAGS, *headers, "-c", s, "-o", o] for o, s in objects.items()], folder
        )
        # Link Paddle's OpenMP runtime if it has one, so that the kernels use its thread count.
        openmp = [str(path) for path in custom.openmp_libraries()] or _OPENMP
        built, core = folder / library.name, str(custom.core_library())
        _run_compilers([[*compiler, "-shared", *objects, *openmp, core, f"-o{built}"]], folder)
        with built.open("r+b") as file:
            file.write(hashlib.sha256(file.read()).digest())
            file.flush()
            os.fsync(file.fileno())
        built.replace(library)


def _run_compilers(commands: list[list[str]], folder: Path) -> None:
    """Run compiler commands side by side, and raise RuntimeError with the output of a failure."""
    # A compiler that is killed leaves its temporary files, so they go into `folder`.
    environment = {**os.environ, "TMPDIR": str(folder)}
    try:
        processes.run_all(commands, min(4, os.cpu_count() or 1), environment)
    except subprocess.CalledProcessError as error:
        raise RuntimeError(
            f"the sparse CPU kernels failed to build. If the compiler is at fault, {_INSTALL}.\n"
            f"$ {shlex.join(error.cmd)}\n{error.output[-3000:]}"
        ) from None


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on the file at `path`, waiting for other processes if necessary."""
    import fcntl  # absent on Windows, where the rest of the library works

    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _print_status("waiting for another process to build the sparse CPU kernels")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _print_status(message: str) -> None:
    """Print a progress message to stderr."""
    print(f"sparse_layers: {message}", file=sys.stderr, flush=True)
