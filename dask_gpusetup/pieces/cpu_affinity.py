"""Keep a worker on the CPUs nearest to its GPU."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from distributed import Worker

from dask_gpusetup.model.plan import Applied, Plan
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.model.stage import Stage
from dask_gpusetup.runtime.plugin import Piece


@dataclass(frozen=True, repr=False)
class CPUAffinity(Piece):
    """Pin every thread to the GPU's nearest CPUs, within those the process may use.

    If there are none such, or the host does not say, nothing is pinned.
    """

    # Before the context, so that the driver's host memory is near the GPU too.
    stage = Stage.AFFINITY

    def plan(self, slot: Slot) -> Plan:
        return Plan(figures={"cpus": list(slot.cpus)})

    def apply(self, worker: Worker, slot: Slot) -> Applied | None:
        if not slot.cpus:
            return None
        before = os.sched_getaffinity(0)
        _pin_all_threads(slot.cpus)
        return Applied(
            undo=lambda: _pin_all_threads(before),
            status=lambda: {"cpus": sorted(os.sched_getaffinity(0))},
        )


def _pin_all_threads(cpus: Iterable[int]) -> None:
    # Affinity is per thread, and one not yet pinned may start another meanwhile.
    pinned: set[str] = set()
    while threads := set(os.listdir("/proc/self/task")) - pinned:
        for thread in threads:
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cpus)
        pinned |= threads
