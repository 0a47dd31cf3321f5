"""Dask's own GPU monitor, and a worker's metrics."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import dask
import distributed.worker
import pynvml
from distributed import Worker
from distributed.diagnostics import nvml as dask_nvml

from dask_gpusetup.compat import private
from dask_gpusetup.compat.patch import patched
from dask_gpusetup.errors import logger
from dask_gpusetup.hardware import inventory
from dask_gpusetup.hardware.cuda import driver, nvml

_ENABLED = "distributed.diagnostics.nvml"
#: In a worker with several GPUs: each one's last utilisation in percent, by position.
_utilisations: dict[int, int] = {}


def set_metric(
    worker: Worker, name: str, metric: Callable[[Worker], Any] | None
) -> None:
    """Add a metric to the worker's heartbeats, or with ``None`` remove it."""
    worker.metrics = _with(worker.metrics, name, metric)


def _with(mapping: Mapping[str, Any], name: str, value: Any) -> dict[str, Any]:
    # A new dict: a heartbeat awaits while it loops over the old one.
    return {k: v for k, v in {**mapping, name: value}.items() if v is not None}


def monitor_would_fail() -> bool:
    """Whether Dask's GPU monitor would crash a server that is built in this process.

    It passes the first entry of ``CUDA_VISIBLE_DEVICES`` to NVML unchanged, or else
    asks about GPU 0, and survives no error but "not supported".
    """
    first = os.environ.get(inventory.VISIBLE, "").partition(",")[0] or "0"
    return bool(dask.config.get(_ENABLED)) and nvml.refuses(first)


def guard_gpu_monitor() -> None:
    """Call this before building a server, so that its GPU monitor cannot crash it.

    HTCondor writes UUID prefixes, Slurm may write ``NoDevFiles``, and a container that
    has a MIG instance may not ask about its card. So ``CUDA_VISIBLE_DEVICES`` is
    rewritten with full UUIDs. If that does not help, the monitor is turned off.
    """
    if monitor_would_fail():
        devices = inventory.visible_devices()
        os.environ.update(inventory.visibility_variables(devices, by_uuid=True))
        if monitor_would_fail():
            dask.config.set({_ENABLED: False})


def refresh_gpu_monitor(worker: Worker, has_gpu: bool) -> None:
    """Correct what Dask's GPU monitor cached before the worker's GPU was chosen.

    With no GPU visible it would go on reporting the host's first. This never raises.
    """
    try:
        if worker.monitor.gpu_name and has_gpu:
            _read_again(worker)
            return
    except Exception as error:  # any of NVML's or of Dask's. It is only a monitor.
        logger.warning("Dask's GPU monitor is turned off: %r", error)
    monitor = worker.monitor
    monitor.gpu_name = None
    for quantity in [name for name in monitor.quantities if name.startswith("gpu")]:
        del monitor.quantities[quantity]
    if not has_gpu:
        set_metric(worker, "gpu", None)
        worker.startup_information = _with(worker.startup_information, "gpu", None)


def gpu_utilisations(worker: Worker) -> dict[int, float]:
    """Return the monitor's last readings, from 0 to 1, by a GPU's place in the slot.

    A MIG instance gives none, and neither does a monitor that is turned off.
    """
    readings = worker.monitor.quantities.get("gpu_utilization")
    if not readings or readings[-1] is None:
        return {}
    percentages = _utilisations or {0: int(readings[-1])}
    return {position: percent / 100 for position, percent in percentages.items()}


def _read_again(worker: Worker) -> None:
    if len(driver.own_ordinals()) > 1:
        _count_all_own_gpus()
    found = dask_nvml.one_time()
    worker.monitor.gpu_name = found["name"]
    worker.monitor.gpu_memory_total = found["memory-total"]
    worker.monitor.update()
    if "rmm" in worker.metrics and "gpu" not in worker.metrics:
        # Dask's RMM plot needs these. Dask adds them to its defaults when NVML starts,
        # which in a new process is only after the worker has copied the defaults.
        set_metric(
            worker, "gpu", private(distributed.worker, "DEFAULT_METRICS").get("gpu")
        )
        at_start = private(distributed.worker, "DEFAULT_STARTUP_INFORMATION").get("gpu")
        worker.startup_information = _with(worker.startup_information, "gpu", at_start)


@functools.cache
def _count_all_own_gpus() -> ExitStack:
    """Make Dask's readings cover all of the worker's GPUs, and not just the first.

    That lasts as long as the process, like its choice of GPUs.
    """
    patches = ExitStack()
    patches.enter_context(patched(dask_nvml, "one_time", _one_time))
    patches.enter_context(patched(dask_nvml, "real_time", _real_time))
    return patches


def _one_time(stock: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    found, others = stock(), _of_other_gpus(pynvml.nvmlDeviceGetMemoryInfo)
    if found["memory-total"] is not None:
        found["memory-total"] += sum(memory.total for memory in others.values())
    return found


def _real_time(stock: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return the sum of the memory in use, and the mean utilisation."""
    found, others = stock(), _of_other_gpus(pynvml.nvmlDeviceGetMemoryInfo)
    if found["memory-used"] is not None:
        found["memory-used"] += sum(memory.used for memory in others.values())
    if found["utilization"] is not None:
        rates = _of_other_gpus(pynvml.nvmlDeviceGetUtilizationRates)
        _utilisations.clear()
        _utilisations[0] = found["utilization"]
        _utilisations.update((position, rate.gpu) for position, rate in rates.items())
        found["utilization"] = sum(_utilisations.values()) // len(_utilisations)
    return found


def _of_other_gpus(query: Callable[[Any], Any]) -> dict[int, Any]:
    """Run ``query`` on each of the worker's GPUs but the first; return by position."""
    names = os.environ.get(inventory.VISIBLE, "").split(",")

    def ask(name: str) -> Any:
        if name.isdecimal():
            return query(pynvml.nvmlDeviceGetHandleByIndex(int(name)))
        return query(pynvml.nvmlDeviceGetHandleByUUID(name))

    answers = (nvml.optional(ask, n) for n in names[1 : len(driver.own_ordinals())])
    return {at: answer for at, answer in enumerate(answers, 1) if answer is not None}
