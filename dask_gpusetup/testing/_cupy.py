"""Compile CuPy's module of runtime calls against the simulated runtime.

The result is kept in the user's cache, where ``_startup.py`` finds it. The installed
CuPy is only read.
"""

import importlib.metadata
import importlib.util
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
from pathlib import Path

from dask_gpusetup.testing import _build
from dask_gpusetup.testing._build import SimulatorUnavailableError
from dask_gpusetup.testing._generate import cuda_version
from dask_gpusetup.testing._startup import CUPY_MODULE, rebuilt_cupy, runtime_in

_MODULE_PATH = CUPY_MODULE.replace(".", "/")


def cupy_is_built() -> bool:
    """Tell whether CuPy is installed, and works on the simulator."""
    installed = _installed_module()
    return installed is not None and _target(installed).exists()


def build_cupy() -> Path:
    """Return the compiled module, fetching CuPy's source with pip if need be."""
    cuda = cuda_version(_build.find_headers())
    wanted = f"cupy-cuda{cuda // 1000}x"
    installed = _installed_module()
    if installed is None:
        raise SimulatorUnavailableError(
            f"CuPy for CUDA is not installed. Run `pip install {wanted}` first."
        )

    def build(output: Path) -> None:
        version = _cupy_version(installed, wanted)
        compiler = _build.find_compiler("C++")
        source = _fetch(version, scratch=output.parent)
        _compile(source, cuda, compiler, output)

    target = _target(installed)
    _build.build_once(target, build)
    return target


def _installed_module() -> Path | None:
    return _build.on_path(_MODULE_PATH + sysconfig.get_config_var("EXT_SUFFIX"))


def _target(installed: Path) -> Path:
    return Path(rebuilt_cupy(str(installed), str(_build.libraries())))


def _cupy_version(installed: Path, wanted: str) -> str:
    site = installed.parents[_MODULE_PATH.count("/")]
    for found in importlib.metadata.distributions(path=[str(site)]):
        name = found.name.replace("_", "-")
        if name in ("cupy", wanted):
            return found.version
        if re.match("cupy-(cuda|rocm)", name):
            raise SimulatorUnavailableError(
                f"{name} is installed, but the simulator follows the installed CUDA "
                f"headers, and needs {wanted}. Install that in its place."
            )
    raise SimulatorUnavailableError(
        f"The CuPy in {site} has no record of its version. Reinstall {wanted}."
    )


def _fetch(version: str, scratch: Path) -> Path:
    """Unpack CuPy's source, and install the Cython that it asks for, in `scratch`."""
    pip = [sys.executable, "-m", "pip"]
    if importlib.util.find_spec("pip") is None:  # as in an environment made by uv
        _run([sys.executable, "-m", "venv", "pip"], scratch, "Install pip.")
        pip[0] = str(scratch / "pip/bin/python")
    fix = (
        f"pip must reach an index that has Cython and the source of CuPy {version}. "
        "If it lists only other versions, install CuPy's wheel of one of those."
    )
    download = ["download", "--no-deps", "--no-binary", "cupy", "--dest", str(scratch)]
    # pip runs CuPy's setup.py, which without this variable looks for a CUDA toolkit.
    _run([*pip, *download, f"cupy=={version}"], None, fix, CUPY_INSTALL_USE_STUB="1")
    (archive,) = scratch.glob("cupy-*.tar.gz")
    source = scratch / archive.name.removesuffix(".tar.gz")
    with tarfile.open(archive) as tar:
        # Early releases of Python 3.11 have no filters.
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(scratch)
    project = tomllib.loads((source / "pyproject.toml").read_text(encoding="utf-8"))
    requires = [*project["build-system"]["requires"], "Cython"]
    cython = next(entry for entry in requires if entry.lower().startswith("cython"))
    install = [
        "install",
        "--no-compile",
        "--no-user",
        "--target",
        str(scratch / "tools"),
    ]
    _run([*pip, *install, cython], None, fix)
    return source


def _compile(source: Path, cuda: int, compiler: list[str], output: Path) -> None:
    # The constants and directives are those of CuPy's own build.
    constants = (
        f"CUPY_CUDA_VERSION={cuda},CUPY_HIP_VERSION=0,CUPY_USE_CUDA_PYTHON=False"
    )
    translate = [
        *(sys.executable, "-m", "cython", "-3", "--cplus", "-I", "."),
        *("-E", constants),
        *("-X", "binding=False,c_api_binop_methods=True,embedsignature=True"),
        f"{_MODULE_PATH}.pyx",
    ]
    fix = "Try another release of CuPy: 14 is known to work."
    _run(translate, source, fix, PYTHONPATH=str(source.with_name("tools")))
    link = [
        *compiler,
        *("-O0", "-w", "-fPIC", "-shared", '-DCYTHON_EXTERN_C=extern "C"'),
        *("-I", sysconfig.get_path("include")),
        *("-I", str(_build.find_headers().cuda.parent)),
        *("-I", str(_build.RUNTIME_SOURCES / "include")),
        f"{_MODULE_PATH}.cpp",
        runtime_in(str(_build.libraries())),
        *("-o", str(output)),
    ]
    _run(link, source, "Install Python's headers, and set CXX to a GCC or Clang.")


def _run(command: list[str], directory: Path | None, fix: str, **env: str) -> None:
    done = subprocess.run(
        command,
        cwd=directory,
        env={**os.environ, **env},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise SimulatorUnavailableError(
            f"{done.stdout}Cannot build CuPy for the GPU simulator: "
            f"`{shlex.join(command)}` failed. {fix}"
        )
