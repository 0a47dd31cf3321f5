"""Put a `SpillPolicy` into force on a worker."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from distributed import Worker

from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.model.plan import Applied
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.pieces.spill_policy import binding, spill_cudf
from dask_gpusetup.pieces.spill_policy.allocator_upkeep import allocator_upkeep
from dask_gpusetup.pieces.spill_policy.out_of_memory import OnDemand
from dask_gpusetup.runtime.device_memory import DeviceMemory
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.spill.limits import AutoLimit, CappedLimit, Limit
from dask_gpusetup.spill.statistics import SpillStatistics


def install(
    worker: Worker,
    slot: Slot,
    *,
    inactive_because: str | None,
    limit: int | None,
    auto_fraction: float | None,
    cudf_statistics: int | None,
    immutable: bool,
    pinned_limit: int,
) -> Applied:
    """Give the worker its store, with a device tier unless that is to be inactive.

    An ``auto_fraction`` takes the place of ``limit``. With ``cudf_statistics`` of None,
    cuDF's own spilling stays off.
    """

    def limit_of(ordinal: int, memory: DeviceMemory) -> Limit:
        if auto_fraction:
            return AutoLimit(
                auto_fraction,
                lambda: memory.share or slot.memory,
                lambda: driver.free_memory(ordinal),
                lambda: memory.pool,
                ordinal,
            )
        if limit is None:
            return Limit(None)
        return CappedLimit(limit, lambda: memory.share)

    ordinals = () if inactive_because else driver.own_ordinals()
    memories = [WorkerRuntime.of(worker).memories[ordinal] for ordinal in ordinals]
    limits = list(map(limit_of, ordinals, memories))
    with ExitStack() as undo:
        if cudf_statistics is not None and memories:
            undo.enter_context(spill_cudf.spilling(cudf_statistics, memories[0]))
        store = binding.bound_store(worker, slot.device is not None)
        undo.callback(store.retire)
        store.resume(limits or None, immutable=immutable, pinned_limit=pinned_limit)
        if limits:
            undo.enter_context(allocator_upkeep(worker, store, memories))
        has_cudf = cudf_statistics is not None
        for n, memory in enumerate(memories):
            memory.on_out_of_memory = OnDemand(worker, store, n, memory, has_cudf)
            undo.callback(setattr, memory, "on_out_of_memory", None)
        return Applied(
            undo=undo.pop_all().close,
            status=lambda: _status(store.statistics(), inactive_because),
        )


def inactive(reason: str) -> Applied:
    return Applied(status=lambda: _status(SpillStatistics(), reason))


def _status(statistics: SpillStatistics, reason: str | None) -> dict[str, Any]:
    each = [_dashed(gpu._asdict()) for gpu in statistics.by_device]
    return {"stands-down": reason, **_dashed(vars(statistics)), "by-device": each}


def _dashed(figures: dict[str, Any]) -> dict[str, Any]:
    return {name.replace("_", "-"): value for name, value in figures.items()}
