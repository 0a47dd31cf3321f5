"""What this host has, found out before anything is installed."""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

from steps import Stop

_FIX = "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES; a container needs `--gpus all`."


def find_gpus(root, timeout):
    """The GPUs that CUDA can use here. Having none is a failure."""
    command = [
        sys.executable,
        "-P",
        root / "dask_gpusetup/hardware/cuda/probe_script.py",
    ]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        raise Stop(f"No GPU was found: the driver does not answer. {_FIX}") from None
    if done.returncode:
        reason = (done.stderr.strip().splitlines() or ["the driver crashed"])[-1]
        raise Stop(f"No GPU was found ({reason}). {_FIX}")
    if not (gpus := json.loads(done.stdout)):
        raise Stop(f"No GPU was found. {_FIX}")
    return gpus


def is_simulated():
    return "GPUSETUP_SIMULATED_MACHINE" in os.environ


def cuda_version():
    """The newest CUDA that the driver supports, as ``(major, minor)``."""
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def wheel_series(cuda):
    if cuda[0] < 12:
        raise Stop(f"The driver supports only CUDA {cuda[0]}. Upgrade it to 12 or 13.")
    return "12" if cuda[0] == 12 else "13"


def environment(python, root):
    """The variables for tests and benchmarks."""
    env = dict(os.environ)
    # Under CI, a test fails for want of a package. Here it is to be skipped.
    env.pop("CI", None)
    for name, first in {"PATH": Path(python).parent, "PYTHONPATH": root}.items():
        env[name] = os.pathsep.join(filter(None, [str(first), env.get(name)]))
    return env
