"""Make a worker's set-up visible: to reports, the dashboard and Prometheus."""

from __future__ import annotations

import socket
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from dask_gpusetup.diagnostics import usage
from dask_gpusetup.diagnostics.worker_facts import publish_facts

if TYPE_CHECKING:
    from dask_gpusetup.runtime.worker_runtime import WorkerRuntime


def publish(runtime: WorkerRuntime) -> None:
    """Call this once for each worker. Its tasks pay nothing: all is read on demand."""
    publish_facts(runtime.worker, lambda: _heartbeat(runtime))
    # Where it is installed, Dask imports it in any case.
    if find_spec("prometheus_client"):
        from dask_gpusetup.diagnostics import metrics

        metrics.register()


def memory_pieces(runtime: WorkerRuntime) -> usage.Pieces:
    """The pieces that hold memory. The status of a third party's could be slow."""
    return {
        section: {
            "figures": step.plan.figures,
            "status": runtime.applied[section].status(),
        }
        for section in (usage.POOL, usage.SPILL)
        if (step := runtime.steps.get(section))
    }


def _heartbeat(runtime: WorkerRuntime) -> dict[str, Any]:
    """Enough to plot memory, and to place a worker that no longer answers."""
    gpu = None
    if device := runtime.slot and runtime.slot.device:
        gpu = {"index": device.index, "uuid": device.uuid, "model": device.name}
    return {
        "hostname": socket.gethostname(),
        "gpu": gpu,
        "memory": usage.bytes_by_tier(memory_pieces(runtime)),
    }
