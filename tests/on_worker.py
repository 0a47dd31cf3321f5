"""Functions that tests run inside workers."""

import ctypes
import uuid

UPSTREAM = "tests.on_worker:driver_backed"


def driver_uuid(ordinal=0):
    """The GPU that CUDA really computes on, asked without this package."""
    cuda, found = ctypes.CDLL("libcuda.so.1"), ctypes.create_string_buffer(16)
    if cuda.cuInit(0):
        return None
    assert cuda.cuDeviceGetUuid_v2(found, ordinal) == 0
    return f"GPU-{uuid.UUID(bytes=found.raw)}"


def driver_backed():
    """An RMM base resource on the driver API, since the runtime API needs a GPU."""
    from rmm import mr

    from dask_gpusetup.hardware.cuda import driver

    ordinal = driver.current_ordinal()

    def allocate(nbytes, stream):
        with driver.current_context(ordinal):
            status, pointer = driver.api().cuMemAlloc(nbytes)
        if status:
            raise MemoryError(status.name)
        return int(pointer)

    def free(pointer, nbytes, stream):
        with driver.current_context(ordinal):
            driver.call("cuMemFree", pointer)

    return mr.CallbackMemoryResource(allocate, free)


def allocate(nbytes):
    """Allocate from whatever resource RMM has for device 0."""
    from rmm import mr

    return mr.get_per_device_resource(0).allocate(nbytes)


def free(pointer, nbytes):
    from rmm import mr

    mr.get_per_device_resource(0).deallocate(pointer, nbytes)


def current_uuid():
    """The GPU of this thread's context, or else the one that CUDA would start on."""
    cuda, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    cuda.cuCtxGetDevice(ctypes.byref(device))
    return driver_uuid(device.value)
