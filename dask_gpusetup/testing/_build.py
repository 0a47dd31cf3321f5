"""Compile the simulator's libraries on first use, and keep them in the user's cache."""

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
from collections.abc import Callable
from pathlib import Path

from dask_gpusetup.testing import _generate, _startup
from dask_gpusetup.testing._generate import Headers

SOURCES = Path(__file__).with_name("_driver")
RUNTIME_SOURCES = Path(__file__).with_name("_runtime")
CONTROL_LIBRARY = "libgpusetup-control.so"
STARTUP_FOLDER = "gpusetup-startup"

# By CUDA version: where NVIDIA's wheels put cuda.h, and where nvml.h.
_INCLUDE = {
    "13": ("nvidia/cu13/include", "nvidia/cu13/include"),
    "12": ("nvidia/cuda_runtime/include", "nvidia/nvml_dev/include"),
}
_CUDA_HEADERS = ("cuda.h", "cudaTypedefs.h", "cuda_runtime_api.h", "driver_types.h")
_COMPILERS = {
    "C": ("CC", "cc", "gcc", "clang"),
    "C++": ("CXX", "c++", "g++", "clang++"),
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
    """The simulator cannot be built on this host.

    It needs Linux, a C compiler, NVIDIA's headers (the ``sim`` or ``sim-cu12`` extra)
    and a cache directory that can be written. The message says which is missing.
    """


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
    build_once(directory, functools.partial(compile_libraries, headers))
    return directory


def find_headers() -> Headers:
    """Return NVIDIA's headers, of the same CUDA as ``cuda-bindings`` if possible."""
    wanted = "13"
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        wanted = importlib.metadata.version("cuda-bindings").partition(".")[0]
    for version in sorted(_INCLUDE, key=lambda version: version != wanted):
        cuda, nvml = _INCLUDE[version]
        found = [on_path(f"{cuda}/{name}") for name in _CUDA_HEADERS]
        found.append(on_path(f"{nvml}/nvml.h"))
        if all(found):
            return Headers(*filter(None, found))
    extra = "sim-cu12" if wanted == "12" else "sim"
    raise SimulatorUnavailableError(
        "The GPU simulator is compiled against NVIDIA's cuda.h and nvml.h, which are "
        f"not installed. Install dask-gpusetup's extra `{extra}`."
    )


def on_path(relative: str) -> Path | None:
    """Return an installed package's file, without importing the package."""
    places = (Path(entry, relative).absolute() for entry in sys.path)
    return next((place for place in places if place.is_file()), None)


def compile_libraries(headers: Headers, directory: Path) -> None:
    compiler = find_compiler("C")
    directory.mkdir()

    def link(library: str, exports: Path, *inputs: Path) -> None:
        command = [
            *compiler,
            *_FLAGS,
            *("-isystem", str(headers.cuda.parent)),
            *("-isystem", str(headers.nvml.parent)),
            *("-isystem", str(RUNTIME_SOURCES / "include")),
            *("-I", str(SOURCES)),
            *("-Xlinker", f"--version-script={exports}"),
            f"-Wl,-soname,{library}",
            *map(str, inputs),
            *("-o", str(directory / library)),
        ]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise SimulatorUnavailableError(
                f"{done.stderr}{shlex.join(compiler)} could not compile {library} for "
                "the GPU simulator. Set CC to a GCC or Clang that has the C library's "
                "headers."
            )

    def write(name: str, text: str) -> Path:
        (directory / name).write_text(text)
        return directory / name

    write("cuda_generated.c", _generate.cuda_source(headers))
    write("nvml_generated.c", _generate.nvml_source(headers))
    for library, pattern in {
        "libcuda.so.1": "cuda_*.c",
        "libnvidia-ml.so.1": "nvml_*.c",
        CONTROL_LIBRARY: "control.c",
    }.items():
        sources = [*sorted(SOURCES.glob(pattern)), *directory.glob(pattern)]
        link(library, SOURCES / "exports.map", SOURCES / "machine.c", *sources)
    # Some loaders try the bare name first, and must not find a real driver by it.
    for name in ("libcuda.so", "libnvidia-ml.so"):
        (directory / name).symlink_to(f"{name}.1")

    # Programs ask for the runtime's symbols by a version that is its file's name.
    runtime = f"libcudart.so.{_generate.cuda_version(headers) // 1000}"
    link(
        runtime,
        write("runtime.map", f"{runtime} {{ global: cuda*; __cuda*; local: *; }};"),
        write("runtime_generated.c", _generate.runtime_source(headers)),
        *sorted(RUNTIME_SOURCES.glob("*.c")),
        directory / "libcuda.so.1",
    )
    (directory / STARTUP_FOLDER).mkdir()
    shutil.copyfile(_startup.__file__, directory / STARTUP_FOLDER / "sitecustomize.py")


def find_compiler(language: str) -> list[str]:
    variable, *usual = _COMPILERS[language]
    chosen = shlex.split(os.environ.get(variable, ""))
    candidates = [chosen] if chosen else [[name] for name in usual]
    for command in candidates:
        if shutil.which(command[0]):
            return command
    tried = ", ".join(command[0] for command in candidates)
    raise SimulatorUnavailableError(
        f"The GPU simulator needs a {language} compiler, and none was found (tried "
        f"{tried}). Install GCC or Clang, or set {variable} to the one that you have."
    )


def _cache_directory() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache).absolute() / "dask-gpusetup"


def _fingerprint(headers: Headers) -> str:
    # Hosts of different kinds may share one home directory.
    digest = hashlib.sha256(f"{platform.machine()} {platform.libc_ver()}".encode())
    for path in [
        *map(Path, (__file__, _generate.__file__, _startup.__file__)),
        *sorted(SOURCES.iterdir()),
        *sorted(RUNTIME_SOURCES.rglob("*.[ch]")),
        *headers,
    ]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def build_once(target: Path, build: Callable[[Path], None]) -> None:
    """Have ``build(path)`` make a file or folder of the cache, unless it is there."""
    import fcntl  # not on every platform that imports this module

    if target.exists():
        return
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(target.parent / "simulator.lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if target.exists():
                return
            # The target appears whole or not at all, so readers need no lock.
            with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
                staged = Path(scratch, target.name)
                build(staged)
                staged.rename(target)
    except OSError as error:
        raise SimulatorUnavailableError(
            f"Cannot build the GPU simulator in {target.parent}: {error}. "
            "Set XDG_CACHE_HOME to a directory that you can write to."
        ) from error
