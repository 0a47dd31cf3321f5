"""A device tier on top of the worker's own store."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass
from typing import Any

from dask.utils import format_bytes
from distributed import Worker
from distributed.system import MEMORY_LIMIT

from dask_gpusetup import values
from dask_gpusetup.errors import ConfigError, SetupError, logger
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.model.plan import Applied, Plan
from dask_gpusetup.model.sizes import Size, parse_size, to_bytes
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.model.stage import Stage
from dask_gpusetup.pieces.spill_policy import binding, spill_cudf
from dask_gpusetup.pieces.spill_policy.allocator_upkeep import allocator_upkeep
from dask_gpusetup.pieces.spill_policy.out_of_memory import OnDemand
from dask_gpusetup.runtime.device_memory import DeviceMemory
from dask_gpusetup.runtime.plugin import Piece
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.spill.limits import AutoLimit, CappedLimit, Limit
from dask_gpusetup.spill.statistics import SpillStatistics

#: The part of its memory that ``"auto"`` lets stored values fill. Tasks get the rest.
AUTO_FRACTION = 0.8


@dataclass(frozen=True, repr=False)
class SpillPolicy(Piece):
    """Spill values from the GPU to the host, and from there to Dask's disk tier.

    The piece also delivers device values to workers and clients that have no GPU, and
    so it has a job on a CPU worker too.

    Parameters
    ----------
    device_limit
        How much of each GPU stored values may fill. ``"auto"`` is 0.8 of the least
        of the slot, the `MemoryShare` and the pool's maximum, and less while free
        memory is short.
        With ``None``, values spill only when an allocation fails.
    cudf
        Leave cuDF's objects to cuDF's own spilling, and turn that on.
    cudf_statistics
        The level of cuDF's spill statistics, from 0 to 2.
    immutable
        Promise that no task changes its inputs in place. The host copy of an
        unspilled value is then kept, so that spilling it again is free.
    pinned_limit
        The most host memory to page-lock for fast copies. A fraction is of the
        worker's host memory, and ``"auto"`` is half of that.
    """

    device_limit: Size = "auto"
    _: KW_ONLY
    cudf: bool = False
    cudf_statistics: int = 0
    immutable: bool = False
    pinned_limit: Size = "auto"

    stage = Stage.SPILL
    needs_gpu = False

    def __post_init__(self) -> None:
        self.normalise(
            device_limit=_size_or_auto,
            cudf=values.boolean,
            cudf_statistics=values.whole_number(0, 2),
            immutable=values.boolean,
            pinned_limit=_size_or_auto,
        )
        if self.cudf_statistics and not self.cudf:
            raise ConfigError(
                f"{self!r}: cudf_statistics needs cudf=True (--enable-cudf-spill). "
                "Add that."
            )

    def plan(self, slot: Slot) -> Plan:
        if slot.device is None:
            return Plan(figures={"stands-down": "the worker has no GPU"})
        if slot.device.unified_memory:
            reason = "the GPU's memory is the host's own, so spilling would free none"
            return Plan(figures={"stands-down": reason})
        size = AUTO_FRACTION if self.device_limit == "auto" else self.device_limit
        limit = to_bytes(size, slot.memory)
        smallest = min(slot.devices, key=lambda device: device.total_memory)
        if limit is not None and limit > smallest.total_memory:
            raise SetupError(
                f"the limit, {format_bytes(limit)}, is above the "
                f"{format_bytes(smallest.total_memory)} of {smallest}",
                "Lower it (--device-memory-limit), or give it as a fraction like 0.8",
            )
        env = {
            "CUDF_SPILL": "on",
            "CUDF_SPILL_STATS": str(self.cudf_statistics),
            # Turned on once it is known whether a pool reports failures in its place.
            "CUDF_SPILL_ON_DEMAND": "off",
        }
        return Plan(env=env if self.cudf else {}, figures={"device-limit": limit})

    def apply(self, worker: Worker, slot: Slot) -> Applied:
        if binding.is_dask_cudas(worker.data):
            return self._leave_to_dask_cuda()
        figures = self.plan(slot).figures
        reason = figures.get("stands-down")
        if reason and slot.device:
            logger.info("%r keeps no device tier: %s", self, reason)
        runtime = WorkerRuntime.of(worker)
        ordinals = () if reason else driver.own_ordinals()
        memories = [runtime.memories[ordinal] for ordinal in ordinals]
        limits = [self._limit(slot, n, runtime.memories[n]) for n in ordinals]
        with ExitStack() as undo:
            if self.cudf and not reason:
                undo.enter_context(
                    spill_cudf.spilling(self.cudf_statistics, memories[0])
                )
            store = binding.bound_store(worker, slot.device is not None)
            undo.callback(store.retire)
            pinned = self._pinned_bytes(worker, slot)
            store.resume(limits or None, immutable=self.immutable, pinned_limit=pinned)
            if limits:
                undo.enter_context(allocator_upkeep(worker, store, memories))
            for n, memory in enumerate(memories):
                memory.on_out_of_memory = OnDemand(worker, store, n, memory, self.cudf)
                undo.callback(setattr, memory, "on_out_of_memory", None)
            return Applied(
                undo=undo.pop_all().close,
                status=lambda: _status(store.statistics(), reason),
            )

    def _limit(self, slot: Slot, ordinal: int, memory: DeviceMemory) -> Limit:
        if self.device_limit == "auto":
            return AutoLimit(
                AUTO_FRACTION,
                lambda: memory.share or slot.memory,
                lambda: driver.free_memory(ordinal),
                lambda: memory.pool,
                ordinal,
            )
        nbytes = to_bytes(self.device_limit, slot.memory)
        return (
            Limit(None) if nbytes is None else CappedLimit(nbytes, lambda: memory.share)
        )

    def _worker_options(self, options: dict[str, Any], slot: Slot) -> dict[str, Any]:
        return binding.with_device_store(options)

    def _pinned_bytes(self, worker: Worker, slot: Slot) -> int:
        workers = len(slot.visible) * slot.workers_per_gpu // max(1, len(slot.devices))
        share = MEMORY_LIMIT // max(1, workers)
        size = 0.5 if self.pinned_limit == "auto" else self.pinned_limit
        return to_bytes(size, worker.memory_manager.memory_limit or share) or 0

    def _leave_to_dask_cuda(self) -> Applied:
        reason = "the worker has dask-cuda's store, which does its own spilling"
        if self != SpillPolicy():
            raise SetupError(
                f"{reason} and would ignore these settings",
                "Give them to dask-cuda, or start stock workers "
                "(dask worker --preload dask_gpusetup)",
            )
        logger.warning("%r is inactive: %s", self, reason)
        return Applied(status=lambda: _status(SpillStatistics(), reason))


def _status(statistics: SpillStatistics, reason: str | None) -> dict[str, Any]:
    each = [_dashed(gpu._asdict()) for gpu in statistics.by_device]
    return {"stands-down": reason, **_dashed(vars(statistics)), "by-device": each}


def _dashed(figures: dict[str, Any]) -> dict[str, Any]:
    return {name.replace("_", "-"): value for name, value in figures.items()}


def _size_or_auto(value: Any) -> Size:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    return parse_size(value)
