"""Fill a virtual environment, from the package index or from a folder of wheels."""

import json
import subprocess
import sys
import tomllib

from steps import Stop, run_logged

_HOUR = 3600
_RAPIDS = ("cuml", "cudf-polars")
_REPORTED = ("cuda-bindings", "cudf", "cupy", "dask", "distributed", "numba", "rmm")
_REPORTED += ("hypothesis", "jax", "nvidia-ml-py", "pytest", "torch", "ucxx")
_REPORTED += ("cuml", "nvidia-nccl", "raft-dask", "xgboost")
# What some tests or benchmarks need, by the start of a distribution's name.
_OPTIONAL = ("cudf", "cupy", "dask-cuda", "dask-cudf", "distributed-ucxx")
_OPTIONAL += ("hypothesis", "numba-cuda", "rmm", "torch", "xarray", "xgboost")
_OPTIONAL += _RAPIDS
# An older PyTorch brings NCCL for CUDA 12, whose files replace those for CUDA 13.
_TORCH = {"12": "torch>=2.5", "13": "torch>=2.11"}
_LIST = """
import importlib.metadata, json
print(json.dumps({d.name: d.version for d in importlib.metadata.distributions()}))
"""


def wanted(root, cuda, rapids=False):
    """What nothing runs without, and what single tests need, the most useful first."""
    headers = "sim-cu12" if cuda == "12" else "sim"
    required = [f"{root}[{headers}]", f"cuda-bindings=={cuda}.*"]
    required += ["pytest", "hypothesis", "numpy", "prometheus-client"]
    optional = [
        f"{root}[cu{cuda}]",
        f"cupy-cuda{cuda}x[ctk]",
        # Without floors, pip may settle on the empty releases that hold these names.
        "dask-cuda>=26.2",
        f"cudf-cu{cuda}>=26.2",
        f"dask-cudf-cu{cuda}>=26.2",
        f"{root}[ucx-cu{cuda}]",
        "dask[dataframe]",
        "xarray",
        "zarr",
    ]
    # PyTorch pins CUDA's libraries, on CUDA 12 to versions that cuML does not accept.
    if rapids:
        optional += [f"{name}-cu{cuda}[dask]>=26.10" for name in _RAPIDS]
    else:
        optional += [_TORCH[cuda], f"jax[cuda{cuda}]"]
    optional.append(f"xgboost-cu{cuda}>=3.2")
    return required, optional


def versions(python):
    done = subprocess.run([python, "-P", "-c", _LIST], capture_output=True, check=True)
    found = sorted(json.loads(done.stdout).items())
    return {
        name: version
        for name, version in found
        if name.replace("_", "-").startswith(_REPORTED)
    }


def absent(found):
    """What an environment with these versions lacks, as `Pip.install` would tell it."""
    names = [name.replace("_", "-") for name in found]
    return {
        start: "not in this Python, so what needs it is skipped"
        for start in _OPTIONAL
        if not any(name.startswith(start) for name in names)
    }


class Pip:
    """A new virtual environment in ``output``. With ``wheels`` it uses no network."""

    def __init__(self, output, wheels=None):
        self.python = output / "venv/bin/python"
        self._log = output / "install.log"
        # Isolated, since pip's own settings may name other places to look.
        offline = ["--isolated", "--no-index", "--find-links", wheels]
        self._source = offline if wheels else []
        self._log.write_text("")
        if self._run(sys.executable, "-m", "venv", "--clear", output / "venv"):
            raise Stop(f"Cannot make a virtual environment. See {self._log}.")

    def install(self, required, optional):
        """Returns the reason for each optional requirement that was left out."""
        return self._as_many_as_fit(["install"], required, optional)

    def download(self, root, required, optional, folder):
        """As `install`, but into a folder that also has what builds the project."""
        project = tomllib.loads((root / "pyproject.toml").read_text())
        required = [*required, *project["build-system"]["requires"]]
        return self._as_many_as_fit(["wheel", "-w", folder], required, optional)

    def _as_many_as_fit(self, action, required, optional):
        if not self._failure(action, [*required, *optional]):
            return {}
        if reason := self._failure(action, required):
            raise Stop(
                f"Cannot install what the tests need: {reason}. See {self._log}."
            )
        # These pin each other, so each is resolved together with all before it.
        taken, left_out = list(required), {}
        for requirement in optional:
            if reason := self._failure(action, [*taken, requirement]):
                left_out[requirement] = reason
            else:
                taken.append(requirement)
        return left_out

    def _failure(self, action, requirements):
        start = self._log.stat().st_size
        pip = [self.python, "-m", "pip", "--disable-pip-version-check", "--no-input"]
        if not self._run(*pip, *action, *self._source, *requirements):
            return None
        lines = self._log.read_bytes()[start:].decode(errors="replace").splitlines()
        errors = [line for line in lines if line.startswith("ERROR: ")] or lines
        # After a conflict, the last error is only a link to pip's manual.
        errors = [line for line in errors if "ResolutionImpossible" not in line]
        return (errors or ["pip failed"])[-1].removeprefix("ERROR: ").rstrip(".")

    def _run(self, *command):
        return run_logged(command, self._log, timeout=_HOUR)
