"""Ask the CUDA driver about the GPUs without starting CUDA in this process."""

from __future__ import annotations

import ctypes
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

from dask_gpusetup.errors import SetupError
from dask_gpusetup.hardware.cuda.fixes import fix_for
from dask_gpusetup.hardware.cuda.nvml import REPAIR_DRIVER
from dask_gpusetup.hardware.device import Device

# cuInit is slow on a large host whose driver is not in persistence mode.
_TIMEOUT_SECONDS = 120


def has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


@functools.cache
def probe(order: str, visible: str | None = None) -> tuple[Device, ...]:
    """The devices under this ``CUDA_DEVICE_ORDER`` and ``CUDA_VISIBLE_DEVICES``.

    Each one's ``index`` is its CUDA ordinal, and its UUID starts with ``GPU-`` even for
    a MIG instance, since the driver does not tell them apart.
    """
    if not has_driver():
        return ()
    env = {**os.environ, "CUDA_DEVICE_ORDER": order}
    env.pop("CUDA_VISIBLE_DEVICES", None)
    if visible is not None:
        env["CUDA_VISIBLE_DEVICES"] = visible
    script = Path(__file__).with_name("probe_script.py")
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-S", script],
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise SetupError(
            f"the CUDA driver did not answer within {_TIMEOUT_SECONDS} s", REPAIR_DRIVER
        ) from None
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        raise SetupError(
            f"the NVIDIA driver is broken ({lines[-1]})", fix_for(lines[-1])
        )
    found = json.loads(done.stdout)
    return tuple(Device(index, **fields) for index, fields in enumerate(found))
