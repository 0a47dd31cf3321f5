"""Functions that tests run inside workers."""

import ctypes
import uuid

UPSTREAM = "tests.on_worker:driver_backed"


def driver_uuid():
    """The GPU that CUDA really computes on, asked without this package."""
    cuda, found = ctypes.CDLL("libcuda.so.1"), ctypes.create_string_buffer(16)
    if cuda.cuInit(0):
        return None
    assert cuda.cuDeviceGetUuid_v2(found, 0) == 0
    return f"GPU-{uuid.UUID(bytes=found.raw)}"


def driver_backed():
    """An RMM base resource on the driver API, since the runtime API needs a GPU."""
    from rmm import mr

    from dask_gpusetup.hardware import driver

    def allocate(nbytes, stream):
        with driver.current_context():
            status, pointer = driver.api().cuMemAlloc(nbytes)
        if status:
            raise MemoryError(status.name)
        return int(pointer)

    def free(pointer, nbytes, stream):
        with driver.current_context():
            driver.call("cuMemFree", pointer)

    return mr.CallbackMemoryResource(allocate, free)
