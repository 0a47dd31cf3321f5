"""Give a running stock worker a GPU of its own after Dask has started the driver.

Wherever RMM is installed, a worker's first heartbeat asks it for its pool. That fixes
the order of the devices before any plugin can arrive, but uses none of them. So the
chosen GPU cannot become device 0, but it can become every thread's current device.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from distributed import Worker

from dask_gpusetup.compat.patch import patched
from dask_gpusetup.compat.plugins import has_joined
from dask_gpusetup.compat.store import thread_pools
from dask_gpusetup.errors import logger
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.hardware.device import Device, bare_uuid

_thread = threading.local()


def can_rebind(worker: Worker) -> bool:
    """Whether Dask's RMM metric has started the driver, and no GPU is in use yet."""
    started_by_dask = has_joined(worker) and "rmm" in worker.metrics
    return bool(started_by_dask and driver.started_on() and driver.is_unused())


def needs_rebinding(device: Device | None) -> bool:
    return bool(device and bare_uuid(device.uuid) in (driver.started_on() or [])[1:])


@contextmanager
def binding_threads(worker: Worker, device: Device) -> Iterator[None]:
    """Make the process's own device current in the worker's threads and new ones."""
    logger.warning(
        "%s is this worker's current device, but is device %d, not 0, since Dask's RMM "
        "metric had started CUDA. If your code names device 0, register "
        "setup.nanny_plugin() instead, or start the worker with "
        "--preload dask_gpusetup.",
        device,
        driver.own_ordinal(),
    )
    profiler = threading.getprofile()

    def on_thread_start(*_: object) -> None:
        sys.setprofile(profiler)
        # The driver does not work in a forked child, whose threads must still run.
        if driver.started_on():
            _bind_thread()

    with ExitStack() as undo:
        # The profile function is the one hook that Python runs at a thread's start.
        threading.setprofile(on_thread_start)
        undo.callback(threading.setprofile, profiler)
        for executor in thread_pools(worker):
            undo.enter_context(patched(executor, "submit", _submit))
        yield


def _submit(submit: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return submit(_call_bound, *args, **kwargs)


def _call_bound(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _bind_thread()
    return function(*args, **kwargs)


def _bind_thread() -> None:
    # Only once, so that a task's own choice of device lasts as it does elsewhere.
    if not getattr(_thread, "bound", False):
        driver.bind_thread()
        _thread.bound = True
