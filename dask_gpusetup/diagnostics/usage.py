"""A worker's use of memory, from its pieces' own figures."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dask_gpusetup.runtime.worker_runtime import WorkerRuntime

POOL = "rmm-pool"
SPILL = "spill-policy"
TIERS = ("device", "host", "disk")
DIRECTIONS = ("spill", "unspill")
_UNITS = ("count", "bytes", "seconds")
SPILL_COUNTERS = {
    *(f"{tier}-bytes" for tier in (*TIERS, "pinned")),
    *(f"{way}-{unit}" for way in DIRECTIONS for unit in _UNITS),
    *("failures", "failing", "wait-seconds"),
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


def status_of(pieces: Pieces, section: str) -> Mapping[str, Any]:
    """A piece's live status. It is empty if the worker lacks the piece."""
    status: Mapping[str, Any] = pieces.get(section, {}).get("status", {})
    return status


def pool_use(pieces: Pieces) -> dict[str, int | None] | None:
    if not (status := status_of(pieces, POOL)):
        return None
    return {
        "allocated": status["allocated"],
        "reserved": status["reserved"],
        "maximum": pieces[POOL]["figures"]["maximum"],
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


def spill_traffic(pieces: Pieces) -> dict[str, dict[str, float]] | None:
    if not (status := _spill_status(pieces)):
        return None
    return {
        way: {unit: status[f"{way}-{unit}"] for unit in _UNITS} for way in DIRECTIONS
    }
