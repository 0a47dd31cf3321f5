"""The groups of one cluster, and the loop that scales them together."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from distributed import Scheduler, SpecCluster
from distributed.core import Status
from distributed.deploy import Cluster

from dask_gpusetup.compat import private
from dask_gpusetup.compat.patch import patched
from dask_gpusetup.errors import ConfigError, logger, suggestion
from dask_gpusetup.hooks import call_hook
from dask_gpusetup.scheduling.groups.group import WorkerGroup
from dask_gpusetup.scheduling.groups.job import Limits
from dask_gpusetup.scheduling.groups.launcher import JobLauncher
from dask_gpusetup.scheduling.groups.local_launcher import LocalLauncher
from dask_gpusetup.scheduling.groups.rota import Rota, keeper_group
from dask_gpusetup.scheduling.groups.running import RunningGroup
from dask_gpusetup.scheduling.groups.scaler import GroupScaler
from dask_gpusetup.scheduling.groups.sizing import targets
from dask_gpusetup.scheduling.install import install_here, require_plugin
from dask_gpusetup.scheduling.plugin.messages import Survey, TaskCount, WorkerLoad

_ATTRIBUTE = "_gpusetup_groups"
_FAREWELL_SECONDS = 2
# The keeper is a CPU worker that only holds the results of workers that give up their
# GPUs. An empty one stays for this long, since it may soon be needed again.
_KEEPER_SECONDS = 60
_WHY_NOT_ADAPT = (
    "cluster.adapt() cannot go with worker groups: it would start the cluster's own "
    "workers for tasks that they cannot run, and retire the groups' workers. Put those "
    "workers in a group too: worker_groups(cluster).add(WorkerGroup('cpu')).adapt(...)."
)


def worker_groups(cluster: Cluster) -> WorkerGroups:
    """Return the worker groups of a cluster, by name, with ``add`` to start another.

    Parameters
    ----------
    cluster
        A ``SpecCluster``, a ``LocalCluster``, one of dask-jobqueue's clusters or a
        ``KubeCluster``.

    Returns
    -------
    WorkerGroups
        A mapping of `RunningGroup`. It is the same object at each call.

    Raises
    ------
    ConfigError
        For any other kind of cluster.

    Notes
    -----
    - ``cluster.scale()`` leaves groups alone, and closing the cluster ends them.
    - ``cluster.adapt()`` is refused beside groups, since it would start workers for
      tasks that they cannot run. Put those workers in a group too.
    - Workers start and end in whole jobs: a nanny, a batch job or a Pod.
    - A group whose workers fail to start tries a few times, and warns the clients. It
      then waits for ``scale`` or ``adapt``. A batch job's error is read from its log,
      so put ``log_directory`` where the nodes share it.
    - On a batch system or Kubernetes a group's GPU is unknown until its first worker
      joins, so a task that asks for too much ``GPU-MEMORY`` still starts a job.
    - XGBoost remembers which workers hold the data, so fix a group's size for training.

    Examples
    --------
    >>> from distributed import LocalCluster
    >>> from dask_gpusetup import GPUSetup, WorkerGroup, worker_groups
    >>> gpu = WorkerGroup("gpu", GPUSetup.from_profile("default"))
    >>> with LocalCluster(n_workers=0, dashboard_address="127.0.0.1:0") as cluster:
    ...     groups = worker_groups(cluster)
    ...     groups.add(gpu).adapt(maximum=2)
    ...     print(groups["gpu"])
    <worker group 'gpu': has 0, adapts from 0 to 2>
    """
    if not (isinstance(cluster, SpecCluster) or _is_a(cluster, *_KUBERNETES)):
        raise ConfigError(
            f"A {type(cluster).__name__} cannot have worker groups. Pass a "
            "SpecCluster, a LocalCluster, a dask-jobqueue cluster or a KubeCluster."
        )
    found: WorkerGroups = vars(cluster).setdefault(_ATTRIBUTE, WorkerGroups(cluster))
    return found


async def add_groups(cluster: Cluster, groups: Iterable[WorkerGroup]) -> None:
    await worker_groups(cluster)._add(*groups)


_KUBERNETES = ("dask_kubernetes.operator", "KubeCluster")
_JOBQUEUE = ("dask_jobqueue.core", "JobQueueCluster")


def _is_a(cluster: object, module: str, name: str) -> bool:
    return isinstance(cluster, getattr(sys.modules.get(module), name, ()))


class WorkerGroups(Mapping[str, RunningGroup]):
    """A cluster's groups, as a mapping from name to `RunningGroup`."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster: Any = cluster
        self._groups: dict[str, RunningGroup] = {}
        self._scalers: list[GroupScaler] = []
        self._rota = Rota()
        #: Scales the keeper. Made at first need, and not listed in `_groups`.
        self._keeper: GroupScaler | None = None
        self._adding = asyncio.Lock()
        self._woken = asyncio.Event()
        self._loop: asyncio.Task[None] | None = None
        self._closing = False

    def add(self, group: WorkerGroup) -> Any:
        """Start a group with its ``count`` workers.

        On one host this waits until they have joined, or wait for a slot. If one
        cannot start, its error is raised and the cluster is as it was.

        Parameters
        ----------
        group
            A `WorkerGroup`.

        Returns
        -------
        RunningGroup
            The group, ready to scale. On an asynchronous cluster, await the call.

        Raises
        ------
        ConfigError
            If the name is taken, or the cluster is not running or is adapting.
        SetupError
            If this package's scheduler plugin is turned off or cannot be installed.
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

    async def _add(self, *groups: WorkerGroup) -> RunningGroup:
        """Add groups and return the last. No worker starts until all are known."""
        async with self._adding:
            try:
                added = [await self._register(group) for group in groups]
            finally:
                if self._scalers and self._loop is None:
                    self._patch_cluster()
                    self._loop = asyncio.create_task(self._keep_scaling())
            self._woken.set()
        prompt = [group for group in added if group._scaler.launcher.is_prompt]
        for group in prompt:
            group._scaler.warns = False  # The error is raised instead.
        for group in prompt:
            await self._wait_for(group, group._scaler)
        return added[-1]

    async def _register(self, group: WorkerGroup) -> RunningGroup:
        cluster = self._cluster
        if group.name in self._groups:
            raise ConfigError(
                f"The cluster already has a group {group.name!r}. "
                "Scale that one, or choose another name."
            )
        adaptive = private(cluster, "_adaptive")
        if adaptive is not None and adaptive.state in ("starting", "running"):
            raise ConfigError(_WHY_NOT_ADAPT)
        launcher = self._launcher(group)
        await self._require_plugin()
        await launcher.open()
        scaler = GroupScaler(launcher, cluster.scheduler_comm)
        self._groups[group.name] = RunningGroup(cluster, scaler, self._wake)
        self._scalers.append(scaler)
        return self._groups[group.name]

    def _launcher(self, group: WorkerGroup) -> JobLauncher:
        launcher: JobLauncher
        if _is_a(self._cluster, *_KUBERNETES):
            (launcher,) = call_hook("kubernetes_launcher", self._cluster, group)
        elif _is_a(self._cluster, *_JOBQUEUE):
            (launcher,) = call_hook("jobqueue_launcher", self._cluster, group)
        else:
            launcher = LocalLauncher(
                self._cluster, group, lambda: [s.launcher for s in self._scalers]
            )
        return launcher

    async def _require_plugin(self) -> None:
        scheduler = getattr(self._cluster, "scheduler", None)
        if isinstance(scheduler, Scheduler):
            install_here(scheduler)
        await require_plugin(self._cluster.scheduler_comm, "A worker group")

    def _patch_cluster(self) -> None:
        def adapt(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._groups:
                raise ConfigError(_WHY_NOT_ADAPT)
            return original(*args, **kwargs)

        # A cluster has no hook for closing, and its scheduler may outlive it.
        async def close(original: Any, /, *args: Any, **kwargs: Any) -> None:
            try:
                await self._close()
            finally:
                patches.close()
                await original(*args, **kwargs)

        with ExitStack() as stack:
            stack.enter_context(patched(self._cluster, "adapt", adapt))
            stack.enter_context(patched(self._cluster, "_close", close))
            patches = stack.pop_all()

    async def _wait_for(self, running: RunningGroup, scaler: GroupScaler) -> None:
        limits = scaler.limits
        while len(running.workers) + scaler.waiting < limits.most:
            if self._closing:
                return
            if scaler.limits is not limits:
                break
            if error := running.error:
                del self._groups[running.name]
                self._scalers.remove(scaler)
                await scaler.close()
                raise error
            await asyncio.sleep(0.02)
        scaler.warns = True

    def _wake(self) -> None:
        self._cluster.loop.add_callback(self._woken.set)

    async def _keep_scaling(self) -> None:
        last_error = ""
        while not self._closing:
            self._woken.clear()
            try:
                await self._decide()
            except Exception as error:  # The groups would never scale again.
                if repr(error) != last_error:
                    logger.warning("Could not scale the worker groups: %r", error)
                last_error = repr(error)
            interval = min(
                (scaler.limits.interval for scaler in self._scalers), default=1
            )
            with suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), interval)

    async def _decide(self) -> None:
        scalers = list(self._scalers)
        reply = await self._cluster.scheduler_comm.gpusetup_survey(
            groups=[scaler.offer()._asdict() for scaler in scalers]
        )
        if reply is None:  # The plugin was unregistered, and groups cannot do without.
            await self._require_plugin()
            return
        survey = Survey(*reply)  # Named tuples arrive as plain ones.
        states = [
            scaler.observe(
                [WorkerLoad(*row) for row in rows], survey.started, survey.awaited
            )
            for scaler, rows in zip(scalers, survey.workers, strict=True)
        ]
        tasks = [TaskCount(*row) for row in survey.tasks]
        wanted = dict(zip(scalers, targets(tasks, states), strict=True))
        await self._rota.decide(wanted)
        self._add_keeper(wanted)
        for scaler, workers in wanted.items():
            if scaler in self._scalers and not self._closing:
                scaler.scale_to(workers)

    def _add_keeper(self, wanted: dict[GroupScaler, int]) -> None:
        """Add a keeper to ``wanted`` if a GPU worker cannot leave for its results."""
        yielding = [scaler for scaler in wanted if scaler.yielding]
        keeper = self._keeper
        if any(scaler.stall or (keeper and keeper.jobs) for scaler in yielding):
            if keeper is None:
                launcher = self._launcher(keeper_group())
                keeper = GroupScaler(launcher, self._cluster.scheduler_comm)
                keeper.limits = Limits(0, 1, patience=_KEEPER_SECONDS)
                self._keeper = keeper
                self._scalers.append(keeper)
            wanted[keeper] = 1
        is_settled = keeper and (
            keeper.backoff.error or any(job.workers for job in keeper.jobs.values())
        )
        for scaler in wanted:
            scaler.expects_keeper = bool(scaler.yielding) and not is_settled

    async def _close(self) -> None:
        self._closing = True
        async with self._adding:
            assert self._loop is not None
            self._loop.cancel()
            await asyncio.wait([self._loop])
            scalers, self._scalers = self._scalers, []
            closings = (scaler.close() for scaler in scalers)
            for error in await asyncio.gather(*closings, return_exceptions=True):
                if error is not None:
                    logger.warning("Could not end a worker group: %r", error)
            # Tell the scheduler that the groups are gone: a KubeCluster's may stay.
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
