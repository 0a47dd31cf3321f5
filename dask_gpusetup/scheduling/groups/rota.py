"""Track how long each group has held, or waited for, a GPU.

Groups on one host that want the same GPUs hold them in *turns*. A worker *gives way* by
retiring, so that another group's worker can have its GPU.
"""

from __future__ import annotations

import time
from collections.abc import Mapping

from dask_gpusetup.routes.setup import GPUSetup
from dask_gpusetup.scheduling.groups.group import WorkerGroup
from dask_gpusetup.scheduling.groups.scaler import GroupScaler
from dask_gpusetup.scheduling.groups.turns import (
    Contender,
    Holder,
    can_come,
    decide_turns,
)
from dask_gpusetup.scheduling.plugin.messages import KEEPER

# A busy worker keeps its GPU for at least this long, since replacing it takes seconds.
_TURN_SECONDS = 30
# A GPU that has looked free for this long is held by something outside the groups.
_FREEING_SECONDS = 20
# A group that no turn can bring a GPU shares one after waiting for this long.
_SHARING_SECONDS = 60
# A draining worker whose tasks have used no CPU or GPU for this long counts as stuck.
_ASLEEP_SECONDS = 20
_KEPT = (
    "waits for GPUs that are kept by another group's minimum or count, or by workers "
    "outside the groups. Let that group adapt from 0, or end those workers "
    "(`dask gpusetup devices` lists the claims)."
)
_DEADLOCKED = (
    "waits for GPUs that another group's tasks keep while they wait, perhaps for this "
    "group. Pass the future as an argument instead of waiting for it inside a task."
)


def keeper_group() -> WorkerGroup:
    """Return the group whose worker takes over the results of the last GPU worker."""
    return WorkerGroup("keeper", GPUSetup.from_profile("cpu"), resources={KEEPER: 1})


class Rota:
    """Tells each group's scaler which of its workers are to give way."""

    def __init__(self) -> None:
        #: By UUID, when a group's worker last had the GPU.
        self._held_at: dict[str, float] = {}
        #: For a group that waits: since when none of its workers has got a slot.
        self._waits_since: dict[GroupScaler, float] = {}
        #: By name, since when a draining worker has only had tasks that sleep.
        self._asleep_since: dict[str, float] = {}

    async def decide(self, wanted: Mapping[GroupScaler, int]) -> None:
        """Call this with each group's target, after it has observed its workers."""
        now = time.monotonic()
        scalers = [scaler for scaler in wanted if scaler.launcher.slots]
        self._waits_since = {
            scaler: self._waits_since.get(scaler, now)
            for scaler in scalers
            if scaler.waiting
        }
        for scaler in self._waits_since:
            await scaler.launcher.refresh_slots()  # A faulty card would look free.
        workers = (w for s in scalers for job in s.jobs.values() for w in job.workers)
        self._asleep_since = {
            worker.name: self._asleep_since.get(worker.name, now)
            for worker in workers
            if worker.draining and worker.tasks and worker.is_asleep
        }
        holders = {scaler: self._holders(scaler, now) for scaler in scalers}
        for found in holders.values():
            self._held_at |= {gpu: now for holder in found for gpu in holder.gpus}
        groups = [self._contender(s, holders[s], wanted[s], now) for s in scalers]
        for scaler, turn in zip(scalers, decide_turns(groups), strict=True):
            scaler.yielding = turn.yielding
        for i, (scaler, group) in enumerate(zip(scalers, groups, strict=True)):
            waited = now - group.since
            is_long = waited > _FREEING_SECONDS and group.wanted
            is_stuck = is_long and not (group.holders or can_come(i, groups))
            scaler.stops_waiting = False
            if is_stuck:
                others = (h for found in holders.values() for h in found)
                gpus = scaler.launcher.gpus
                is_deadlocked = any(h.is_stuck and h.gpus & gpus for h in others)
                await self._unstick(scaler, waited, is_deadlocked)

    async def _unstick(
        self, scaler: GroupScaler, waited: float, is_deadlocked: bool
    ) -> None:
        """Warn of a group that gets no GPU. Later, let it share one.

        If it may not share, fail those of its tasks that other tasks are waiting for.
        """
        await scaler.warn("turn", _DEADLOCKED if is_deadlocked else _KEPT)
        if waited > _SHARING_SECONDS:
            has_failed = is_deadlocked and scaler.backoff.error
            scaler.stops_waiting = not has_failed and scaler.launcher.share_next()
            if is_deadlocked and not scaler.stops_waiting:
                await scaler.fail_awaited(_DEADLOCKED)

    def _contender(
        self, scaler: GroupScaler, holders: list[Holder], wanted: int, now: float
    ) -> Contender:
        slots = [frozenset(d.uuid for d in s.devices) for s in scaler.launcher.slots]
        joins = (job.joined_at for job in scaler.jobs.values() if job.workers)
        since = max([self._waits_since.get(scaler, now), *joins])
        out_of_reach = frozenset(
            gpu
            for gpu in scaler.launcher.gpus
            if now - max(since, self._held_at.get(gpu, since)) > _FREEING_SECONDS
        )
        least = scaler.limits.least
        return Contender(
            slots, holders, wanted, scaler.waiting, least, out_of_reach, since
        )

    def _holders(self, scaler: GroupScaler, now: float) -> list[Holder]:
        return [
            Holder(
                name,
                frozenset(worker.gpus),
                worker.tasks,
                worker.draining,
                now - job.joined_at >= _TURN_SECONDS,
                now - self._asleep_since.get(worker.name, now) > _ASLEEP_SECONDS,
            )
            for name, job in scaler.jobs.items()
            for worker in job.workers
        ]
