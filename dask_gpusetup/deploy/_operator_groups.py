"""Run a `WorkerGroup` on a ``KubeCluster``, as the operator's ``DaskWorkerGroup``."""

from __future__ import annotations

import asyncio
import json
import time
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import kr8s
from kr8s.asyncio.objects import Deployment, new_class

from dask_gpusetup.deploy import _worker_flags, kubernetes
from dask_gpusetup.errors import ConfigError, SetupError
from dask_gpusetup.scheduling.groups.group import GROUP_VARIABLE, WorkerGroup
from dask_gpusetup.scheduling.groups.launcher import JobLauncher

# Where the operator's framework notes the manifest that it has acted on.
_HANDLED = "kopf.zalando.org/last-handled-configuration"
_OPERATOR_SECONDS = 120
_CANNOT_START = {
    "CrashLoopBackOff",
    "CreateContainerConfigError",
    "CreateContainerError",
    "ImagePullBackOff",
    "InvalidImageName",
}


class OperatorLauncher(JobLauncher):
    """A job is one of the Deployments that the operator makes for the group."""

    def __init__(self, cluster: Any, group: WorkerGroup) -> None:
        super().__init__(group)
        self._cluster = cluster
        self._name = f"{cluster.name}-{group.name}"
        self.prefix = f"{self._name}-worker-"
        self._known: set[str] = set()
        self._resource: Any = None

    async def open(self) -> None:
        namespace = self._cluster.namespace
        api: Any = await kr8s.asyncio.api()
        (own,) = [
            c
            async for c in api.get(
                "daskclusters", self._cluster.name, namespace=namespace
            )
        ]
        if [
            a
            async for a in api.get("daskautoscalers", namespace=namespace)
            if a.spec.cluster == own.name
        ]:
            raise ConfigError(
                f"The cluster {own.name!r} has an autoscaler, which would retire the "
                "group's workers. End it with cluster.scale(n), and adapt groups."
            )
        manifest = self._manifest(own.raw.to_dict())
        kind = new_class("DaskWorkerGroup", manifest["apiVersion"])
        self._resource = await kind(manifest, namespace=namespace)
        if await self._resource.exists():
            raise ConfigError(
                f"The DaskWorkerGroup {self._name!r} exists already. Choose another "
                f"name, or call cluster.delete_worker_group({self.group.name!r})."
            )
        await self._resource.create()

    def _manifest(self, cluster: Mapping[str, Any]) -> dict[str, Any]:
        options = dict(self.group.options or {})
        options["env"] = {**options.get("env", {}), GROUP_VARIABLE: self.group.name}
        if options.get("gpus") == 0:
            self.has_gpu = False
        with warnings.catch_warnings():
            # Unlike the operator, a group can scale down Pods with several workers.
            warnings.filterwarnings("ignore", "Each Pod runs")
            try:
                manifest = kubernetes.worker_group(
                    self.setup, cluster, self.group.name, n_workers=0, **options
                )
            except TypeError as error:
                raise ConfigError(
                    f"The options of the group {self.group.name!r} make no Pod: {error}"
                ) from error
        container = kubernetes._worker_container(manifest["spec"]["worker"])
        words = [*container.get("command", []), *container["args"]]
        workers, threads = (
            _worker_flags.value_of(flag, words) or ""
            for flag in ("--nworkers", "--nthreads")
        )
        self.workers_per_job = int(workers) if workers.isdigit() else 1
        self.threads = int(threads) if threads.isdigit() else 1
        return manifest

    async def start(self, count: int) -> Collection[str]:
        await self._set_replicas(len(self._known) + count)
        new = {made.name for made in await self._list("deployments")} - self._known
        self._known |= new
        return new

    async def stop(self, jobs: Collection[str]) -> None:
        # Given fewer replicas, the operator would retire workers of any group. So
        # delete these jobs' Deployments first, which leaves it nothing to do.
        for name in jobs:
            with suppress(kr8s.NotFoundError):
                doomed = await Deployment(name, namespace=self._cluster.namespace)
                await doomed.delete()
        self._known -= set(jobs)
        await self._set_replicas(len(await self._list("deployments")))

    async def _set_replicas(self, replicas: int) -> None:
        """Return once the operator has acted, so that it never sees an old number."""
        await self._resource.patch({"spec": {"worker": {"replicas": replicas}}})
        deadline = time.monotonic() + _OPERATOR_SECONDS
        while time.monotonic() < deadline:
            handled = json.loads(self._resource.annotations.get(_HANDLED, "{}"))
            if handled.get("spec", {}).get("worker", {}).get("replicas") == replicas:
                return
            await asyncio.sleep(0.2)
            await self._resource.refresh()
        raise SetupError(
            f"the operator has not scaled {self._name} in {_OPERATOR_SECONDS} s",
            "See the log of its Pod",
        )

    async def _list(self, kind: str) -> list[Any]:
        found = kr8s.asyncio.get(
            kind,
            namespace=self._cluster.namespace,
            label_selector={"dask.org/workergroup-name": self._name},
        )
        return [item async for item in found]

    async def ended(self, absent: Collection[str]) -> Mapping[str, BaseException]:
        present = {found.name for found in await self._list("deployments")}
        errors = {
            name: SetupError(
                f"the Deployment {name} was deleted", "Scale the group instead"
            )
            for name in set(absent) - present
        }
        for pod in await self._list("pods"):
            job = next((name for name in absent if pod.name.startswith(name)), None)
            if job and (reason := await _failure(pod)):
                errors[job] = SetupError(
                    f"Pod {pod.name} cannot start: {reason}", "Fix the group's options"
                )
        return errors

    async def close(self) -> None:
        with suppress(kr8s.NotFoundError):
            await self._resource.delete()


async def _failure(pod: Any) -> str | None:
    for status in pod.raw.get("status", {}).get("containerStatuses", []):
        waiting = status.get("state", {}).get("waiting", {})
        if waiting.get("reason") in _CANNOT_START:
            detail = waiting.get("message", "")
            with suppress(Exception):  # A container that never ran has no log.
                log = pod.logs(container=status["name"], previous=True, tail_lines=1)
                detail = " ".join([line async for line in log]) or detail
            return f"{waiting['reason']}: {detail}"
    return None
