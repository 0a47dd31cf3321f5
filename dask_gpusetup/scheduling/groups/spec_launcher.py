"""Jobs of a ``SpecCluster``, kept out of its ``worker_spec`` and so of its scaling."""

from __future__ import annotations

import asyncio
import inspect
import itertools
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from dask.system import CPU_COUNT
from distributed import Nanny, SpecCluster, Worker
from distributed.core import Status
from distributed.utils import import_term

from dask_gpusetup.errors import ConfigError, SetupError, logger
from dask_gpusetup.launch.host_options import check_known, own_error
from dask_gpusetup.scheduling.groups.group import (
    GROUP_VARIABLE,
    WorkerGroup,
    host_slots,
    takes_gpu,
)
from dask_gpusetup.scheduling.groups.launcher import JobLauncher
from dask_gpusetup.settings.travel import SLOT_VARIABLE

_START_SECONDS = 60
_CLOSE_SECONDS = 5


class SpecLauncher(JobLauncher):
    """A job is an object that starts when it is awaited, and has ``close``."""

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
            self.starts[name] = asyncio.ensure_future(self._start(name))
        return names

    async def _start(self, name: str) -> None:
        self.jobs[name] = self.job_class(self.address, name=name, **self.options)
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
            name: SetupError(f"worker {name} has closed", "See its log for the cause")
            for name in started
            if self.jobs[name].status in (Status.closed, Status.failed)
        }

    def may_cancel(self, job: str) -> bool:
        return self.starts[job].done()

    async def stop(self, jobs: Collection[str]) -> None:
        await asyncio.gather(*map(self._stop, jobs))

    async def _stop(self, name: str) -> None:
        # Let the start finish: a job closed halfway would leave its process behind.
        with suppress(Exception):
            await asyncio.wait_for(asyncio.shield(self.starts[name]), _START_SECONDS)
        try:
            if name in self.jobs:
                await self.jobs[name].close()
        except ProcessLookupError:
            pass
        except Exception as error:
            logger.warning("Could not end %s: %s", name, error)
        self.starts.pop(name).cancel()
        self.jobs.pop(name, None)

    async def close(self) -> None:
        await self.stop(list(self.starts))


class LocalLauncher(SpecLauncher):
    """Workers on this host, with the options of the cluster's own."""

    is_prompt = True

    def __init__(self, cluster: SpecCluster, group: WorkerGroup) -> None:
        super().__init__(cluster, group)
        self._ending: set[asyncio.Task[None]] = set()
        specs: list[Any] = [cluster.new_spec, *cluster.worker_spec.values()]
        spec: Mapping[str, Any] = next(filter(None, specs), {})
        own_class = spec.get("cls", Nanny)
        own_class = import_term(own_class) if isinstance(own_class, str) else own_class
        if not (isinstance(own_class, type) and issubclass(own_class, Nanny | Worker)):
            raise ConfigError(
                f"This cluster starts workers with {own_class!r}, which groups cannot "
                "use. They work with Nanny, Worker, dask-jobqueue and KubeCluster."
            )
        inherited = {"security": cluster.security, **spec.get("options", {})}
        for name in ("name", "resources"):
            inherited.pop(name, None)
        given = dict(group.options or {})
        self.options = inherited | given
        self.threads = self.options["nthreads"] = self.options.get("nthreads") or 1
        self.default_maximum = max(1, CPU_COUNT // self.threads)
        wants_threads = issubclass(own_class, Worker) and group.setup is None
        if wants_threads or self.address.startswith("inproc://"):
            self._in_this_process(own_class)
            return
        self.job_class = own_class if issubclass(own_class, Nanny) else Nanny
        if self.job_class is not own_class and own_class is not Worker:
            self.options.setdefault("worker_class", own_class)
        # A user's own class of nanny or worker may take keywords that Dask's do not.
        is_stock = inspect.signature(self.job_class) == inspect.signature(Nanny)
        if is_stock and self.options.get("worker_class", Worker) is Worker:
            check_known(given)
        env = {**(inherited.get("env") or {}), **(given.get("env") or {})}
        env.pop(SLOT_VARIABLE, None)
        self.options["env"] = {**env, GROUP_VARIABLE: group.name}
        self.options = self.setup.worker_options(**self.options)
        self.slots = host_slots(group, env)
        if self.slots:
            self.room = self.default_maximum = len(self.slots)

    async def stop_retired(self, jobs: Collection[str]) -> None:
        # Do not wait: a process takes seconds to end, and scaling must go on.
        ending = asyncio.create_task(self._stop_once_closed(jobs))
        self._ending.add(ending)
        ending.add_done_callback(self._ending.discard)

    async def _stop_once_closed(self, jobs: Collection[str]) -> None:
        # Let the worker close first. It calls its nanny, and would hang, holding its
        # GPU, if the nanny had stopped listening.
        closed = asyncio.gather(*(self.jobs[name].finished() for name in jobs))
        with suppress(TimeoutError):
            await asyncio.wait_for(closed, _CLOSE_SECONDS)
        await self.stop(jobs)

    async def start(self, count: int) -> list[str]:
        await self._all_ended()  # Retired workers hold their GPUs until then.
        return await super().start(count)

    async def close(self) -> None:
        await self._all_ended()
        await super().close()

    async def _all_ended(self) -> None:
        if self._ending:
            await asyncio.wait(self._ending)

    def _in_this_process(self, own_class: type) -> None:
        if takes_gpu(self.setup):
            raise ConfigError(
                f"The group {self.group.name!r} needs a process for each GPU, and this "
                "cluster's workers are threads. Start it with processes=True."
            )
        # Apply no set-up: it would hide the GPUs from the caller's own process.
        self.job_class = own_class
        self.options["resources"] = self.offer().kinds[0]
