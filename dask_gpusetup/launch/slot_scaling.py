"""Make a stock ``SpecCluster`` scale over this host's slots."""

from __future__ import annotations

import asyncio
import functools
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

from distributed import Nanny, SpecCluster
from distributed.core import Status

from dask_gpusetup.compat import launch
from dask_gpusetup.errors import ConfigError
from dask_gpusetup.launch.host_options import HostOptions, own_error
from dask_gpusetup.model.slot import Slot

if TYPE_CHECKING:
    from dask_gpusetup.scheduling.groups import WorkerGroup

_POLL_SECONDS = 0.25


class SlotScaling:
    """Stands in for the methods of one cluster that take its workers to be alike."""

    cluster: SpecCluster

    def __init__(
        self, host: HostOptions, n_workers: int | None, groups: Sequence[WorkerGroup]
    ) -> None:
        self._host = host
        self._groups = groups
        self._slots = {_name(slot): slot for slot in host.slots if slot.device}
        takes_cpus = not self._slots or host.setup._assignment.when_full == "cpu"
        self._most = math.inf if takes_cpus else len(self._slots)
        self._first_count = len(host.slots) if n_workers is None else n_workers
        self._check_room(self._first_count)
        self._started = False
        self._rounds = 0
        self._watches: dict[Nanny, asyncio.Future[None]] = {}
        self._failure: BaseException | None = None

    def take_over(self, cluster: SpecCluster) -> None:
        """Start the first workers: now, or when an asynchronous cluster is awaited."""
        self.cluster = cluster
        vars(cluster).update(
            new_worker_spec=self._new_worker_spec,
            scale=functools.partial(self._scale, cluster.scale),
            adapt=functools.partial(self._adapt, cluster.adapt),
        )
        launch.keep_absent_workers(cluster)
        launch.around_corrections(cluster, self._correct)
        launch.around_waits(cluster, self._wait)
        if cluster.called_from_running_loop:
            return
        try:
            cluster.sync(self._await_cluster)
        except BaseException:
            cluster.close()
            raise

    async def _await_cluster(self) -> None:
        await self.cluster

    def _check_room(self, count: int) -> None:
        if count > self._most:
            raise ConfigError(
                f"{count} workers do not fit in this host's {self._most} slots. Start "
                "fewer, or pass workers_per_gpu=, or when_full='cpu'."
            )

    def _new_worker_spec(self) -> dict[int | str, dict[str, Any]]:
        taken = self.cluster.worker_spec
        self._check_room(len(taken) + 1)
        name: int | str
        if free := [name for name in self._slots if name not in taken]:
            name = min(free, key=lambda name: self._load(self._slots[name]))
        else:
            names = (f"cpu-{number}" for number in range(len(taken) + 1))
            name = next(name for name in names if name not in taken)
        options = self._host.for_slot(self._slots.get(name, Slot()))
        return {name: {"cls": self._host.nanny_class, "options": options}}

    def _load(self, slot: Slot) -> float:
        """How much of the slot's GPU is claimed, or soon will be by this cluster."""
        from dask_gpusetup.hardware.claims import (  # Linux only
            claimed_shares,
            claims_directory,
        )

        assert slot.device is not None
        own = [
            self._slots.get(name, Slot()).device for name in self.cluster.worker_spec
        ]
        claimed = sum(claimed_shares(slot.device, claims_directory()))
        return max(claimed, own.count(slot.device) / slot.workers_per_gpu)

    def _scale(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._failure = None
        before = dict(self.cluster.worker_spec)
        try:
            return stock(*args, **kwargs)
        except ConfigError:
            self.cluster.worker_spec = before
            raise

    def _adapt(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._check_room(kwargs.get("minimum") or 0)
        given = kwargs.pop("maximum", None)
        maximum = self._most if given is None else min(given, self._most)
        return stock(*args, maximum=maximum, **kwargs)

    async def _correct(self, stock: Callable[[], Awaitable[None]]) -> None:
        cluster = self.cluster
        first, self._started = not self._started, True
        try:
            if first:
                while len(cluster.worker_spec) < self._first_count:
                    cluster.worker_spec.update(self._new_worker_spec())
            await self._round(stock)
            if first and self._groups:
                await self._add_groups()
        except Exception as error:
            if first:
                await launch.close(cluster)
            self._failure = cause = own_error(error)
            raise cause from cause.__cause__

    async def _round(self, stock: Callable[[], Awaitable[None]]) -> None:
        self._rounds += 1
        try:
            await stock()
        finally:
            self._rounds -= 1
            self._forget_ended()
            for nanny in self.cluster.workers.values():
                if nanny not in self._watches:
                    self._watches[nanny] = asyncio.ensure_future(self._watch(nanny))

    async def _wait(self, stock: Awaitable[None]) -> None:
        """Dask would wait for ever for a worker that failed after ``scale()``."""
        waiting = asyncio.ensure_future(stock)
        try:
            while not (await asyncio.wait([waiting], timeout=_POLL_SECONDS))[0]:
                if self._failure:
                    raise self._failure
            waiting.result()
        finally:
            waiting.cancel()

    async def _add_groups(self) -> None:
        from dask_gpusetup.scheduling.groups import worker_groups

        for group in self._groups:
            await worker_groups(self.cluster).add(group)

    async def _watch(self, nanny: Nanny) -> None:
        await nanny.finished()
        del self._watches[nanny]
        self._forget_ended()

    def _forget_ended(self) -> None:
        """Stop counting a worker that failed or was retired, so that adapt() acts."""
        # A round in progress may itself have closed a worker that is wanted again.
        ended = [Status.failed] if self._rounds else [Status.failed, Status.closed]
        for name, nanny in list(self.cluster.workers.items()):
            if nanny.status in ended:
                del self.cluster.workers[name]
                self.cluster.worker_spec.pop(name, None)


def _name(slot: Slot) -> int | str:
    """The GPU as the worker's ``CUDA_VISIBLE_DEVICES`` names it, and the share."""
    assert slot.device is not None
    gpu = slot.device.uuid if slot.by_uuid else slot.device.index
    return gpu if slot.workers_per_gpu == 1 else f"{gpu}-{slot.index}"
