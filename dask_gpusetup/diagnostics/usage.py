"""A worker's use of memory, from its pieces' own figures."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime

if TYPE_CHECKING:
    from dask_gpusetup.spill.device_store import DeviceStore

POOL = "rmm-pool"
SHARE = "memory-share"
SPILL = "spill-policy"
TIERS = ("device", "host", "disk")
DIRECTIONS = ("spill", "unspill")
_UNITS = ("count", "bytes", "seconds")
SPILL_COUNTERS = {
    *(f"{tier}-bytes" for tier in (*TIERS, "pinned")),
    *(f"{way}-{unit}" for way in DIRECTIONS for unit in _UNITS),
    *("failures", "failing", "wait-seconds", "by-device"),
}

#: Pieces by section, as `WorkerRuntime.describe` gives them.
Pieces = Mapping[str, Mapping[str, Any]]


def memory_pieces(runtime: WorkerRuntime) -> Pieces:
    """Describe only the pieces that hold memory: another's status could be slow."""
    return {
        section: {
            "figures": step.plan.figures,
            "status": runtime.active.applied[section].status(),
        }
        for section in (POOL, SPILL)
        if (step := runtime.active.steps.get(section))
    }


def device_store(runtime: WorkerRuntime) -> DeviceStore | None:
    if SPILL not in runtime.active.applied:
        return None
    # Imported late, so that a worker without `SpillPolicy` never loads it.
    from dask_gpusetup.spill.device_store import DeviceStore

    store = runtime.worker.data
    return store if isinstance(store, DeviceStore) else None


def moved_by_gpu(runtime: WorkerRuntime) -> list[dict[str, int]]:
    """The bytes that were spilled from each of the worker's GPUs, and brought back."""
    if (store := device_store(runtime)) is None or runtime.slot is None:
        return []
    moves = store.tier.moves
    return [
        {"spill": moves.spills.by_gpu[at], "unspill": moves.unspills.by_gpu[at]}
        for at in range(len(runtime.slot.devices))
    ]


def status_of(pieces: Pieces, section: str) -> Mapping[str, Any]:
    """A piece's live status. It is empty if the worker lacks the piece."""
    status: Mapping[str, Any] = pieces.get(section, {}).get("status", {})
    return status


def caps(runtime: WorkerRuntime) -> list[int | None]:
    """The most that `MemoryShare` lets the worker allocate on each of its GPUs."""
    return [runtime.memories[ordinal].share for ordinal in driver.own_ordinals()]


def pool_use(pieces: Pieces) -> dict[str, int | None] | None:
    """The figures of the pools on all of the worker's GPUs together."""
    if not (status := status_of(pieces, POOL)):
        return None
    each = status.get("maximum", pieces[POOL]["figures"]["maximum"])
    return {
        "allocated": status["allocated"],
        "reserved": status["reserved"],
        "maximum": each and each * len(status.get("by-device") or [status]),
    }


def on_gpu(pieces: Pieces, position: int) -> dict[str, int | None]:
    """The device data, its limit and the pool on one GPU, by its place in the slot."""

    def part(status: Mapping[str, Any]) -> Mapping[str, Any]:
        parts = status.get("by-device") or [status]
        found: Mapping[str, Any] = parts[position] if position < len(parts) else {}
        return found

    spill, pool = part(_spill_status(pieces) or {}), part(status_of(pieces, POOL))
    return {
        "data": spill.get("device-bytes", pool.get("allocated")),
        "limit": spill.get("limit"),
        "pool-allocated": pool.get("allocated"),
        "pool-reserved": pool.get("reserved"),
    }


def _spill_status(pieces: Pieces) -> Mapping[str, Any] | None:
    status = status_of(pieces, SPILL)
    return status if status and not status["stands-down"] else None


def bytes_by_tier(pieces: Pieces) -> dict[str, int] | None:
    """Where the worker's device data is. Without spilling, only a pool can tell."""
    if status := _spill_status(pieces):
        return {tier: status[f"{tier}-bytes"] for tier in TIERS}
    if pool := pool_use(pieces):
        return {"device": pool["allocated"] or 0, "host": 0, "disk": 0}
    return None


def device_limit(pieces: Pieces) -> int | None:
    """The most device data that the worker keeps on its GPUs, if a piece sets that."""
    limit: int | None = (_spill_status(pieces) or {}).get("limit")
    return (pool_use(pieces) or {}).get("maximum") if limit is None else limit


def spill_traffic(pieces: Pieces) -> dict[str, dict[str, float]] | None:
    if not (status := _spill_status(pieces)):
        return None
    return {
        way: {unit: status[f"{way}-{unit}"] for unit in _UNITS} for way in DIRECTIONS
    }
