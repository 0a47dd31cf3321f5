"""Workers on this host, which share its GPUs and its memory."""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dask.system import CPU_COUNT
from dask.utils import format_bytes
from distributed import Nanny, SpecCluster, Worker
from distributed.core import Status
from distributed.system import MEMORY_LIMIT
from distributed.utils import import_term
from distributed.worker_memory import parse_memory_limit

from dask_gpusetup.compat.on_nanny import expect_exit
from dask_gpusetup.errors import ConfigError, logger
from dask_gpusetup.launch.host_options import check_known
from dask_gpusetup.launch.local_cluster import LocalGPUCluster
from dask_gpusetup.launch.nanny import GPUNanny, gpu_nanny_class
from dask_gpusetup.scheduling.groups.group import (
    GROUP_VARIABLE,
    WorkerGroup,
    host_slots,
    takes_gpu,
)
from dask_gpusetup.scheduling.groups.host_memory import MemoryUse, next_limit
from dask_gpusetup.scheduling.groups.spec_launcher import SpecLauncher
from dask_gpusetup.scheduling.plugin.messages import KEEPER
from dask_gpusetup.settings.travel import SLOT_VARIABLE

_CLOSE_SECONDS = 5
_REFRESH_SECONDS = 2
# The host memory of the keeper, relative to that of a worker with a whole GPU. The
# keeper is a CPU worker that holds the results of workers that give up their GPUs.
_KEEPER_SHARES = 0.5


async def _closed(job: Nanny | Worker) -> None:
    """Wait for a job whose worker has been told to close."""
    if isinstance(job, Nanny) and job.process:
        if job.status is Status.running:
            job.close_gracefully()
        # Unless its nanny asks too, the process lingers for two seconds, on its GPU.
        expect_exit("gpusetup-retired", job)
    await job.finished()  # type: ignore[no-untyped-call]


class LocalLauncher(SpecLauncher):
    """Workers on this host, with the options of the cluster's own."""

    is_prompt = True

    def __init__(
        self,
        cluster: SpecCluster,
        group: WorkerGroup,
        neighbours: Callable[[], Iterable[Any]],
    ) -> None:
        """``neighbours`` returns the launchers of all of the cluster's groups."""
        super().__init__(cluster, group)
        self._cluster, self._neighbours = cluster, neighbours
        self._limits: dict[str, int] = {}
        #: A worker's memory limit from the options, and whether a share of the host's
        #: memory replaces it.
        self._limit, self._divides = 0, False
        self._expected = 0
        self._shares_next = False
        self._next_refresh = 0.0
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
        for name in ("name", "resources", "claims", "slot_request"):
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
        stock = inspect.signature(Nanny), inspect.signature(GPUNanny)
        is_stock = inspect.signature(self.job_class) in stock
        if is_stock and self.options.get("worker_class", Worker) is Worker:
            check_known(given)
        env = {**(inherited.get("env") or {}), **(given.get("env") or {})}
        env.pop(SLOT_VARIABLE, None)
        self.options["env"] = {**env, GROUP_VARIABLE: group.name}
        self.options = self.setup.worker_options(**self.options)
        self.slots = host_slots(group, env)
        if self.slots:
            self.room = self.default_maximum = len(self.slots)
            self.job_class = gpu_nanny_class(self.job_class)
        self._expected = group._expected_workers(env) // self.gpus_per_worker
        self._limit = self._parse_limit()
        ours = cluster if isinstance(cluster, LocalGPUCluster) else None
        self._divides = self.options.get("memory_limit", "auto") == "auto" or bool(
            "memory_limit" not in given and ours and ours._host.divides_memory
        )

    def _parse_limit(self) -> int:
        limit = self.options.get("memory_limit", "auto")
        try:
            return parse_memory_limit(limit, self.threads, logger=logger) or 0
        except (ValueError, TypeError, OverflowError):
            raise ConfigError(
                f"The group {self.group.name!r} has memory_limit={limit!r}, which is "
                "not a size. Write one like '16GiB'."
            ) from None

    async def stop_retired(self, jobs: Collection[str]) -> None:
        # Do not wait: a process takes seconds to end, and scaling must go on.
        ending = asyncio.create_task(self._stop_once_closed(jobs))
        self._ending.add(ending)
        ending.add_done_callback(self._ending.discard)

    async def _stop_once_closed(self, jobs: Collection[str]) -> None:
        # Let the worker close first. It calls its nanny, and would hang, holding its
        # GPU, if the nanny had stopped listening.
        closed = asyncio.gather(*(_closed(self.jobs[name]) for name in jobs))
        with suppress(TimeoutError):
            await asyncio.wait_for(closed, _CLOSE_SECONDS)
        await self.stop(jobs)

    async def refresh_slots(self) -> None:
        if time.monotonic() > self._next_refresh:
            found = await asyncio.to_thread(host_slots, self.group, self.options["env"])
            # With none left, the workers fail, and say why.
            self.slots = found or self.slots
            self._next_refresh = time.monotonic() + _REFRESH_SECONDS

    def takes_turns(self) -> bool:
        rivals = [o for o in self._neighbours() if o is not self and o.gpus & self.gpus]
        when_full = self.setup._assignment.when_full
        if when_full == "share" and self.limits.least < self.limits.most:
            # Sharing is the default, but is needless where a group can give way.
            return any(o.limits.least < max(o.limits.most, 1) for o in rivals)
        return when_full == "wait" and bool(rivals)

    def may_wait(self) -> Collection[str]:
        nannies = {n: job for n, job in self.jobs.items() if isinstance(job, GPUNanny)}
        return [name for name, nanny in nannies.items() if nanny.is_waiting]

    async def gone(self, started: Collection[str]) -> Mapping[str, BaseException]:
        # A nanny that fails after its wait closes first, and then records why.
        return await super().gone(set(started).difference(self.may_wait()))

    def share_next(self) -> bool:
        is_allowed = self.setup._assignment.when_full == "share"
        self._shares_next = is_allowed and self.gpus_per_worker == 1
        return self._shares_next

    async def start(self, count: int) -> list[str]:
        await self._all_ended()  # Retired workers hold their GPUs until then.
        limit = self._next_limit(count) if self._divides else self._limit
        if self._divides:
            self.options = {**self.options, "memory_limit": limit}
        if issubclass(self.job_class, GPUNanny) and self.slots:  # type: ignore[arg-type]
            request = self.setup._assignment
            if self.takes_turns() and not self._shares_next:
                request = replace(request, when_full="wait")
            self.options = {**self.options, "slot_request": request}
        self._shares_next = False
        names = await super().start(count)
        self._limits = {n: self._limits.get(n, limit) for n in self.starts}
        return names

    def _next_limit(self, starting: int) -> int:
        share = next_limit(MEMORY_LIMIT, self._memory_uses(starting))
        if not self._shares_by_gpu():
            return min(self._limit, share) * self.gpus_per_worker
        part = self.gpus_per_worker / self.setup._assignment.workers_per_gpu
        return int(share * (part if self.slots else _KEEPER_SHARES))

    def _shares_by_gpu(self) -> bool:
        """Whether host memory is allotted per GPU, since groups take turns on them."""
        is_keeper = KEEPER in (self.group.resources or ())
        return self._divides and (is_keeper or self.takes_turns())

    def _memory_uses(self, starting: int = 0) -> list[MemoryUse]:
        own = self._cluster.workers.values()
        managers = [getattr(worker, "memory_manager", None) for worker in own]
        uses = [MemoryUse([m.memory_limit or 0 for m in managers if m])]
        by_gpu = [other for other in self._neighbours() if other._shares_by_gpu()]
        if by_gpu:
            gpus = len({gpu for other in by_gpu for gpu in other.gpus})
            uses.append(MemoryUse([], 1, shares=gpus + _KEEPER_SHARES))
        for other in self._neighbours():
            if other not in by_gpu:
                limits = [other._limits[name] for name in other.starts]
                coming = max(other.limits.most, other._expected) - len(limits)
                coming = max(coming, starting if other is self else 0)
                given = None if other._divides else other._limit
                uses.append(MemoryUse(limits, coming, given, other.gpus_per_worker))
        return uses

    def caveat(self) -> str:
        total = sum(sum(use.limits) for use in self._memory_uses())
        is_given = "memory_limit" in (self.group.options or ())
        if total <= MEMORY_LIMIT or is_given or not self._limit:
            return ""
        return (
            f"brings the workers' memory limits to {format_bytes(total)}, on a host "
            f"with {format_bytes(MEMORY_LIMIT)}: those that run already keep theirs. "
            "Add and scale all groups before their workers start, or give each "
            "options={'memory_limit': ...}."
        )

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
