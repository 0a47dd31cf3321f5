"""What to do about each of the CUDA driver's errors."""

from dask_gpusetup.hardware.cuda.nvml import REPAIR_DRIVER

_FIXES = {
    "CUDA_ERROR_OUT_OF_MEMORY": "Free memory on the GPU; `nvidia-smi` shows who has it",
    "CUDA_ERROR_DEVICE_UNAVAILABLE": (
        "The GPU's compute mode admits no further process: run one worker per GPU, "
        "or set `nvidia-smi -c DEFAULT`"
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


def fix_for(error_name: str) -> str:
    return _FIXES.get(error_name, REPAIR_DRIVER)
