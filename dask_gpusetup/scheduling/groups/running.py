"""A group on a cluster: its limits, and its jobs."""

from __future__ import annotations

import math
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import dask
from distributed.core import Status
from distributed.deploy import Cluster
from distributed.utils import NoOpAwaitable

from dask_gpusetup import values
from dask_gpusetup.errors import ConfigError
from dask_gpusetup.scheduling.groups.group import checked_count
from dask_gpusetup.scheduling.groups.job import Limits
from dask_gpusetup.scheduling.groups.scaler import GroupScaler


class RunningGroup:
    """A group on a cluster, as ``worker_groups(cluster)[name]`` returns it.

    All numbers count workers. See `worker_groups` for an example.

    Notes
    -----
    A worker that is to go finishes the tasks that it has begun, hands the others back,
    and moves its results to other workers. It stays for as long as they have no room
    for those, or while it holds an actor. The group's ``repr`` then says why.

    A CPU worker also stays if only GPU workers could take its results. To give the last
    GPU back while you hold its futures, keep one CPU worker.

    No group shrinks during ``client.restart()`` or ``client.restart_workers()``.
    """

    def __init__(
        self, cluster: Cluster, scaler: GroupScaler, wake: Callable[[], None]
    ) -> None:
        self._cluster = cluster
        self._scaler = scaler
        self._wake = wake

    @property
    def name(self) -> str:
        """The name of the `WorkerGroup`."""
        return self._scaler.launcher.group.name

    @property
    def workers(self) -> list[str]:
        """The addresses of the group's workers that have joined."""
        if self._cluster.status is not Status.running:
            return []
        joined = dict(self._cluster.scheduler_info["workers"])
        prefix = self._scaler.launcher.prefix
        return [a for a, info in joined.items() if str(info["name"]).startswith(prefix)]

    @property
    def error(self) -> BaseException | None:
        """Why the group's workers fail to start, or ``None`` if they do not."""
        return self._scaler.backoff.error

    def scale(self, n: int) -> Any:
        """Keep a fixed number of workers, and stop adapting. This does not wait.

        Parameters
        ----------
        n
            The number of workers, which is rounded up to whole jobs.

        Raises
        ------
        ConfigError
            If `n` is not a whole number from 0, or the cluster is closed.
        """
        jobs = math.ceil(checked_count("n", n) / self._scaler.launcher.workers_per_job)
        self._set(Limits(jobs, jobs))
        return NoOpAwaitable() if self._cluster.asynchronous else None

    def adapt(
        self,
        minimum: int = 0,
        maximum: int | None = None,
        *,
        interval: str | float | timedelta | None = None,
        wait_count: int | None = None,
    ) -> None:
        """Follow the demand for the group's resources, until `scale` is called.

        Parameters
        ----------
        minimum, maximum
            On one host ``maximum`` is by default its GPU slots or its cores. Elsewhere
            it is required.
        interval, wait_count
            The time between decisions, and how many in a row must find a worker
            needless. By default those of ``distributed.adaptive`` in Dask's config.

        Raises
        ------
        ConfigError
            If `maximum` is missing, is below `minimum` or is too low for one job, or if
            the cluster is closed.

        Notes
        -----
        The group grows for tasks whose inputs are ready. Jobs that wait in a batch
        queue count as workers, and are the first to be cancelled.

        A task that several groups can run goes to workers that are there already, then
        to a group without GPUs, then to the one with the fewest GPUs in a worker, and
        the fewest resources. Unrestricted work starts GPU workers only if no CPU worker
        or CPU group can take it. It does run on those that are up, unless you call
        `reserve_workers`.
        """
        launcher = self._scaler.launcher
        minimum = checked_count("minimum", minimum)
        if maximum is None and launcher.default_maximum is not None:
            maximum = max(minimum, launcher.default_maximum)
        if maximum is None:
            raise ConfigError(
                f"The group {self.name!r} would ask for a worker for each waiting "
                "task. Give a limit, like adapt(maximum=8)."
            )
        maximum = checked_count("maximum", maximum)
        if maximum < minimum:
            raise ConfigError(
                f"maximum={maximum} is below minimum={minimum}. Raise it."
            )
        per_job = launcher.workers_per_job
        least = math.ceil(minimum / per_job)
        if maximum and maximum // per_job < max(least, 1):
            raise ConfigError(
                f"maximum={maximum} is too low, since each job of the group "
                f"{self.name!r} has {per_job} workers. Raise it to "
                f"{max(least, 1) * per_job}, or make the jobs smaller."
            )
        most = max(least, min(maximum, launcher.room or maximum) // per_job)
        if interval is None:
            interval = dask.config.get("distributed.adaptive.interval")
        seconds = values.checked("interval", interval, values.seconds)
        if wait_count is None:
            wait_count = dask.config.get("distributed.adaptive.wait-count")
        patience = seconds * (checked_count("wait_count", wait_count, least=1) - 1)
        self._set(Limits(least, most, seconds, patience))

    def _set(self, limits: Limits) -> None:
        if self._cluster.status is not Status.running:
            raise ConfigError(
                f"The cluster of the group {self.name!r} is closed. Start a new one."
            )
        self._scaler.limits = limits
        self._wake()

    def __repr__(self) -> str:
        limits, per_job = self._scaler.limits, self._scaler.launcher.workers_per_job
        least, most = limits.least * per_job, limits.most * per_job
        wanted = f"adapts from {least} to {most}" if least < most else f"wants {most}"
        failing = f", failing: {self.error}" if self.error else ""
        if waiting := self._scaler.waiting:
            failing += f", {waiting} waiting for a slot"
        if stall := self._scaler.stall:
            failing += f", one stays since {stall}"
        return (
            f"<worker group {self.name!r}: has {len(self.workers)}, {wanted}{failing}>"
        )
