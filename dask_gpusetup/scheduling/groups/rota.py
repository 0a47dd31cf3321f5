"""Groups that take turns on one host's GPUs: what `turns` needs to know of time."""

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

# A change of workers takes seconds, which must stay a small part of a turn.
_TURN_SECONDS = 30
# A GPU that has looked free for this long is held by something outside the groups.
_FREEING_SECONDS = 20
# A group that no turn can bring a GPU then shares one, as it would without turns.
_SHARING_SECONDS = 60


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
        holders = {scaler: _holders(scaler, now) for scaler in scalers}
        for found in holders.values():
            self._held_at |= {gpu: now for holder in found for gpu in holder.gpus}
        groups = [self._contender(s, holders[s], wanted[s], now) for s in scalers]
        for scaler, turn in zip(scalers, decide_turns(groups), strict=True):
            scaler.yielding = turn.yielding
        for i, (scaler, group) in enumerate(zip(scalers, groups, strict=True)):
            waited = now - group.since
            is_long = waited > _FREEING_SECONDS and group.wanted
            is_stuck = is_long and not (group.holders or can_come(i, groups))
            scaler.stops_waiting = bool(
                is_stuck and waited > _SHARING_SECONDS and scaler.launcher.share_next()
            )
            if is_stuck:
                await scaler.warn(
                    "turn",
                    "waits for GPUs that are kept by another group's minimum or count, "
                    "or by workers outside the groups. Let that group adapt from 0, or "
                    "end those workers (`dask gpusetup devices` lists the claims).",
                )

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


def _holders(scaler: GroupScaler, now: float) -> list[Holder]:
    return [
        Holder(
            name,
            frozenset(worker.gpus),
            worker.tasks,
            worker.draining,
            now - job.joined_at >= _TURN_SECONDS,
        )
        for name, job in scaler.jobs.items()
        for worker in job.workers
    ]
