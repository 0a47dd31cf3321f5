"""``dask_gpusetup_*`` on a worker's ``/metrics`` page.

The values are read when the page is, so tasks pay nothing for them.
"""

from __future__ import annotations

import functools
import os
import socket
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import REGISTRY
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dask_gpusetup.diagnostics import usage
from dask_gpusetup.errors import logger
from dask_gpusetup.model.piece import is_inactive
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime

_PREFIX = "dask_gpusetup_"
_TRAFFIC = {
    "count": ("spill_copies", "Copies off the device (spill) and back (unspill)."),
    "bytes": ("spill_bytes", "Bytes copied off the device and back."),
    "seconds": ("spill_seconds", "Time taken by copies off the device and back."),
}
_OF_EACH_GPU = {
    "slot": "The worker's share of the GPU.",
    "cap": "The most that MemoryShare lets a library allocate on the GPU.",
    "data": "Device data on the GPU.",
    "limit": "Data on the GPU above this is spilled.",
    "pool-allocated": "Bytes in use in the GPU's RMM pool.",
    "pool-reserved": "Bytes that the RMM pool has taken from the GPU.",
}


class SetupCollector(Collector):
    """Reports the process's newest worker, since a process has only one registry."""

    def __init__(self) -> None:
        self.runtimes: list[WorkerRuntime] = []

    def describe(self) -> list[Metric]:
        # Or else registering would collect, in the middle of the worker's start.
        return []

    def collect(self) -> Iterator[Metric]:
        runtime = self.runtimes[-1] if self.runtimes else None
        if runtime is None or runtime.slot is None:
            return
        try:
            yield from _identity(runtime)
            pieces = usage.memory_pieces(runtime)
            yield from _memory(pieces)
            yield from _by_gpu(runtime, pieces)
        except Exception:
            # Do not raise: that would also lose Dask's metrics, on the same page.
            logger.exception("Could not collect the set-up's metrics")


@functools.cache
def register() -> SetupCollector:
    collector = SetupCollector()
    REGISTRY.register(collector)
    return collector


def _identity(runtime: WorkerRuntime) -> Iterator[Metric]:
    assert runtime.slot is not None
    slot = runtime.slot
    labels = {
        "worker": str(runtime.worker.name),
        "host": socket.gethostname(),
        "group": os.environ.get("GPUSETUP_GROUP", ""),
        "gpu": str(slot.device.index) if slot.device else "",
        "uuid": slot.device.uuid if slot.device else "",
        "model": slot.device.name if slot.device else "",
    }
    info = GaugeMetricFamily(
        f"{_PREFIX}worker_info", "The worker and its first GPU.", labels=list(labels)
    )
    info.add_metric(list(labels.values()), 1)
    yield info

    pieces = GaugeMetricFamily(
        f"{_PREFIX}piece_in_force",
        "1 for each active piece, and 0 for an inactive one.",
        labels=["piece", "asked"],
    )
    for section, step in runtime.active.steps.items():
        idle = is_inactive(step.piece, step.slot) or step.plan.figures.get(
            "stands-down"
        )
        pieces.add_metric([section, repr(step.piece)], 0 if idle else 1)
    yield pieces
    total = slot.memory * len(slot.devices)
    yield from _gauge("slot_bytes", "The worker's share of its GPUs.", total)


def _by_gpu(runtime: WorkerRuntime, pieces: usage.Pieces) -> Iterator[Metric]:
    assert runtime.slot is not None
    slot, labels = runtime.slot, ["device", "gpu", "uuid", "model"]
    families = {
        key: GaugeMetricFamily(
            f"{_PREFIX}gpu_{key.replace('-', '_')}_bytes", meaning, labels=labels
        )
        for key, meaning in _OF_EACH_GPU.items()
    }
    for at, (gpu, cap) in enumerate(
        zip(slot.devices, usage.caps(runtime), strict=False)
    ):
        sizes = usage.on_gpu(pieces, at) | {"slot": slot.memory, "cap": cap}
        for key, nbytes in sizes.items():
            if nbytes is not None:
                families[key].add_metric(
                    [str(at), str(gpu.index), gpu.uuid, gpu.name], nbytes
                )
    yield from (family for family in families.values() if family.samples)


def _memory(pieces: usage.Pieces) -> Iterator[Metric]:
    pool = usage.pool_use(pieces) or {}
    for name, meaning in [
        ("allocated", "Bytes in use in the RMM pool."),
        ("reserved", "Bytes that the RMM pool has taken from the device."),
        ("maximum", "The most that the RMM pool may grow to."),
    ]:
        yield from _gauge(f"pool_{name}_bytes", meaning, pool.get(name))

    if tiers := usage.bytes_by_tier(pieces):
        meaning = "Device data, by where it is now."
        yield _by("tier", GaugeMetricFamily, "data_bytes", meaning, tiers)
    if traffic := usage.spill_traffic(pieces):
        limit = pieces[usage.SPILL]["status"].get("limit")
        yield from _gauge("device_limit_bytes", "Data above this is spilled.", limit)
        for unit, (name, meaning) in _TRAFFIC.items():
            totals = {way: amounts[unit] for way, amounts in traffic.items()}
            yield _by("direction", CounterMetricFamily, name, meaning, totals)


def _gauge(name: str, meaning: str, value: float | None) -> Iterator[Metric]:
    if value is not None:
        yield GaugeMetricFamily(_PREFIX + name, meaning, value=value)


def _by(
    label: str, kind: Any, name: str, meaning: str, values: Mapping[str, float]
) -> Metric:
    family = kind(_PREFIX + name, meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    found: Metric = family
    return found
