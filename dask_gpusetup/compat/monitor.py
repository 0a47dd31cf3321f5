"""Dask's own GPU monitor."""

from __future__ import annotations

from typing import TYPE_CHECKING

import distributed.worker
from distributed.diagnostics import nvml

from dask_gpusetup.compat import private

if TYPE_CHECKING:
    from distributed import Worker


def refresh_gpu_monitor(worker: Worker, has_gpu: bool) -> None:
    """Correct what Dask's GPU monitor cached before the worker's GPU was chosen.

    With no GPU visible it would go on reporting the host's first.
    """
    monitor = worker.monitor
    if not monitor.gpu_name:
        return
    if has_gpu:
        found = nvml.one_time()
        monitor.gpu_name = found["name"]
        monitor.gpu_memory_total = found["memory-total"]
        monitor.update()
        if "rmm" in worker.metrics:
            _add_what_the_rmm_plot_needs(worker)
        return
    monitor.gpu_name = None
    for quantity in [name for name in monitor.quantities if name.startswith("gpu")]:
        del monitor.quantities[quantity]
    worker.metrics.pop("gpu", None)
    worker.startup_information.pop("gpu", None)


def _add_what_the_rmm_plot_needs(worker: Worker) -> None:
    # Dask adds these to its defaults when NVML starts, which in a new process is only
    # after the worker has copied them. Without them the worker's bar is empty.
    for own, name in [
        (worker.metrics, "DEFAULT_METRICS"),
        (worker.startup_information, "DEFAULT_STARTUP_INFORMATION"),
    ]:
        if default := private(distributed.worker, name).get("gpu"):
            own.setdefault("gpu", default)
