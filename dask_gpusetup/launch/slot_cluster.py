"""A ``SpecCluster`` whose workers differ: each has one slot of this host."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Iterable
from typing import Any

from distributed import Nanny, SpecCluster
from distributed.core import Status
from distributed.deploy import Cluster

from dask_gpusetup.compat.launch import check_overrides
from dask_gpusetup.compat.monitor import guard_gpu_monitor
from dask_gpusetup.errors import ConfigError
from dask_gpusetup.hooks import call_hook
from dask_gpusetup.launch.host_options import HostOptions, own_error
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.pieces.ucx_config import comms

_POLL_SECONDS = 0.25


class SlotCluster(SpecCluster):
    """Scales over the least claimed slots, and raises the error of a failed worker."""

    def __init__(
        self,
        host: HostOptions,
        n_workers: int | None,
        groups: Iterable[Any],
        **options: Any,
    ) -> None:
        check_overrides(SlotCluster, SpecCluster, "_correct_state_internal")
        check_overrides(SlotCluster, Cluster, "_update_worker_status")
        self._host = host
        self._groups = groups
        self._slots = {_name(slot): slot for slot in host.slots if slot.device}
        takes_cpus = not self._slots or host.setup._assignment.when_full == "cpu"
        self._max_workers = math.inf if takes_cpus else len(self._slots)
        self._initial_workers = len(host.slots) if n_workers is None else n_workers
        self._check_room(self._initial_workers)
        self._launched = False
        self._corrections = 0
        self._watches: dict[Nanny, asyncio.Future[None]] = {}
        self._failure: BaseException | None = None

        guard_gpu_monitor()
        # The scheduler, the nannies and the client are all in this process.
        protocol = host.nanny_options["protocol"].removesuffix("://")
        comms.start_comms(host.setup, protocol, gpu=True)
        worker = {"cls": host.nanny_class, "options": host.nanny_options}
        try:
            super().__init__(worker=worker, **options)  # type: ignore[no-untyped-call]
        except KeyboardInterrupt:
            self.close()
            raise

    def new_worker_spec(self) -> dict[int | str, dict[str, Any]]:
        """The next worker: on the least claimed GPU, or else a CPU worker."""
        taken = self.worker_spec
        self._check_room(len(taken) + 1)
        name: int | str
        if free := [name for name in self._slots if name not in taken]:
            name = min(free, key=lambda name: self._load(self._slots[name]))
        else:
            names = (f"cpu-{number}" for number in range(len(taken) + 1))
            name = next(name for name in names if name not in taken)
        options = self._host.for_slot(self._slots.get(name, Slot()))
        return {name: {"cls": self._host.nanny_class, "options": options}}

    def scale(self, n: int = 0, memory: Any = None, cores: Any = None) -> Any:
        """Scale to ``n`` workers. More than there are slots is a `ConfigError`."""
        self._failure = None
        before = dict(self.worker_spec)
        try:
            return super().scale(n, memory, cores)  # type: ignore[no-untyped-call]
        except ConfigError:
            self.worker_spec = before
            raise

    def adapt(self, *args: Any, **kwargs: Any) -> Any:
        """Scale with the load, up to the number of slots."""
        self._check_room(kwargs.get("minimum") or 0)
        given = kwargs.get("maximum")
        kwargs["maximum"] = min(math.inf if given is None else given, self._max_workers)
        return super().adapt(*args, **kwargs)

    def wait_for_workers(self, n_workers: int, timeout: float | None = None) -> Any:
        """Wait for workers, or raise the error of one that failed after `scale`."""
        stock: Any = super().wait_for_workers

        async def wait() -> None:
            waiting = asyncio.ensure_future(stock(n_workers, timeout))
            try:
                while not (await asyncio.wait([waiting], timeout=_POLL_SECONDS))[0]:
                    if self._failure:
                        raise self._failure
                waiting.result()
            finally:
                waiting.cancel()

        return self.sync(wait)  # type: ignore[no-untyped-call]

    def _update_worker_status(self, op: str, msg: Any) -> None:
        # Skip SpecCluster's timer, which closes a nanny whose worker is restarting.
        Cluster._update_worker_status(self, op, msg)

    async def _correct_state_internal(self) -> None:
        """Start and close workers. If the first ones fail, close the cluster."""
        first, self._launched = not self._launched, True
        try:
            while first and len(self.worker_spec) < self._initial_workers:
                self.worker_spec.update(self.new_worker_spec())
            self._corrections += 1
            try:
                await super()._correct_state_internal()
            finally:
                self._corrections -= 1
                self._forget_ended()
                for nanny in set(self.workers.values()) - self._watches.keys():
                    self._watches[nanny] = asyncio.ensure_future(self._watch(nanny))
            if first and self._groups:
                await call_hook("add_groups", self, self._groups)[0]
        except Exception as error:
            if first and (closing := self.close()):
                await closing
            self._failure = cause = own_error(error)
            raise cause from cause.__cause__

    async def _watch(self, nanny: Nanny) -> None:
        await nanny.finished()
        del self._watches[nanny]
        self._forget_ended()

    def _forget_ended(self) -> None:
        """Drop workers that failed or were retired, so that scaling replaces them."""
        # Keep closed ones during a correction: it may have closed one that is wanted
        # again, and the next correction will start that anew.
        ended = [Status.failed] + ([] if self._corrections else [Status.closed])
        for name, nanny in list(self.workers.items()):
            if nanny.status in ended:
                del self.workers[name]
                self.worker_spec.pop(name, None)

    def _check_room(self, count: int) -> None:
        if count > self._max_workers:
            raise ConfigError(
                f"{count} workers do not fit in this host's {self._max_workers} slots. "
                "Start fewer, or pass workers_per_gpu=, or when_full='cpu'."
            )

    def _load(self, slot: Slot) -> float:
        """How much of the slot's GPU is claimed, or soon will be by this cluster."""
        from dask_gpusetup.hardware import claims  # Linux only

        assert slot.device is not None
        own = [self._slots.get(name, Slot()).device for name in self.worker_spec]
        claimed = sum(claims.claimed_shares(slot.device, claims.claims_directory()))
        return max(claimed, own.count(slot.device) / slot.workers_per_gpu)


def _name(slot: Slot) -> int | str:
    """A worker's name: its GPU's index or UUID, and its number on a divided GPU."""
    assert slot.device is not None
    gpu = slot.device.uuid if slot.by_uuid else slot.device.index
    return gpu if slot.workers_per_gpu == 1 else f"{gpu}-{slot.index}"
