"""Put the device store into a worker, and take it out again."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from distributed import Worker
from distributed.system import MEMORY_LIMIT
from tornado.ioloop import PeriodicCallback

from dask_gpusetup.compat.store import WorkerSchedule, method_wrapped, replace_store
from dask_gpusetup.errors import SetupError, logger
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.model.plan import Applied
from dask_gpusetup.model.sizes import to_bytes
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.pieces.spill_policy import spill_cudf
from dask_gpusetup.pieces.spill_policy.out_of_memory import OnDemand
from dask_gpusetup.pieces.spill_policy.piece import AUTO_FRACTION, SpillPolicy
from dask_gpusetup.runtime.device_memory import DeviceMemory
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.limits import AutoLimit, Limit
from dask_gpusetup.spill.statistics import SpillStatistics
from dask_gpusetup.transfer.handlers import transferring

_MAINTENANCE = "gpusetup-spill"
_MAINTENANCE_MS = 250
#: Holds the `_Fitting`, which outlasts the piece while values are still spilled.
_EXTENSION = "gpusetup-store"


def install(policy: SpillPolicy, worker: Worker, slot: Slot) -> Applied:
    figures = policy.plan(slot).figures
    reason = figures.get("stands-down")
    if _is_dask_cudas(worker.data):
        return _leave_to_dask_cuda(policy)
    if reason and slot.device:
        logger.info("%r keeps no device tier: %s", policy, reason)

    memory = WorkerRuntime.of(worker).memory
    limit = None if reason else Limit(figures["device-limit"])
    if limit and policy.device_limit == "auto":
        limit = _auto_limit(memory, slot)
    with ExitStack() as undo:
        if policy.cudf and not reason:
            undo.enter_context(spill_cudf.spilling(policy.cudf_statistics, memory))
        store = _fitted_store(worker, slot)
        undo.callback(store.retire, worker.extensions[_EXTENSION].remove)
        pinned = _pinned_limit(policy, worker, slot)
        store.resume(limit, immutable=policy.immutable, pinned_limit=pinned)
        if not reason:
            on_demand = OnDemand(worker, store, memory, policy.cudf)
            undo.enter_context(method_wrapped(worker, "execute", on_demand.execute))
            memory.on_out_of_memory = on_demand
            undo.callback(setattr, memory, "on_out_of_memory", None)
        return Applied(
            undo=undo.pop_all().close,
            status=lambda: _status(store.statistics(), reason),
        )


def _fitted_store(worker: Worker, slot: Slot) -> DeviceStore:
    if worker.extensions.get(_EXTENSION) is None:
        schedule, has_gpu = WorkerSchedule(worker), slot.device is not None
        store = DeviceStore(worker.data, None, schedule=schedule, has_gpu=has_gpu)
        worker.extensions[_EXTENSION] = _Fitting(worker, store)
    fitting: _Fitting = worker.extensions[_EXTENSION]
    return fitting.store


class _Fitting:
    """Everything that ties a store to a worker."""

    def __init__(self, worker: Worker, store: DeviceStore) -> None:
        self._worker = worker
        self.store = store
        with ExitStack() as undo:
            undo.enter_context(transferring(worker, store))
            upkeep = PeriodicCallback(store.maintain, _MAINTENANCE_MS)
            worker.periodic_callbacks[_MAINTENANCE] = upkeep
            undo.callback(worker.periodic_callbacks.pop, _MAINTENANCE)
            upkeep.start()
            undo.callback(upkeep.stop)
            replace_store(worker, store)
            self._undo = undo.pop_all()

    def close(self) -> None:
        """Also called by the closing worker, whose process may live on."""
        self._undo.close()

    def remove(self) -> None:
        self.close()
        replace_store(self._worker, self.store.host)
        # Not deleted: a closing worker is going through its extensions.
        self._worker.extensions[_EXTENSION] = None


def _pinned_limit(policy: SpillPolicy, worker: Worker, slot: Slot) -> int:
    if policy.pinned_limit != "auto":
        return to_bytes(policy.pinned_limit, slot.memory) or 0
    share = MEMORY_LIMIT // max(1, len(slot.visible) * slot.workers_per_gpu)
    return int(worker.memory_manager.memory_limit or share) // 2


def _auto_limit(memory: DeviceMemory, slot: Slot) -> AutoLimit:
    whole = slot.memory

    def budget() -> int:
        pool = memory.pool
        return min(whole, pool.maximum) if pool and pool.maximum else whole

    def free() -> int:
        nbytes = driver.free_memory()
        if pool := memory.pool:
            allocated = pool.allocated()
            nbytes += pool.reserved() - allocated
            if pool.maximum:
                nbytes = min(nbytes, pool.maximum - allocated)
        return nbytes

    return AutoLimit(AUTO_FRACTION, budget, free)


def _is_dask_cudas(store: object) -> bool:
    return any(cls.__module__.startswith("dask_cuda.") for cls in type(store).__mro__)


def _leave_to_dask_cuda(policy: SpillPolicy) -> Applied:
    reason = "the worker has dask-cuda's store, which does its own spilling"
    if policy != SpillPolicy():
        raise SetupError(
            f"{reason} and would ignore these settings",
            "Give them to dask-cuda, or start stock workers "
            "(dask worker --preload dask_gpusetup)",
        )
    logger.warning("%r stands down: %s", policy, reason)
    return Applied(status=functools.partial(_status, SpillStatistics(), reason))


def _status(statistics: SpillStatistics, reason: str | None) -> dict[str, Any]:
    figures = {k.replace("_", "-"): v for k, v in asdict(statistics).items()}
    return {"stands-down": reason, **figures}
