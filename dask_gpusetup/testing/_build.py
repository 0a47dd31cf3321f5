"""Compile the simulated driver on first use, and keep it in the user's cache."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from dask_gpusetup.testing import _generate
from dask_gpusetup.testing._generate import Headers

SOURCES = Path(__file__).with_name("_driver")
CONTROL_LIBRARY = "libgpusetup-control.so"

# By CUDA version: where NVIDIA's wheels put cuda.h, and where nvml.h.
_INCLUDE = {
    "13": ("nvidia/cu13/include", "nvidia/cu13/include"),
    "12": ("nvidia/cuda_runtime/include", "nvidia/nvml_dev/include"),
}
_FLAGS = (
    "-std=gnu11",
    "-D_GNU_SOURCE",
    "-O2",
    "-Wall",
    "-Wextra",
    "-fPIC",
    "-shared",
    "-pthread",
    "-Wl,-Bsymbolic",
    "-Wl,-z,defs",
    "-Wl,-z,nodelete",
)


class SimulatorUnavailableError(RuntimeError):
    """The simulator cannot be built on this host."""


@functools.cache
def libraries() -> Path:
    """Return the directory of the compiled libraries, building them if need be."""
    if sys.platform != "linux":
        raise SimulatorUnavailableError(
            f"The GPU simulator runs only on Linux, and this is {sys.platform}. "
            "Use a Linux container."
        )
    headers = find_headers()
    directory = _cache_directory() / f"simulator-{_fingerprint(headers)}"
    if not directory.is_dir():
        try:
            _build_once(headers, directory)
        except OSError as error:
            raise SimulatorUnavailableError(
                f"Cannot build the GPU simulator in {directory.parent}: {error}. "
                "Set XDG_CACHE_HOME to a directory that you can write to."
            ) from error
    return directory


def find_headers() -> Headers:
    """Return NVIDIA's headers, of the same CUDA as ``cuda-bindings`` if possible."""
    wanted = "13"
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        wanted = importlib.metadata.version("cuda-bindings").partition(".")[0]
    for version in sorted(_INCLUDE, key=lambda version: version != wanted):
        cuda, nvml = _INCLUDE[version]
        found = [_on_path(cuda, "cuda.h"), _on_path(cuda, "cudaTypedefs.h")]
        found.append(_on_path(nvml, "nvml.h"))
        if all(found):
            return Headers(*filter(None, found))
    extra = "sim-cu12" if wanted == "12" else "sim"
    raise SimulatorUnavailableError(
        "The GPU simulator is compiled against NVIDIA's cuda.h and nvml.h, which are "
        f"not installed. Install dask-gpusetup's extra `{extra}`."
    )


def _on_path(folder: str, name: str) -> Path | None:
    places = (Path(entry, folder, name).absolute() for entry in sys.path)
    return next((place for place in places if place.is_file()), None)


def compile_libraries(headers: Headers, directory: Path) -> None:
    compiler = _find_compiler()
    (directory / "cuda_generated.c").write_text(_generate.cuda_source(headers))
    (directory / "nvml_generated.c").write_text(_generate.nvml_source(headers))
    for library, pattern in {
        "libcuda.so.1": "cuda_*.c",
        "libnvidia-ml.so.1": "nvml_*.c",
        CONTROL_LIBRARY: "control.c",
    }.items():
        sources = [
            SOURCES / "machine.c",
            *sorted(SOURCES.glob(pattern)),
            *directory.glob(pattern),
        ]
        command = [
            *compiler,
            *_FLAGS,
            *("-isystem", str(headers.cuda.parent)),
            *("-isystem", str(headers.nvml.parent)),
            *("-I", str(SOURCES)),
            *("-Xlinker", f"--version-script={SOURCES / 'exports.map'}"),
            f"-Wl,-soname,{library}",
            *map(str, sources),
            *("-o", str(directory / library)),
        ]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise SimulatorUnavailableError(
                f"{done.stderr}{shlex.join(compiler)} could not compile {library} for "
                "the GPU simulator. Set CC to a GCC or Clang that has the C library's "
                "headers."
            )
    # Some loaders try the bare name first, and must not find a real driver by it.
    for name in ("libcuda.so", "libnvidia-ml.so"):
        (directory / name).symlink_to(f"{name}.1")


def _find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CC", ""))
    candidates = [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]
    for command in candidates:
        if shutil.which(command[0]):
            return command
    tried = ", ".join(command[0] for command in candidates)
    raise SimulatorUnavailableError(
        f"The GPU simulator needs a C compiler, and none was found (tried {tried}). "
        "Install GCC or Clang, or set CC to the one that you have."
    )


def _cache_directory() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache).absolute() / "dask-gpusetup"


def _fingerprint(headers: Headers) -> str:
    # Hosts of different kinds may share one home directory.
    digest = hashlib.sha256(f"{platform.machine()} {platform.libc_ver()}".encode())
    for path in [
        Path(__file__),
        Path(_generate.__file__),
        *sorted(SOURCES.iterdir()),
        *headers,
    ]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _build_once(headers: Headers, directory: Path) -> None:
    import fcntl  # not on every platform that imports this module

    directory.parent.mkdir(parents=True, exist_ok=True)
    with open(directory.parent / "simulator.lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if directory.is_dir():
            return
        # The directory appears whole or not at all, so readers need no lock.
        with tempfile.TemporaryDirectory(dir=directory.parent) as scratch:
            staged = Path(scratch, "libraries")
            staged.mkdir()
            compile_libraries(headers, staged)
            staged.rename(directory)
