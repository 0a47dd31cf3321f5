"""What a group needs from a cluster manager."""

from __future__ import annotations

import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping

from dask_gpusetup.model.piece import plan_for
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.pieces.resource_tags import ResourceTags
from dask_gpusetup.scheduling.groups.group import WorkerGroup, takes_gpu, whole_setup
from dask_gpusetup.scheduling.groups.job import Limits
from dask_gpusetup.scheduling.plugin.messages import GroupOffer


class JobLauncher(ABC):
    """Starts and stops a group's jobs: nannies, batch jobs or Deployments.

    A job's name starts with `prefix`. Its worker has the same name, or with several
    workers that name, a hyphen and a number.
    """

    workers_per_job = 1
    threads = 1
    #: How many workers there is room for, where that is known.
    room: int | None = None
    #: The limit of `RunningGroup.adapt` if the user gives none.
    default_maximum: int | None = None
    #: Whether jobs start at once, so that it makes sense to wait for them.
    is_prompt = False

    def __init__(self, group: WorkerGroup) -> None:
        self.group = group
        self.setup = whole_setup(group)
        self.prefix = f"{group.name}-{uuid.uuid4().hex[:4]}-"
        self.has_gpu = takes_gpu(self.setup) or "GPU" in (group.resources or ())
        self.gpus_per_worker = self.setup._assignment.gpus_per_worker
        self.limits = Limits(0, 0)
        #: The slots that workers will get, where that is known before they start.
        self.slots: list[Slot] = []

    @property
    def gpus(self) -> frozenset[str]:
        """The UUIDs of the GPUs in `slots`."""
        return frozenset(device.uuid for slot in self.slots for device in slot.devices)

    async def refresh_slots(self) -> None:  # noqa: B027
        """Bring `slots` up to date: a card may have become faulty, or sound again."""

    def takes_turns(self) -> bool:
        """Whether another group uses these GPUs, and the workers wait for them."""
        return False

    def may_wait(self) -> Collection[str]:
        """Return the jobs that wait for a GPU slot, unless they have just joined."""
        return ()

    def share_next(self) -> bool:
        """Have the next jobs share a full GPU, if their set-up allows. Say if so."""
        return False

    def offer(self) -> GroupOffer:
        """Return what the scheduler can expect of the group's workers."""
        kinds = [self._resources(slot) for slot in self.slots or [Slot()]]
        tagged = takes_gpu(self.setup) and self.setup.get(ResourceTags) is not None
        unknown_gpu = tagged and self.has_gpu and not self.slots
        if unknown_gpu:
            kinds = [{"GPU": self.gpus_per_worker, **kinds[0]}]
        name, certain = self.group.name, bool(self.slots)
        return GroupOffer(name, self.prefix, self.threads, kinds, unknown_gpu, certain)

    def _resources(self, slot: Slot) -> dict[str, float]:
        plans = [plan_for(piece, slot) for piece in self.setup]
        return {name: n for plan in plans for name, n in plan.resources.items()}

    async def open(self) -> None:  # noqa: B027
        """Prepare the cluster manager, once, before any job starts."""

    @abstractmethod
    async def start(self, count: int) -> Collection[str]:
        """Ask for more jobs, and return their names without waiting for them to run."""

    def caveat(self) -> str:
        """Return what the user should know of a worker that has just been started."""
        return ""

    @abstractmethod
    async def ended(self, absent: Collection[str]) -> Mapping[str, BaseException]:
        """Return which of these jobs without a worker will never get one, and why."""

    @abstractmethod
    async def stop(self, jobs: Collection[str]) -> None:
        """End jobs, whether they wait, run or have ended."""

    async def stop_retired(self, jobs: Collection[str]) -> None:
        """End jobs whose workers the scheduler has just told to close."""
        await self.stop(jobs)

    def may_cancel(self, job: str) -> bool:
        """Whether a job whose workers have not joined can be ended now."""
        return True

    @abstractmethod
    async def close(self) -> None:
        """End all jobs, and undo `open`."""
