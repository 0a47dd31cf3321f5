"""A group's jobs, and the steps that bring their number to a target."""

from __future__ import annotations

import asyncio
import math
import time
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from dask_gpusetup.errors import SetupError, logger
from dask_gpusetup.scheduling.groups.backoff import ATTEMPTS, Backoff
from dask_gpusetup.scheduling.groups.job import Job, Limits
from dask_gpusetup.scheduling.groups.launcher import JobLauncher
from dask_gpusetup.scheduling.groups.sizing import GroupState
from dask_gpusetup.scheduling.plugin.messages import (
    GroupOffer,
    Retired,
    WorkerLoad,
    job_of,
)

# A worker that exits by itself this soon after joining, without having had a task,
# counts as a failed start.
_PROOF_SECONDS = 5
# A job whose workers have all been gone for this long will not get them back.
_RETURN_SECONDS = 300
# A request to drain or cancel expires on the scheduler after this long plus two scaling
# intervals, in case this process has died.
_LEASE_SECONDS = 60
# A scale-down that has stalled for this long is reported.
_STALL_SECONDS = 3


class GroupScaler:
    """Starts and ends one group's jobs: nannies, batch jobs or Pods.

    It runs on the cluster's event loop, and other threads set only `limits`. A worker
    that *drains* finishes its tasks and begins no other, so that it can be retired.
    """

    def __init__(self, launcher: JobLauncher, scheduler: Any) -> None:
        self.launcher = launcher
        jobs = math.ceil(launcher.group.count / launcher.workers_per_job)
        self.limits = self._applied = Limits(jobs, jobs)
        launcher.limits = self.limits
        self.backoff = Backoff()
        self.jobs: dict[str, Job] = {}
        #: Whether failures go to the clients as warnings.
        self.warns = True
        #: Why a worker that should go has to stay, or "". And whether a keeper, a CPU
        #: worker that only holds results, is on its way to take that worker's.
        self.stall, self.expects_keeper = "", False
        #: How many workers wait for a GPU slot, and the jobs that are to end so that
        #: another group gets their GPUs.
        self.waiting, self.yielding = 0, set[str]()
        #: Whether the waiting jobs are to end, so that others can start in their place.
        self.stops_waiting = False
        self._may_wait: Collection[str] = ()
        self._stalled_since = math.inf
        self._scheduler = scheduler
        self._awaited = 0
        self._offer = launcher.offer()
        self._targets: deque[tuple[float, int]] = deque()
        self._step: asyncio.Task[None] | None = None
        self._retiring: asyncio.Task[Any] | None = None
        self._warned: set[str] = set()

    def offer(self) -> GroupOffer:
        """Adopt any new limits, and describe the workers that the group can start."""
        if self._applied is not self.limits:
            self._applied, self.backoff = self.limits, Backoff()
            self._warned.clear()
            self.launcher.limits = self.limits
            self._targets = deque([(time.monotonic(), len(self.jobs))])
        # Read this before the scheduler is asked for its workers, so that a job that
        # joins in between is seen as joined.
        self._may_wait = self.launcher.may_wait()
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

    def observe(
        self,
        members: Sequence[WorkerLoad],
        started: Collection[str],
        awaited: Collection[str],
    ) -> GroupState:
        """Record the group's workers as the scheduler has them, and sum them up.

        ``started`` names workers that are known to have started properly, and
        ``awaited`` those for whose return a restart is waiting.
        """
        now, per_job = time.monotonic(), self.launcher.workers_per_job
        proven = {job_of(worker, self.jobs) for worker in started}
        for job in self.jobs.values():
            job.workers = []
        for member in members:
            if name := job_of(member.name, self.jobs):
                job = self.jobs[name]
                job.workers.append(member)
                job.joined_at, job.seen_at = min(job.joined_at, now), now
                if now > job.joined_at + _PROOF_SECONDS:
                    proven.add(name)
        for name, job in self.jobs.items():
            if name in proven and not job.has_worked:
                job.has_worked = True
                self.backoff.worked(job.started_at)
        self.waiting = sum(
            name in self._may_wait and not job.workers
            for name, job in self.jobs.items()
        )
        self._awaited = sum(name.startswith(self.launcher.prefix) for name in awaited)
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
            gpus=self.launcher.gpus_per_worker,
            turns_on=self.launcher.gpus if self.launcher.takes_turns() else frozenset(),
            slots=len(self.launcher.slots),
        )

    def scale_to(self, workers: int) -> None:
        """Take a step towards that many workers, unless the last is still under way."""
        now, limits = time.monotonic(), self._applied
        per_job = self.launcher.workers_per_job
        wanted = math.ceil(workers / per_job)
        self._targets.append((now, wanted))
        while len(self._targets) > 1 and self._targets[1][0] <= now - limits.patience:
            self._targets.popleft()
        kept = min(limits.most, max(jobs for _, jobs in self._targets))
        # Start no job: it would take the slots that are being freed.
        if self.yielding or self.stops_waiting:
            present = sum(bool(job.workers) for job in self.jobs.values())
            wanted, kept = 0, min(kept, present - len(self.yielding))
        if self._awaited:  # A restart counts on these workers, whatever the limits.
            wanted = max(wanted, math.ceil(self._awaited / per_job))
            kept = max(wanted, len(self.jobs))
        if self._step is None or self._step.done():
            self._step = asyncio.create_task(self._take_step(wanted, kept))

    async def _take_step(self, wanted: int, kept: int) -> None:
        try:
            # Moving a worker's results can take long, and growth must not wait.
            if self._retiring is None:
                await self._drop_ended()
                await self._shrink(len(self.jobs) - kept)
            await self._stop_retired()
        except Exception as error:  # from any cluster manager. The next step retries.
            self._log_error(error)
        if len(self.jobs) < wanted:
            await self._grow(wanted - len(self.jobs))

    def _log_error(self, error: Exception) -> None:
        if repr(error) not in self._warned:
            self._warned.add(repr(error))
            logger.warning("Could not scale %r: %r", self.launcher.group.name, error)

    async def _drop_ended(self) -> None:
        absent = [name for name, job in self.jobs.items() if not job.workers]
        ended = dict(await self.launcher.ended(absent)) if absent else {}
        # Not every cluster manager can say that a job has ended.
        for name in absent:
            if self.jobs[name].seen_at < time.monotonic() - _RETURN_SECONDS:
                lost = SetupError(f"worker {name} has not returned", "See its log")
                ended.setdefault(name, lost)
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
            except Exception as error:  # It becomes the group's `error`.
                await self._note_failure(error, now)
            else:
                self.jobs.update({name: Job(now) for name in names})
                if caveat := self.launcher.caveat():
                    await self.warn("caveat", caveat)

    async def _note_failure(self, error: BaseException, started_at: float) -> None:
        self.backoff.failed(error, started_at, time.monotonic())
        outlook = "It tries again, one job at a time"
        if self.backoff.has_given_up:
            outlook = f"After {ATTEMPTS} tries it waits for scale() or adapt()"
        if self.warns:
            cause = f"{type(error).__name__}: {error}"
            await self.warn(outlook, f"failed to start. {outlook}. {cause}")

    async def warn(self, kind: str, text: str) -> None:
        """Warn the clients, once for each kind of trouble until the limits change."""
        if kind not in self._warned:
            self._warned.add(kind)
            message = f"A worker of the group {self.launcher.group.name!r} {text}"
            logger.warning("%s", message)
            with suppress(OSError):
                await self._scheduler.log_event(topic="warn", msg=message)

    async def fail_awaited(self, text: str) -> None:
        """Fail the group's tasks for which a running task waits."""
        reason = f"the worker group {self.launcher.group.name!r} {text}"
        await self._scheduler.gpusetup_fail(prefix=self.launcher.prefix, reason=reason)

    async def _shrink(self, surplus: int) -> None:
        """Ask for ``surplus`` jobs to go. With none, call off the group's drains."""
        lease = _LEASE_SECONDS + 2 * self._applied.interval
        # Jobs that still wait in the queue go first, the newest before the others.
        absent = [name for name, job in reversed(self.jobs.items()) if not job.workers]
        absent.sort(key=lambda name: self.jobs[name].joined_at < math.inf)
        if doomed := list(filter(self.launcher.may_cancel, absent))[: max(0, surplus)]:
            # Only the scheduler knows whether one has joined in the meantime.
            cancel = self._scheduler.gpusetup_cancel
            await self._stop(await cancel(jobs=doomed, seconds=lease))
        # Count the jobs that are about to join: a later step retires them.
        spare = max(0, surplus - len(absent))
        present = {name: job for name, job in self.jobs.items() if job.workers}
        jobs = sorted(present, key=lambda name: present[name].cost())
        # Busy workers are interrupted only for the user's own limit, or to give way.
        drain = len(present) > self._applied.most
        extra = {}
        if drain:
            spare = min(spare, len(present) - self._applied.most)
        elif spare and (yielding := [name for name in jobs if name in self.yielding]):
            idle = [n for n in jobs if n not in yielding and not present[n].cost()[0]]
            jobs, drain = [*yielding, *idle][:spare], True
            extra = {"expects_room": self.expects_keeper}
        if spare or any(w.draining for job in present.values() for w in job.workers):
            self._retiring = asyncio.create_task(
                self._scheduler.gpusetup_retire(
                    jobs=jobs, most=spare, drain=drain, seconds=lease, **extra
                )
            )
        else:
            await self._note_stall("")

    async def _stop_retired(self) -> None:
        if retiring := self._retiring:
            await asyncio.wait([retiring], timeout=min(self._applied.interval / 2, 1))
            if retiring.done():
                self._retiring = None
                retired = Retired(*retiring.result())
                await self._stop(retired.jobs, retired=True)
                await self._note_stall(retired.obstacle)

    async def _note_stall(self, obstacle: str) -> None:
        now = time.monotonic()
        self.stall = obstacle
        # Say nothing while a worker is being started to take the results.
        counts = obstacle and not self.expects_keeper
        self._stalled_since = min(self._stalled_since, now) if counts else math.inf
        if now >= self._stalled_since + _STALL_SECONDS:
            fix = "Release what it holds, or add a worker with room for that"
            await self.warn("stall", f"stays, since {obstacle}. {fix}.")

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
