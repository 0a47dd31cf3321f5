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

from dask_gpusetup.compat.plugins import has_joined
from dask_gpusetup.errors import logger
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.hardware.device import Device, bare_uuid
from dask_gpusetup.model.stage import Stage
from dask_gpusetup.runtime.gate import Gate, TaskHooks, Ticket

_thread = threading.local()


def can_rebind(worker: Worker) -> bool:
    """Whether Dask's RMM metric has started the driver, and no GPU is in use yet."""
    started_by_dask = has_joined(worker) and "rmm" in worker.metrics
    return bool(started_by_dask and driver.started_on() and driver.is_unused())


def needs_rebinding(device: Device | None) -> bool:
    return bool(device and bare_uuid(device.uuid) in (driver.started_on() or [])[1:])


@contextmanager
def binding_threads(worker: Worker, gate: Gate, device: Device) -> Iterator[None]:
    """Make the worker's GPU the current device of its threads, and of new ones."""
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
        undo.enter_context(gate.hooked(Stage.DEVICE, TaskHooks(on_thread=_call_bound)))
        worker.executors["offload"].submit(_bind_thread)  # it has only one thread
        yield


def _call_bound(call: Callable[[], Any], ticket: Ticket | None) -> Any:
    _bind_thread()
    return call()


def _bind_thread() -> None:
    # Only once, so that a task's own choice of device lasts as it does elsewhere.
    if not getattr(_thread, "bound", False):
        driver.bind_thread()
        _thread.bound = True
