"""Start jobs beside a ``SpecCluster``'s ``worker_spec``, so that it never ends them."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from distributed import SpecCluster
from distributed.core import Status

from dask_gpusetup.compat.launch import own_error
from dask_gpusetup.errors import SetupError, logger
from dask_gpusetup.runtime.exit_status import failure_of
from dask_gpusetup.scheduling.groups.group import WorkerGroup
from dask_gpusetup.scheduling.groups.launcher import JobLauncher

_START_SECONDS = 60


class SpecLauncher(JobLauncher):
    """Launches jobs that, like a ``Nanny``, start when awaited and have ``close``."""

    job_class: Callable[..., Any]
    options: dict[str, Any]

    def __init__(self, cluster: SpecCluster, group: WorkerGroup) -> None:
        super().__init__(group)
        scheduler: Any = cluster.scheduler
        self.address = getattr(scheduler, "contact_address", None) or scheduler.address
        self.jobs: dict[str, Any] = {}
        self.starts: dict[str, asyncio.Future[Any]] = {}
        self._numbers = itertools.count()

    async def start(self, count: int) -> list[str]:
        names = [f"{self.prefix}{next(self._numbers)}" for _ in range(count)]
        for name in names:
            self.starts[name] = asyncio.ensure_future(self._start(name, self.options))
        return names

    async def _start(self, name: str, options: Mapping[str, Any]) -> None:
        self.jobs[name] = self.job_class(self.address, name=name, **options)
        await self.jobs[name]

    async def ended(self, absent: Collection[str]) -> Mapping[str, BaseException]:
        done = {name: self.starts[name] for name in absent if self.starts[name].done()}
        failed = {
            name: own_error(error)
            for name, start in done.items()
            if (error := start.exception())
        }
        return {**failed, **await self.gone(done.keys() - failed.keys())}

    async def gone(self, started: Collection[str]) -> Mapping[str, BaseException]:
        return {
            name: failure_of(self.jobs[name])
            or SetupError(f"worker {name} has closed", "See its log for the cause")
            for name in started
            if self.jobs[name].status in (Status.closed, Status.failed)
        }

    def may_cancel(self, job: str) -> bool:
        return self.starts[job].done()

    async def stop(self, jobs: Collection[str]) -> None:
        await asyncio.gather(*map(self._stop, jobs))

    async def _stop(self, name: str) -> None:
        # Let the start finish: a job closed halfway would leave its process behind.
        with suppress(Exception):  # which `ended` has reported, or is of no interest
            await asyncio.wait_for(asyncio.shield(self.starts[name]), _START_SECONDS)
        try:
            if name in self.jobs:
                await self.jobs[name].close()
        except ProcessLookupError:
            pass
        except Exception as error:  # any cluster manager's. The other jobs must end.
            logger.warning("Could not end %s: %s", name, error)
        self.starts.pop(name).cancel()
        self.jobs.pop(name, None)

    async def close(self) -> None:
        await self.stop(list(self.starts))
