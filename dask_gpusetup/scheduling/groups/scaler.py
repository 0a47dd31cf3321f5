"""A group's jobs, and the steps that bring their number to a target."""

from __future__ import annotations

import asyncio
import math
import time
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from dask_gpusetup.errors import logger
from dask_gpusetup.scheduling.groups.backoff import ATTEMPTS, Backoff
from dask_gpusetup.scheduling.groups.launcher import JobLauncher
from dask_gpusetup.scheduling.groups.sizing import GroupState
from dask_gpusetup.scheduling.plugin.messages import GroupOffer, WorkerLoad

# A worker that is gone again within this time never really started.
_PROOF_SECONDS = 5


@dataclass(frozen=True, eq=False)
class Limits:
    """In jobs. Each call of ``scale`` or ``adapt`` makes a new one."""

    least: int
    most: int
    interval: float = 1.0
    #: For how long a job must have been needless before it goes.
    patience: float = 0.0


@dataclass
class Job:
    started_at: float
    joined_at: float = math.inf
    has_worked: bool = False
    workers: list[WorkerLoad] = field(default_factory=list)


class GroupScaler:
    """Lives on the cluster's event loop, where only `limits` is set from outside."""

    def __init__(self, launcher: JobLauncher, scheduler: Any) -> None:
        self.launcher = launcher
        jobs = math.ceil(launcher.group.count / launcher.workers_per_job)
        self.limits = self._applied = Limits(jobs, jobs)
        self.backoff = Backoff()
        self.jobs: dict[str, Job] = {}
        #: Whether failures go to the clients as warnings.
        self.warns = True
        self._scheduler = scheduler
        self._offer = launcher.offer()
        self._targets: deque[tuple[float, int]] = deque()
        self._step: asyncio.Task[None] | None = None
        self._retiring: asyncio.Task[list[str]] | None = None
        self._warned: set[str] = set()

    def offer(self) -> GroupOffer:
        """Adopt new limits, and return what the group can offer under them."""
        if self._applied is not self.limits:
            self._applied, self.backoff = self.limits, Backoff()
            self._warned.clear()
            self._targets = deque([(time.monotonic(), len(self.jobs))])
        return self._offer._replace(obstacle=self._obstacle())

    def _obstacle(self) -> str:
        if self.backoff.has_given_up:
            return f"its workers fail to start: {str(self.backoff.error).rstrip('.')}"
        if not self._applied.most:
            return "it is scaled to 0. Call its adapt() or scale()"
        joined = sum(
            sum(worker.running for worker in job.workers)
            >= self.launcher.workers_per_job
            for job in self.jobs.values()
        )
        if joined >= self._applied.most:
            return "it may grow no further, and none of its present workers will do"
        return ""

    def observe(self, members: Sequence[WorkerLoad]) -> GroupState:
        """Record the group's workers as the scheduler has them."""
        now, per_job = time.monotonic(), self.launcher.workers_per_job
        for job in self.jobs.values():
            job.workers = []
        for member in members:
            name = member.name if per_job == 1 else member.name.rpartition("-")[0]
            if found := self.jobs.get(name):
                found.workers.append(member)
                found.joined_at = min(found.joined_at, now)
                if not found.has_worked and now > found.joined_at + _PROOF_SECONDS:
                    found.has_worked = True
                    self.backoff.worked(found.started_at)
        most = self._applied.most * per_job
        if self.backoff.has_given_up:  # so that other groups are asked instead
            most = min(most, len(members))
        return GroupState(
            least=min(most, self._applied.least * per_job),
            most=most,
            has_gpu=self.launcher.has_gpu,
            resources=len(self._offer.kinds[0]),
            running=sum(member.running for member in members),
            busy=sum(member.tasks > 0 for member in members),
        )

    def scale_to(self, workers: int) -> None:
        """Take a step towards that many workers, unless the last is still under way."""
        now, limits = time.monotonic(), self._applied
        wanted = math.ceil(workers / self.launcher.workers_per_job)
        self._targets.append((now, wanted))
        while len(self._targets) > 1 and self._targets[1][0] <= now - limits.patience:
            self._targets.popleft()
        kept = min(limits.most, max(jobs for _, jobs in self._targets))
        if self._step is None or self._step.done():
            self._step = asyncio.create_task(self._take_step(wanted, kept))

    async def _take_step(self, wanted: int, kept: int) -> None:
        try:
            # A retirement can last as long as a task does, and growth must not wait.
            if self._retiring is None:
                await self._drop_ended()
                if len(self.jobs) > kept:
                    await self._shrink(len(self.jobs) - kept)
            await self._stop_retired()
            if len(self.jobs) < wanted:
                await self._grow(wanted - len(self.jobs))
        except Exception as error:
            logger.warning("Could not scale %r: %r", self.launcher.group.name, error)

    async def _drop_ended(self) -> None:
        absent = [name for name, job in self.jobs.items() if not job.workers]
        ended = await self.launcher.ended(absent) if absent else {}
        for name, error in ended.items():
            if self.jobs[name].has_worked:
                logger.info("%s is gone: %s", name, error)
            else:
                await self._note_failure(error, self.jobs[name].started_at)
        await self._stop(ended)

    async def _grow(self, missing: int) -> None:
        now = time.monotonic()
        untried = sum(not job.has_worked for job in self.jobs.values())
        if count := self.backoff.allowed(missing, untried, now):
            try:
                names = await self.launcher.start(count)
            except Exception as error:
                await self._note_failure(error, now)
            else:
                self.jobs.update({name: Job(now) for name in names})

    async def _note_failure(self, error: BaseException, started_at: float) -> None:
        self.backoff.failed(error, started_at, time.monotonic())
        outlook = "It tries again, one job at a time"
        if self.backoff.has_given_up:
            outlook = f"After {ATTEMPTS} tries it waits for scale() or adapt()"
        if self.warns and outlook not in self._warned:
            self._warned.add(outlook)
            message = (
                f"A worker of the group {self.launcher.group.name!r} failed to start. "
                f"{outlook}. {type(error).__name__}: {error}"
            )
            logger.warning("%s", message)
            with suppress(OSError):
                await self._scheduler.log_event(topic="warn", msg=message)

    async def _shrink(self, surplus: int) -> None:
        # Jobs that still wait in the queue go first, the newest before the others.
        absent = [name for name, job in self.jobs.items() if not job.workers]
        cancelled = [n for n in reversed(absent) if self.launcher.may_cancel(n)][
            :surplus
        ]
        # Count the jobs that are about to join: a later step retires them.
        spare = surplus - len(absent)
        await self._stop(cancelled)
        if spare <= 0:
            return

        def cost(name: str) -> tuple[int, int]:
            workers = self.jobs[name].workers
            return sum(w.tasks for w in workers), sum(w.nbytes for w in workers)

        present = sorted((n for n, job in self.jobs.items() if job.workers), key=cost)
        # Busy workers are interrupted only to get under the user's own limit.
        drain = len(self.jobs) > self._applied.most
        if drain:
            spare = min(spare, len(self.jobs) - self._applied.most)
        jobs = {n: [worker.address for worker in self.jobs[n].workers] for n in present}
        self._retiring = asyncio.create_task(self._retire(jobs, spare, drain))

    async def _retire(
        self, jobs: dict[str, list[str]], most: int, drain: bool
    ) -> list[str]:
        gone = set(
            await self._scheduler.gpusetup_retire(
                jobs=list(jobs.values()), most=most, drain=drain
            )
        )
        return [name for name, job in jobs.items() if gone.issuperset(job)]

    async def _stop_retired(self) -> None:
        if retiring := self._retiring:
            await asyncio.wait([retiring], timeout=self._applied.interval / 2)
            if retiring.done():
                self._retiring = None
                await self._stop(retiring.result(), retired=True)

    async def _stop(self, names: Collection[str], retired: bool = False) -> None:
        if names:
            await (self.launcher.stop_retired if retired else self.launcher.stop)(names)
            for name in names:
                del self.jobs[name]

    async def close(self) -> None:
        # End the step first, since it starts retirements. Each gets a moment to finish.
        await _end(self._step)
        await _end(self._retiring)
        await self.launcher.close()


async def _end(task: asyncio.Task[Any] | None) -> None:
    if task:
        await asyncio.wait([task], timeout=_PROOF_SECONDS)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
