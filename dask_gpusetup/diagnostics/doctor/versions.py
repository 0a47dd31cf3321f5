"""The driver and the libraries, and whether they are for the same CUDA.

A library's CUDA version comes from its wheel's metadata, so most conda builds are
listed but not compared.
"""

from __future__ import annotations

import ctypes
import re
from collections import defaultdict
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

import pynvml

from dask_gpusetup.diagnostics.finding import Finding
from dask_gpusetup.hardware.cuda import nvml, probe

_OF_INTEREST = re.compile(
    r"dask|distributed|dask-gpusetup|dask-cuda|nvidia-ml-py|cuda-bindings|cuda-core"
    r"|numba|numba-cuda|torch|nvtx|prometheus-client|bokeh"
    r"|(?P<project>rmm|cudf|ucxx|ucx-py|distributed-ucxx|cupy)"
    r"(-cu(?P<rapids>[0-9]{2})|-cuda(?P<cupy>[0-9]{2})[0-9x])?"
)
# Finds the CUDA version in a library's requirements, where its name has none.
_REQUIRES_CUDA = re.compile(
    r"nvidia-cuda-runtime-cu([0-9]{2})"
    r"|(?:nvidia-cuda-runtime|cuda-toolkit)\S*?\s*==([0-9]{2})"
)
# These use CUDA's runtime or compiler through cuda-bindings. This package uses only the
# driver through it, and any major version of cuda-bindings can do that.
_USE_BINDINGS = {"cuda-core", "cudf", "numba-cuda", "rmm", "ucxx"}
_OPTIONAL = {
    "rmm": "pools",
    "distributed-ucxx": "ucx://",
    "prometheus-client": "metrics",
    "bokeh": "the dashboard",
    "nvtx": "NVTX ranges",
}


class Library(NamedTuple):
    name: str
    version: str
    #: Its name without the CUDA version.
    project: str
    #: The major version of CUDA that it was built for, where that is known.
    cuda: int | None


def installed_libraries() -> list[Library]:
    """List the libraries from their metadata, since importing one may start CUDA."""
    found: dict[str, Library] = {}
    for distribution in metadata.distributions():
        name = re.sub(r"[-_.]+", "-", distribution.metadata["Name"] or "").lower()
        if match := _OF_INTEREST.fullmatch(name):
            major = match["rapids"] or match["cupy"] or _cuda_of(name, distribution)
            project, cuda = match["project"] or name, int(major) if major else None
            found.setdefault(name, Library(name, distribution.version, project, cuda))
    return sorted(found.values())


def _cuda_of(name: str, distribution: metadata.Distribution) -> str | None:
    if name == "cuda-bindings":
        return distribution.version.partition(".")[0]
    if name != "torch":
        return None
    if built := re.search(r"\+cu([0-9]{2})", distribution.version):
        return built[1]
    required = _REQUIRES_CUDA.search("\n".join(distribution.requires or ()))
    return required and (required[1] or required[2])


def driver_versions() -> dict[str, str | None]:
    """The driver's own version, and that of the newest CUDA that it runs."""
    number = ctypes.c_int()
    if probe.has_driver():
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    major, rest = divmod(number.value, 1000)
    return {
        "version": nvml.ask(lambda: nvml.optional(pynvml.nvmlSystemGetDriverVersion)),
        "cuda": f"{major}.{rest // 10}" if major else None,
    }


def check_driver(driver: dict[str, str | None]) -> Finding:
    if driver["cuda"]:
        version = driver["version"] or "NVML gives no version"
        return Finding("ok", "driver", f"{version}, for CUDA up to {driver['cuda']}")
    if driver["version"]:
        return Finding(
            "fault",
            "driver",
            f"NVML finds driver {driver['version']}, but libcuda.so.1 is missing",
            "In a container, add `compute` to NVIDIA_DRIVER_CAPABILITIES. Otherwise "
            "install the driver's compute libraries",
        )
    return Finding(
        "warning",
        "driver",
        "there is no NVIDIA driver, so workers here are CPU workers",
        "If the host has GPUs, install the driver, or start the container with --gpus",
    )


def check_libraries(libraries: list[Library], cuda: str | None) -> Iterator[Finding]:
    yield Finding(
        "ok", "libraries", ", ".join(f"{x.name} {x.version}" for x in libraries)
    )
    projects = {library.project for library in libraries}
    if absent := [
        f"{p} (for {use})" for p, use in _OPTIONAL.items() if p not in projects
    ]:
        yield Finding("note", "libraries", f"not installed: {', '.join(absent)}")
    if "rmm" in projects and "numba-cuda" not in projects:
        yield Finding(
            "warning",
            "libraries",
            "RMM is installed without numba-cuda, which Dask needs to send its buffers",
            "Install dask-gpusetup's extra `cu12` or `cu13`",
        )
    yield from _check_majors(libraries, int(cuda.partition(".")[0]) if cuda else None)


def _check_majors(libraries: list[Library], driver: int | None) -> Iterator[Finding]:
    topic = "CUDA versions"
    by_major, builds = defaultdict(list), defaultdict(list)
    bindings_matter = any(library.project in _USE_BINDINGS for library in libraries)
    for library in libraries:
        builds[library.project].append(library.name)
        if library.cuda and (bindings_matter or library.name != "cuda-bindings"):
            by_major[library.cuda].append(library.name)
    faults = [
        Finding(
            "fault",
            topic,
            f"{' and '.join(names)} are installed over each other",
            "Uninstall them all, and install one again",
        )
        for names in builds.values()
        if len(names) > 1
    ] + [
        Finding(
            "fault",
            topic,
            f"the driver runs CUDA {driver}, too old for {', '.join(names)} "
            f"(CUDA {major})",
            f"Upgrade the driver, or install their builds for CUDA {driver}",
        )
        for major, names in by_major.items()
        if driver and major > driver
    ]
    listed = "; ".join(f"CUDA {m}: {', '.join(n)}" for m, n in sorted(by_major.items()))
    if faults:
        yield from faults
    elif len(by_major) > 1:
        fix = "Install builds for one major version, so that they share a runtime"
        yield Finding("warning", topic, f"the libraries are mixed. {listed}", fix)
    elif by_major and driver:
        yield Finding("ok", topic, f"the driver runs {listed}")
