"""Give a running stock worker a GPU of its own after Dask itself has started CUDA.

Wherever RMM is installed, a worker's first heartbeat asks it for its pool. That fixes
the order of the devices before any plugin can arrive, but uses none of them. So the
chosen GPU cannot become device 0, but it can become every thread's current device.
"""

from __future__ import annotations

import concurrent.futures
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from distributed import Worker, threadpoolexecutor

from dask_gpusetup.compat.plugins import has_joined
from dask_gpusetup.errors import logger
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.hardware.device import Device, bare_uuid

_THREAD_POOLS = (
    concurrent.futures.ThreadPoolExecutor,
    threadpoolexecutor.ThreadPoolExecutor,
)
_thread = threading.local()


def late_move(worker: Worker) -> Callable[[Device], None] | None:
    """A function that moves ``worker`` to a device, if it is in that position."""
    started_by_dask = has_joined(worker) and "rmm" in worker.metrics
    if started_by_dask and driver.started_on() and driver.is_unused():
        return functools.partial(_move, worker)
    return None


def _move(worker: Worker, device: Device) -> None:
    if bare_uuid(device.uuid) not in (driver.started_on() or [])[1:]:
        return
    driver.move_to(bare_uuid(device.uuid))
    _bind_thread()
    _bind_new_threads()
    for executor in worker.executors.values():
        if isinstance(executor, _THREAD_POOLS):
            submit: Callable[..., Any] = executor.submit
            vars(executor)["submit"] = functools.partial(submit, _call_bound)
    logger.warning(
        "%s is this worker's current device, but is CUDA's device %d, not 0, since "
        "Dask's RMM metric had started CUDA. If your code names device 0, start the "
        "worker with --preload dask_gpusetup.",
        device,
        driver.own_ordinal(),
    )


def _bind_thread() -> None:
    # Only once, so that a task's own choice of device lasts as it does elsewhere.
    if not getattr(_thread, "bound", False):
        driver.call("cuCtxSetCurrent", driver.primary_context())
        _thread.bound = True


def _call_bound(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _bind_thread()
    return function(*args, **kwargs)


def _bind_new_threads() -> None:
    # The profile function is the one hook that Python runs at a thread's start.
    profiler = threading.getprofile()

    def on_start(*_: object) -> None:
        sys.setprofile(profiler)
        # CUDA does not work in a forked child, whose threads must still run.
        if driver.started_on():
            _bind_thread()

    threading.setprofile(on_start)
