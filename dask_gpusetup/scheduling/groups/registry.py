"""The groups of one cluster, and the loop that scales them together."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from distributed import Scheduler, SpecCluster
from distributed.core import Status
from distributed.deploy import Cluster

from dask_gpusetup.compat import clusters
from dask_gpusetup.errors import ConfigError, logger, suggestion
from dask_gpusetup.hooks import call_hook
from dask_gpusetup.scheduling.groups.fleet import Fleet
from dask_gpusetup.scheduling.groups.group import WorkerGroup
from dask_gpusetup.scheduling.groups.launcher import Launcher
from dask_gpusetup.scheduling.groups.running import RunningGroup
from dask_gpusetup.scheduling.groups.sizing import Tasks, targets
from dask_gpusetup.scheduling.groups.spec import LocalLauncher
from dask_gpusetup.scheduling.install import watch, watch_through

_ATTRIBUTE = "_gpusetup_groups"
_FAREWELL_SECONDS = 2
_WHY_NOT_ADAPT = (
    "cluster.adapt() cannot go with worker groups: it would start the cluster's own "
    "workers for tasks that they cannot run, and retire the groups' workers. Put those "
    "workers in a group too: worker_groups(cluster).add(WorkerGroup('cpu')).adapt(...)."
)


def worker_groups(cluster: Cluster) -> WorkerGroups:
    """The worker groups of a cluster, by name, with ``add`` to start another.

    It works on a ``SpecCluster``, a ``LocalCluster``, dask-jobqueue's clusters and a
    ``KubeCluster``. ``cluster.scale()`` leaves groups alone; closing it ends them.

    Examples
    --------
    >>> gpu = WorkerGroup("gpu", GPUSetup.from_profile("default"))  # doctest: +SKIP
    >>> worker_groups(cluster).add(gpu).adapt(maximum=4)  # doctest: +SKIP
    """
    if not (isinstance(cluster, SpecCluster) or _is_a(cluster, *_KUBERNETES)):
        raise ConfigError(
            f"A {type(cluster).__name__} cannot have worker groups. Pass a "
            "SpecCluster, a LocalCluster, a dask-jobqueue cluster or a KubeCluster."
        )
    found: WorkerGroups = vars(cluster).setdefault(_ATTRIBUTE, WorkerGroups(cluster))
    return found


async def add_groups(cluster: Cluster, groups: Iterable[WorkerGroup]) -> None:
    for group in groups:
        await worker_groups(cluster).add(group)


_KUBERNETES = ("dask_kubernetes.operator", "KubeCluster")
_JOBQUEUE = ("dask_jobqueue.core", "JobQueueCluster")


def _is_a(cluster: object, module: str, name: str) -> bool:
    return isinstance(cluster, getattr(sys.modules.get(module), name, ()))


class WorkerGroups(Mapping[str, RunningGroup]):
    """A cluster's groups, by name."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster: Any = cluster
        self._groups: dict[str, RunningGroup] = {}
        self._fleets: list[Fleet] = []
        self._adding = asyncio.Lock()
        self._woken = asyncio.Event()
        self._loop: asyncio.Task[None] | None = None
        self._closing = False

    def add(self, group: WorkerGroup) -> Any:
        """Start a group with its ``count`` workers, and return it, ready to scale.

        On one host this waits for them. If one cannot start, its error is raised and
        the cluster is as it was. On an asynchronous cluster, await the call.
        """
        if not isinstance(group, WorkerGroup):
            raise ConfigError(
                f"{group!r} is not a WorkerGroup. Write it like "
                "add(WorkerGroup('gpu', GPUSetup.from_profile('default')))."
            )
        if self._cluster.status is not Status.running or self._closing:
            raise ConfigError(
                f"The cluster is {self._cluster.status.name}, not running. "
                "Await an asynchronous one first, or start a new one."
            )
        return self._cluster.sync(self._add, group)

    async def _add(self, group: WorkerGroup) -> RunningGroup:
        cluster = self._cluster
        async with self._adding:
            if group.name in self._groups:
                raise ConfigError(
                    f"The cluster already has a group {group.name!r}. "
                    "Scale that one, or choose another name."
                )
            if clusters.is_adapting(cluster):
                raise ConfigError(_WHY_NOT_ADAPT)
            launcher = self._launcher(group)
            if isinstance(
                cluster.scheduler if isinstance(cluster, SpecCluster) else None,
                Scheduler,
            ):
                watch(cluster.scheduler)
            else:
                await watch_through(cluster.scheduler_comm)
            await launcher.open()
            fleet = Fleet(launcher, cluster.scheduler_comm)
            running = self._groups[group.name] = RunningGroup(
                cluster, fleet, self._wake
            )
            self._fleets.append(fleet)
            if self._loop is None:
                self._take_part()
            self._woken.set()
        if launcher.is_prompt:
            await self._wait_for(running, fleet)
        return running

    def _launcher(self, group: WorkerGroup) -> Launcher:
        launcher: Launcher
        if _is_a(self._cluster, *_KUBERNETES):
            (launcher,) = call_hook("kubernetes_launcher", self._cluster, group)
        elif _is_a(self._cluster, *_JOBQUEUE):
            (launcher,) = call_hook("jobqueue_launcher", self._cluster, group)
        else:
            launcher = LocalLauncher(self._cluster, group)
        return launcher

    def _take_part(self) -> None:
        stock_adapt = self._cluster.adapt

        def adapt(*args: Any, **kwargs: Any) -> Any:
            if self._groups:
                raise ConfigError(_WHY_NOT_ADAPT)
            return stock_adapt(*args, **kwargs)

        self._cluster.adapt = adapt
        clusters.before_closing(self._cluster, self._close)
        self._loop = asyncio.create_task(self._keep_scaling())

    async def _wait_for(self, running: RunningGroup, fleet: Fleet) -> None:
        limits, fleet.warns = fleet.limits, False
        while len(running.workers) < limits.most and fleet.limits is limits:
            if self._closing:
                return
            if error := running.error:
                del self._groups[running.name]
                self._fleets.remove(fleet)
                await fleet.close()
                raise error
            await asyncio.sleep(0.02)
        fleet.warns = True

    def _wake(self) -> None:
        self._cluster.loop.add_callback(self._woken.set)

    async def _keep_scaling(self) -> None:
        last_error = ""
        while not self._closing:
            self._woken.clear()
            try:
                await self._decide()
            except Exception as error:
                if repr(error) != last_error:
                    logger.warning("Could not scale the worker groups: %r", error)
                last_error = repr(error)
            interval = min((fleet.limits.interval for fleet in self._fleets), default=1)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), interval)

    async def _decide(self) -> None:
        fleets = list(self._fleets)
        survey = await self._cluster.scheduler_comm.gpusetup_survey(
            groups=[fleet.supply() for fleet in fleets]
        )
        standings = [
            fleet.observe(rows)
            for fleet, rows in zip(fleets, survey["workers"], strict=True)
        ]
        wanted = targets([Tasks(*row) for row in survey["tasks"]], standings)
        for fleet, workers in zip(fleets, wanted, strict=True):
            if fleet in self._fleets and not self._closing:
                fleet.pursue(workers)

    async def _close(self) -> None:
        self._closing = True
        async with self._adding:
            assert self._loop is not None
            self._loop.cancel()
            await asyncio.wait([self._loop])
            fleets, self._fleets = self._fleets, []
            closings = (fleet.close() for fleet in fleets)
            for error in await asyncio.gather(*closings, return_exceptions=True):
                if error is not None:
                    logger.warning("Could not end a worker group: %r", error)
            # A KubeCluster's scheduler may stay, and must not count on the groups.
            with suppress(OSError, TimeoutError):
                survey = self._cluster.scheduler_comm.gpusetup_survey(groups=[])
                await asyncio.wait_for(survey, _FAREWELL_SECONDS)

    def __getitem__(self, name: str) -> RunningGroup:
        if name not in self._groups:
            hint = suggestion(name, self._groups) if self._groups else "Add it first."
            raise KeyError(f"There is no worker group {name!r}. {hint}")
        return self._groups[name]

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._groups))

    def __len__(self) -> int:
        return len(self._groups)

    def __repr__(self) -> str:
        return repr(self._groups)
