"""A stand-in for a kernel, since the simulator runs no GPU code."""

import ctypes
import os
from collections.abc import Mapping
from ctypes import byref, c_char_p, c_double, c_int, c_size_t, c_uint64, c_void_p
from typing import Any, SupportsInt

from dask_gpusetup.testing._machine import MACHINE_VARIABLE

# The errors after which cuda.h says that the process must be started anew.
_STICKY_ERRORS = (226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810)
_INVALID_VALUE = 1
_MAX_SECONDS = 86400


def queue_kernel(
    seconds: float = 0,
    writes: Mapping[int, Any] | None = None,
    *,
    stream: SupportsInt = 0,
    error: int | None = None,
) -> None:
    """Queue a kernel that takes some time and then writes bytes, and return at once.

    Call it in a process that runs on a :class:`Simulator`. As with the CUDA runtime, a
    thread that has no current context gets the primary one of device 0.

    Parameters
    ----------
    seconds
        How long the kernel occupies its stream.
    writes
        Bytes, or any object with the buffer protocol, by device address. They are
        copied now, and can be seen on the device only after a wait for the kernel.
    stream
        A stream's handle: 0 for the legacy default stream, 2 for the thread's own.
    error
        The CUDA error that the kernel ends with in place of writing, such as 700 for an
        illegal address. The process cannot use that GPU again.

    Raises
    ------
    RuntimeError
        If the process is not simulated, or the driver refuses the launch.
    ValueError
        If `seconds` or `error` is invalid, or a write lies outside an allocation.

    Examples
    --------
    >>> from dask_gpusetup.testing import Simulator, queue_kernel
    >>> def fail_a_kernel():
    ...     from cuda.bindings import driver
    ...
    ...     queue_kernel(0.1, error=700)
    ...     return driver.cuCtxSynchronize()[0].name
    >>> with Simulator(1) as sim:
    ...     sim.run(fail_a_kernel)
    'CUDA_ERROR_ILLEGAL_ADDRESS'
    """
    if not isinstance(seconds, int | float) or not 0 <= seconds <= _MAX_SECONDS:
        raise ValueError(f"seconds={seconds!r} must be from 0 to {_MAX_SECONDS}.")
    if error is not None and error not in _STICKY_ERRORS:
        raise ValueError(
            f"error={error!r} is not a CUDA error that a kernel can end with. "
            f"Choose from {', '.join(map(str, _STICKY_ERRORS))}."
        )
    given = {int(at): memoryview(data).tobytes() for at, data in (writes or {}).items()}
    contents = {address: data for address, data in given.items() if data}
    count, refused = len(contents), c_int()
    driver = _driver_with_context()
    status = driver.control_queue_kernel(
        c_void_p(int(stream)),
        c_double(seconds),
        int(error or 0),
        count,
        (c_uint64 * count)(*contents),
        (c_char_p * count)(*contents.values()),
        (c_size_t * count)(*map(len, contents.values())),
        byref(refused),
    )
    if status == _INVALID_VALUE:
        address, data = list(contents.items())[refused.value]
        raise ValueError(
            f"writes has {len(data)} bytes for {address:#x}, which do not lie within "
            "one allocation. Give an address in device, managed or pinned memory."
        )
    _check(driver, status)


def _driver_with_context() -> ctypes.CDLL:
    # Without the variable, loading by name might start a real driver.
    driver = ctypes.CDLL("libcuda.so.1") if MACHINE_VARIABLE in os.environ else None
    if driver is None or not hasattr(driver, "control_queue_kernel"):
        raise RuntimeError(
            "queue_kernel() needs the simulated driver, and this process was not "
            "started on it. Call it inside Simulator.run(), or in a worker's task."
        )
    context = c_void_p()
    _check(driver, driver.cuInit(0))
    _check(driver, driver.cuCtxGetCurrent(byref(context)))
    if not context:
        _check(driver, driver.cuDevicePrimaryCtxRetain(byref(context), 0))
        _check(driver, driver.cuCtxSetCurrent(context))
    return driver


def _check(driver: ctypes.CDLL, status: int) -> None:
    if status:
        name = c_char_p()
        driver.cuGetErrorName(status, byref(name))
        known = name.value.decode() if name.value else f"error {status}"
        raise RuntimeError(f"The kernel could not be queued: {known}.")
