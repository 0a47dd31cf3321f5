"""Put a `SpillPolicy` into force on a worker."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from distributed import Worker

from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.model.plan import Applied
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.pieces.spill_policy import allocation_hooks, binding
from dask_gpusetup.pieces.spill_policy.allocator_upkeep import allocator_upkeep
from dask_gpusetup.pieces.spill_policy.out_of_memory import OnDemand
from dask_gpusetup.runtime import cudf_spilling
from dask_gpusetup.runtime.device_memory import DeviceMemory
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.spill.limits import AutoLimit, Limit
from dask_gpusetup.spill.statistics import SpillStatistics, Staying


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

    def limit_of(memory: DeviceMemory) -> Limit:
        if auto_fraction:
            return AutoLimit(auto_fraction, slot.memory, memory)
        return Limit(limit, memory)

    ordinals = () if inactive_because else driver.own_ordinals()
    runtime = WorkerRuntime.of(worker)
    memories = [runtime.memories[ordinal] for ordinal in ordinals]

    def make_room(ordinal: int, nbytes: int) -> bool:
        handler = ordinal in ordinals and runtime.memories[ordinal].on_out_of_memory
        return handler(nbytes, None) if handler else False

    limits = list(map(limit_of, memories))
    with ExitStack() as undo:
        if memories:
            undo.enter_context(cudf_spilling.configured(cudf_statistics))
        store = binding.bound_store(worker, slot.device is not None)
        undo.callback(store.retire)
        store.resume(limits or None, immutable=immutable, pinned_limit=pinned_limit)
        for n, memory in enumerate(memories):
            total = slot.devices[n].total_memory
            memory.on_out_of_memory = OnDemand(runtime, store, n, total)
            undo.callback(setattr, memory, "on_out_of_memory", None)
        if limits:
            undo.enter_context(allocation_hooks.asking(make_room))
            undo.enter_context(allocator_upkeep(runtime, store))
        else:  # a value that arrives may still need caches emptied, and caps raised
            store.tier.accounts[0].limit = Limit(None, runtime.memory)
        return Applied(
            undo=undo.pop_all().close,
            status=lambda: _status(
                store.statistics(), store.staying(), inactive_because
            ),
        )


def inactive(reason: str) -> Applied:
    return Applied(status=lambda: _status(SpillStatistics(), [], reason))


def _status(
    statistics: SpillStatistics, staying: list[Staying], reason: str | None
) -> dict[str, Any]:
    return {
        "stands-down": reason,
        **_dashed(vars(statistics)),
        "by-device": [_dashed(gpu._asdict()) for gpu in statistics.by_device],
        "staying-bytes": sum(each.nbytes for each in staying),
        "problems": [_problem(staying)] if staying else [],
    }


def _problem(staying: list[Staying]) -> dict[str, str]:
    causes = (each.describe() for each in staying[:3])
    fixes = dict.fromkeys(each.fix for each in staying[:3])
    return {"kind": "stays", "cause": ", and ".join(causes), "fix": ". ".join(fixes)}


def _dashed(figures: dict[str, Any]) -> dict[str, Any]:
    return {name.replace("_", "-"): value for name, value in figures.items()}
