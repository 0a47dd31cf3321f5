"""Make a worker's set-up visible: to reports, the dashboard and Prometheus."""

from __future__ import annotations

import socket
from importlib.util import find_spec
from typing import Any

from dask_gpusetup.compat.monitor import set_metric
from dask_gpusetup.diagnostics import usage
from dask_gpusetup.diagnostics.worker_facts import NAME, describe
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime


def publish(runtime: WorkerRuntime) -> None:
    """Call this once for each worker. Its tasks pay nothing: all is read on demand."""
    worker = runtime.worker
    # With this handler the worker answers a report without being sent code.
    worker.handlers[NAME] = lambda: describe(worker)
    set_metric(worker, NAME, lambda _: _heartbeat(runtime))
    # This is optional, but where it is installed Dask imports it in any case.
    if find_spec("prometheus_client"):
        from dask_gpusetup.diagnostics import metrics

        shown = metrics.register().runtimes
        shown.append(runtime)
        runtime.on_close.callback(shown.remove, runtime)


def _heartbeat(runtime: WorkerRuntime) -> dict[str, Any]:
    """Return enough to plot memory, and to place a worker that no longer answers."""
    gpu = None
    if device := runtime.slot and runtime.slot.device:
        gpu = {"index": device.index, "uuid": device.uuid, "model": device.name}
    return {
        "hostname": socket.gethostname(),
        "gpu": gpu,
        "memory": usage.bytes_by_tier(usage.memory_pieces(runtime)),
    }
