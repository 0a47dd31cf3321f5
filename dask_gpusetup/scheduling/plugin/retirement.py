"""Let workers go, with no result lost, no task run twice and no restart held up."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from distributed.core import Status
from distributed.scheduler import Scheduler, WorkerState

from dask_gpusetup.compat import private
from dask_gpusetup.runtime.hand_over import CARETAKER_OF
from dask_gpusetup.scheduling.plugin.draining import Drains, send_status
from dask_gpusetup.scheduling.plugin.messages import Retired, job_of
from dask_gpusetup.scheduling.plugin.room import Jobs, choose_leaving

_RESTART_WAITS_SECONDS = 5


class Retirement:
    """Decides which of a group's jobs may end. A job goes whole or stays whole.

    A group asks anew at each of its steps, and no request waits for a task. So the
    newest request always holds: a drain that it does not need is called off.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.drains = Drains(scheduler)
        #: The names of the workers for whose return a restart is waiting.
        self.awaited: set[str] = set()
        self._restarts = 0
        # One retirement at a time, so that none moves results to another's workers.
        self._retiring = asyncio.Lock()
        #: Jobs that are being ended, each with the time until which that is assumed.
        self._ending: dict[str, float] = {}

    def cancel(self, jobs: Sequence[str], seconds: float) -> list[str]:
        """Return which of these jobs have no worker, and so can be ended outright."""
        if self._restarts:
            return []
        joined = self._workers_of(jobs)
        absent = [job for job in jobs if job not in joined]
        self._expect_end(absent, seconds)
        return absent

    async def retire(
        self,
        jobs: Sequence[str],
        most: int,
        drain: bool,
        seconds: float,
        expects_room: bool = False,
    ) -> Retired:
        """Retire up to ``most`` of a group's jobs, the first ones first.

        A busy job stays. With ``drain`` it begins no task for ``seconds``, so that a
        later request finds it idle. After an error, each worker has gone or runs on.
        With ``expects_room``, a job drains even while its results have nowhere to go.
        """
        present = self._workers_of(jobs)
        chosen: Jobs = {}
        obstacle = ""
        try:
            if drain:
                able = self._able(present, busy_too=True)
                chosen, obstacle = choose_leaving(self._scheduler, able, most, True)
                chosen = able if expects_room else chosen
        finally:
            for name, job in present.items():
                for worker in job:
                    if name in chosen:
                        self.drains.start(worker, seconds)
                    else:
                        self.drains.call_off(worker)
        candidates = chosen if drain else present
        if not (most and self._able(candidates)):
            return Retired([], obstacle)
        # Hold Dask's lock, so that no task arrives between choosing and retiring.
        replicas = private(self._scheduler, "_replica_lock")
        async with self._retiring, replicas("retire-workers"):
            choice = choose_leaving(
                self._scheduler, self._able(candidates), most, drain
            )
            gone = await self._retire(choice.jobs)
        self._expect_end(gone, seconds)
        return Retired(gone, obstacle or choice.obstacle)

    async def _retire(self, jobs: Jobs) -> list[str]:
        workers = [worker for job in jobs.values() for worker in job]
        if not workers:
            return []
        for worker in workers:
            self.drains.forget(worker)
        try:
            addresses = [worker.address for worker in workers]
            gone = await self._scheduler.retire_workers(addresses, close_workers=True)
        finally:
            for worker in workers:
                send_status(self._scheduler, worker, Status.running)
        return [n for n, job in jobs.items() if all(w.address in gone for w in job)]

    def _workers_of(self, jobs: Sequence[str]) -> Jobs:
        """Return the workers of those jobs that have any, in the jobs' order."""
        found: dict[str, list[WorkerState]] = {job: [] for job in jobs}
        for worker in self._scheduler.workers.values():
            if job := job_of(str(worker.name), found):
                found[job].append(worker)
        return {job: workers for job, workers in found.items() if workers}

    def _able(self, jobs: Jobs, busy_too: bool = False) -> Jobs:
        """Return the jobs that could go now, results apart."""
        # Dask hands a stolen task to its thief even if that is being retired by then.
        stealing = self._scheduler.extensions.get("stealing")
        promised = stealing.in_flight_tasks if stealing else {}

        def is_able(worker: WorkerState) -> bool:
            is_up = worker.status in (Status.running, Status.paused)
            is_busy = worker.processing or promised.get(worker)
            return (is_up or worker in self.drains) and (busy_too or not is_busy)

        if self._restarts:
            return {}
        return {name: job for name, job in jobs.items() if all(map(is_able, job))}

    def _expect_end(self, jobs: Iterable[str], seconds: float) -> None:
        now = time.monotonic()
        self._ending = {job: end for job, end in self._ending.items() if end > now}
        self._ending |= dict.fromkeys(jobs, now + seconds)

    def add_worker(self, worker: WorkerState) -> None:
        """Keep tasks and results off a worker that joins while its job is ended."""
        if job := job_of(str(worker.name), self._ending):
            seconds = self._ending[job] - time.monotonic()
            if seconds > 0:
                self.drains.start(worker, seconds)

    async def restart_workers(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Wrap Dask's restart, which waits for as many workers as there were."""
        self._restarts += 1
        try:
            # Let a retirement end first, since its workers would not return. The wait
            # is bounded, since it may hang on the very worker that needs the restart.
            with suppress(TimeoutError):
                async with asyncio.timeout(_RESTART_WAITS_SECONDS), self._retiring:
                    pass
            if not args and kwargs.get("workers") is None:
                await self._dismiss_caretakers(kwargs["stimulus_id"])
            self.awaited.update(str(w.name) for w in self._scheduler.workers.values())
            return await original(*args, **kwargs)
        finally:
            self._restarts -= 1
            if not self._restarts:
                self.awaited.clear()

    async def _dismiss_caretakers(self, stimulus_id: str) -> None:
        """Leave one worker to be counted for each nanny, since only one returns."""
        scheduler = self._scheduler
        counted = {worker.nanny for worker in scheduler.workers.values()}
        for worker in list(scheduler.workers.values()):
            if nanny := worker.extra.get(CARETAKER_OF):
                if nanny in counted:
                    await scheduler.remove_worker(
                        worker.address, expected=True, stimulus_id=stimulus_id
                    )
                counted.add(nanny)
