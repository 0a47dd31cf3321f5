"""Make PyTorch and CuPy use the simulated CUDA runtime.

A copy of this file, beside the simulator's libraries, is the ``sitecustomize`` of every
Python process on the machine. It does nothing until a user of the runtime is imported,
and imports nothing of this package, which that Python may not have.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from types import ModuleType

# The module through which CuPy calls the runtime. It has NVIDIA's linked into it.
CUPY_MODULE = "cupy_backends.cuda.api.runtime"
CUPY_FOLDER = "cupy"
ADVICE = (
    "CuPy's own CUDA runtime does not work on simulated GPUs. Run "
    "`dask gpusetup simulate --build-cupy` once in this Python environment."
)

# The first runtime to be loaded serves the whole process. NVIDIA's pathfinder, which
# Numba uses, would load NVIDIA's unless it finds one there already.
_RUNTIME_USERS = ("torch", "cuda.pathfinder", CUPY_MODULE)
_CUPY_RANDOM = "cupy.random._generator_api"
_HERE = os.path.dirname(__file__)


def runtime_in(libraries: str) -> str:
    """Return the path of the simulated runtime, whose name has CUDA's version."""
    (name,) = (name for name in os.listdir(libraries) if name.startswith("libcudart"))
    return os.path.join(libraries, name)


def rebuilt_cupy(installed: str, libraries: str) -> str:
    """Return where the replacement of an installed `CUPY_MODULE` is kept."""
    import hashlib

    # The file's bytes stand for the versions of CuPy and Python, and for the platform.
    with open(installed, "rb") as module:
        digest = hashlib.sha256(module.read()).hexdigest()[:16]
    name = f"{digest}-cu{runtime_in(libraries).rpartition('.')[2]}.so"
    return os.path.join(os.path.dirname(libraries), CUPY_FOLDER, name)


def _load_runtime(libraries: str) -> None:
    import ctypes

    # LD_LIBRARY_PATH is not enough: PyTorch's RPATH outranks it.
    ctypes.CDLL(runtime_in(libraries), ctypes.RTLD_GLOBAL)


class _AdvisingLoader(ExtensionFileLoader):
    """Load CuPy's module as installed, and add the fix to each of its CUDA errors."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        error = module.CUDARuntimeError
        error.__str__ = lambda self: f"{self.args[0]}. {ADVICE}"
        # A client that is not simulated would rebuild the error without the advice.
        error.__reduce__ = lambda self: (RuntimeError, (str(self),))


class _RefusingLoader(ExtensionFileLoader):
    """Load CuPy's random generators, but refuse to start one."""

    def exec_module(self, module: ModuleType) -> None:
        def refuse(*args: object) -> None:
            raise RuntimeError("cupy.random: the GPU is simulated, and runs no kernel")

        super().exec_module(module)
        vars(module)["init_curand"] = refuse


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        libraries = os.path.dirname(_HERE)
        if name in _RUNTIME_USERS:
            _load_runtime(libraries)
        if name not in (CUPY_MODULE, _CUPY_RANDOM):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None:
            return None
        # CuPy's random generators and its CUB routines launch kernels through NVIDIA's
        # runtime and ignore the failure, so they would return unwritten memory.
        os.environ["CUPY_ACCELERATORS"] = ""
        if name == _CUPY_RANDOM:
            spec.loader = _RefusingLoader(name, spec.origin)
        elif os.path.exists(rebuilt := rebuilt_cupy(spec.origin, libraries)):
            spec.origin, spec.loader = rebuilt, ExtensionFileLoader(name, rebuilt)
        else:
            spec.loader = _AdvisingLoader(name, spec.origin)
        return spec


def _run_next_sitecustomize() -> None:
    """Run the ``sitecustomize`` that this one hides, if there is one."""
    # Under nested simulators, the others' copies of this file are passed over too.
    path = [
        entry
        for entry in sys.path
        if os.path.basename(entry) != os.path.basename(_HERE)
    ]
    spec = PathFinder.find_spec(__name__, path)
    if spec and spec.loader:
        from importlib.util import module_from_spec

        sys.modules[__name__] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    _run_next_sitecustomize()
