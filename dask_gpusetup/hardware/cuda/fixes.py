"""What to do about each of the CUDA driver's errors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

import psutil

from dask_gpusetup.errors import SetupError
from dask_gpusetup.hardware.cuda import nvml
from dask_gpusetup.hardware.cuda.occupancy import GPUProcess, occupancy_of
from dask_gpusetup.hardware.device import Device

_UNAVAILABLE = "CUDA_ERROR_DEVICE_UNAVAILABLE"
_OTHERWISE = "leave the GPU out with --exclude-devices, or set `nvidia-smi -c DEFAULT`"

_FIXES = {
    "CUDA_ERROR_OUT_OF_MEMORY": "Free memory on the GPU; `nvidia-smi` shows who has it",
    _UNAVAILABLE: (
        "The GPU's compute mode admits no further process, and `nvidia-smi` shows "
        f"which one has it, perhaps your client: end that, {_OTHERWISE}"
    ),
    "CUDA_ERROR_NOT_INITIALIZED": (
        "CUDA cannot be used in a process forked after it started: "
        "start workers with `spawn`"
    ),
    # `nvidia-smi` works on a host that has any of the following.
    "CUDA_ERROR_NO_DEVICE": (
        "Check that this process may open /dev/nvidia*, and that CUDA has not failed "
        "to start in it before under another CUDA_VISIBLE_DEVICES"
    ),
    "CUDA_ERROR_STUB_LIBRARY": "Take the CUDA toolkit's `stubs` off LD_LIBRARY_PATH",
    "CUDA_ERROR_SYSTEM_NOT_READY": (
        "Start nvidia-fabricmanager, in the same version as the driver"
    ),
    "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE": (
        "Take the CUDA toolkit's `compat` libraries off the library path, or upgrade "
        "the host's driver"
    ),
    "CUDA_ERROR_MPS_CONNECTION_FAILED": (
        "Start the MPS control daemon, or unset CUDA_MPS_PIPE_DIRECTORY"
    ),
}


def fix_for(
    error_name: str, started_on: Callable[[], Sequence[str] | None] = lambda: None
) -> str:
    """Return the fix. ``started_on`` lists bare UUIDs, this process's own GPU first."""
    if error_name == _UNAVAILABLE:
        with suppress(SetupError, psutil.Error):
            if (uuids := started_on()) and (fix := _why_unavailable(f"GPU-{uuids[0]}")):
                return fix
    return _FIXES.get(error_name, nvml.REPAIR_DRIVER)


def _why_unavailable(uuid: str) -> str | None:
    found = nvml.ask(lambda: occupancy_of(uuid))
    if found and found.is_prohibited:
        return f"The compute mode of {uuid} admits no process at all: {_OTHERWISE}"
    if found and found.is_exclusive and found.processes:
        holder = _describe_holder(uuid, found.processes[0])
        return f"{uuid} admits one process, and is held by {holder}, {_OTHERWISE}"
    return None


def _describe_holder(uuid: str, holder: GPUProcess) -> str:
    # Not at the top: it is for Linux, and a client may be elsewhere.
    from dask_gpusetup.hardware.claims import claimed_shares, claims_directory

    name = f"process {holder.pid}"
    if holder.command:
        name += f" ({holder.command}, of {holder.user})"
    if holder.pid in [parent.pid for parent in psutil.Process().parents()]:
        return (
            f"{name}, which started this worker: your client itself. Keep the client "
            "from using that GPU"
        )
    if len(claimed_shares(Device(0, uuid, "", 0), claims_directory())) > 1:
        return f"{name}, and has several workers. Run one worker per GPU"
    return f"{name}, which is no worker: a client or another program. End it"
