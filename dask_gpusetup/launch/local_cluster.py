"""A cluster on this host, with a worker for each slot."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from distributed import Nanny, Scheduler, Security, SpecCluster
from distributed.core import Status
from distributed.deploy import Cluster
from tornado.ioloop import PeriodicCallback

from dask_gpusetup.compat import launch
from dask_gpusetup.compat.monitor import guard_gpu_monitor
from dask_gpusetup.errors import ConfigError, SetupError
from dask_gpusetup.hooks import call_hook
from dask_gpusetup.launch.cluster_attributes import ClusterAttributes
from dask_gpusetup.launch.host_options import (
    HostOptions,
    SetupLike,
    checked_protocol,
    checked_security,
    split_port,
    take_devices,
    take_setup,
)
from dask_gpusetup.launch.slot_picker import Pick
from dask_gpusetup.launch.typed_like import typed_like
from dask_gpusetup.model.plain import plain
from dask_gpusetup.pieces.ucx_config import comms
from dask_gpusetup.runtime.exit_status import failure_of
from dask_gpusetup.transfer.cuda_tensors import pickling_cuda_tensors
from dask_gpusetup.values import checked, whole_number

_POLL_SECONDS = 0.25
_REFRESH_MILLISECONDS = 1000


class LocalGPUCluster(ClusterAttributes, SpecCluster):
    """A ``SpecCluster`` on this host, with one worker for each slot, named after it.

    It takes the keywords of dask-cuda's ``LocalCUDACluster`` and of ``LocalCluster``,
    and has the former's attributes, such as ``cuda_visible_devices``.

    Parameters
    ----------
    setup
        The workers' `GPUSetup`. By default the one in the settings. A list of GPUs in
        this place is ``CUDA_VISIBLE_DEVICES``, as in dask-cuda.
    n_workers
        By default one for each slot, even on a GPU that other programs fill. With
        ``groups`` and no ``setup``, none.
    groups
        Further workers, each `WorkerGroup` with a set-up and a size of its own.
    **options
        Each flag of the preload as a keyword, such as ``rmm_pool_size=0.5``, which
        overrides ``setup``. ``CUDA_VISIBLE_DEVICES`` overrides that variable.
        ``memory_limit`` is by default the host's memory divided among the workers.
        ``worker_class`` may be a ``Worker`` or a ``Nanny``. The rest go to ``Nanny``.

    Raises
    ------
    ConfigError
        If an option is invalid, or there are more workers than slots.
    SetupError
        If a worker cannot be set up. The cluster is then closed.

    Notes
    -----
    - Workers are named like ``0``; ``0-1`` on a divided GPU; ``0+1`` with several GPUs;
      ``cpu-0`` with none; and ``worker-0`` with ``when_full="wait"``.
    - A retired worker is not replaced until `scale` or `adapt` asks for another. A
      restarting one keeps its nanny, whatever ``lost-worker-timeout`` is.
    - ``start_method="forkserver"`` starts workers faster. A process has one fork
      server, so variables that are read as Python starts (``LD_LIBRARY_PATH``,
      ``PYTHONHASHSEED``, ``OMP_NUM_THREADS``) act as they did for its first cluster.
    """

    def __init__(
        self,
        setup: SetupLike | Sequence[int | str] = None,
        *,
        n_workers: int | None = None,
        threads_per_worker: int = 1,
        groups: Iterable[Any] = (),
        protocol: str | None = None,
        host: str | None = None,
        interface: str | None = None,
        security: Security | bool | None = None,
        scheduler_port: int = 0,
        dashboard_address: str | None = ":8787",
        worker_dashboard_address: str | None = None,
        silence_logs: int = logging.WARNING,
        asynchronous: bool = False,
        **options: Any,
    ) -> None:
        launch.check_overrides(LocalGPUCluster, SpecCluster, "_correct_state_internal")
        launch.check_overrides(LocalGPUCluster, SpecCluster, "_close")
        launch.check_overrides(LocalGPUCluster, Cluster, "_update_worker_status")
        (groups,) = call_hook("check_groups", groups) if groups else [[]]
        setup = take_devices(setup, options)
        if n_workers is not None:
            n_workers = checked("n_workers", plain(n_workers), whole_number(0, 2**20))
        elif groups and setup is None:
            n_workers = 0
        if options.pop("processes", True) is False:
            raise ConfigError(
                "processes=False cannot work: a GPU is chosen per process."
            )
        if str(options.get("start_method")).strip().lower() == "fork":
            raise ConfigError(
                "start_method='fork' would copy this process without its threads, and "
                "workers can hang. Use 'forkserver'."
            )
        options.pop("log_spilling", None)  # dask-cuda 26.10 takes it, and logs nothing.
        options.pop("start", None)  # `LocalCluster` takes it, to no effect.
        self.host = options.pop("ip", None) or host
        host, port = split_port(self.host)  # Only the scheduler can have that port.
        given = dict(options)
        setup = take_setup(setup, options)
        security = checked_security(security)
        protocol = checked_protocol(protocol, host, security, setup)
        shared = {
            "host": host or (None if interface else "127.0.0.1"),
            "interface": interface,
            "protocol": f"{protocol}://",
            "security": security,
        }
        scheduler = {
            **shared,
            **_take(options, "services", "service_kwargs", "blocked_handlers"),
            "port": port or scheduler_port,
            "dashboard": dashboard_address is not None,
            "dashboard_address": dashboard_address,
            **(options.pop("scheduler_kwargs", None) or {}),
        }
        cluster_options = _take(options, "name", "loop", "scheduler_sync_interval")
        worker = {
            **shared,
            "nthreads": threads_per_worker,
            "services": options.pop("worker_services", None),
            "dashboard": worker_dashboard_address is not None,
            "dashboard_address": worker_dashboard_address,
            "silence_logs": silence_logs,
        }
        self._host = HostOptions(setup, worker | options, n_workers, groups)
        self._set_attributes(self._host, given)
        self._picker = self._host.picker
        self._adaptive_limits: dict[str, float] = {}
        self._first_workers = n_workers
        self._picker.check_room(n_workers or 0, taken=())
        self._groups = groups
        self._is_asynchronous = asynchronous
        self._launched = False
        self._corrections = 0
        self._watches: dict[Nanny, asyncio.Future[None]] = {}
        self._failure: BaseException | None = None
        self._while_open = ExitStack()

        guard_gpu_monitor()
        # The scheduler, the nannies and the client are all in this process.
        comms.start_comms(setup, protocol, gpu=True)
        try:
            super().__init__(  # type: ignore[no-untyped-call]
                scheduler={"cls": Scheduler, "options": scheduler},
                worker={"cls": self._host.nanny_class, "options": self._host.options},
                security=security,
                silence_logs=silence_logs,
                asynchronous=asynchronous,
                **cluster_options,
            )
        except KeyboardInterrupt:
            self.close()
            raise

    def new_worker_spec(self) -> dict[int | str, dict[str, Any]]:
        """Claim the least claimed, freest slot, and return its worker's spec."""
        taken = self.worker_spec
        self._picker.check_room(len(taken) + 1, taken)
        return self._spec_of(self._picker.pick(taken))

    def _spec_of(self, pick: Pick) -> dict[int | str, dict[str, Any]]:
        # The options hold the slot's locks, until a nanny takes them or they are freed.
        options = self._host.for_pick(pick)
        return {pick.name: {"cls": self._host.nanny_class, "options": options}}

    def scale(self, n: int = 0, memory: Any = None, cores: Any = None) -> Any:
        """Scale to ``n`` workers, or to enough for that ``memory`` or those ``cores``.

        Raises
        ------
        ConfigError
            If that is more than there are slots, unless ``when_full="cpu"``.
        """
        self._failure = None
        if not self.asynchronous and (n > len(self.worker_spec) or memory or cores):
            self._picker.refresh()
        before = dict(self.worker_spec)
        try:
            return super().scale(n, memory, cores)  # type: ignore[no-untyped-call]
        except (ConfigError, SetupError):
            self.worker_spec = before
            raise

    def adapt(self, *args: Any, **kwargs: Any) -> Any:
        """Like ``SpecCluster.adapt``, but with no more workers than there are slots."""
        self._picker.check_room(kwargs.get("minimum") or 0, self.worker_spec)
        if kwargs.get("maximum") is None:
            kwargs["maximum"] = math.inf
        adaptive = super().adapt(*args, **kwargs)
        self._adaptive_limits = {
            n: getattr(adaptive, n) for n in ("minimum", "maximum")
        }
        self._fit_adaptive()
        return adaptive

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
        # A cluster whose scheduler has failed to start comes here as it closes.
        first = not self._launched and self.status == Status.running
        self._launched = True
        try:
            if first:
                self._while_open.enter_context(pickling_cuda_tensors())
                call_hook("local_scheduler_started", self.scheduler)
                refreshing = PeriodicCallback(self._refresh, _REFRESH_MILLISECONDS)
                self.periodic_callbacks["gpusetup-slots"] = refreshing
                refreshing.start()
                if self._first_workers is None:
                    for pick in self._picker.pick_all():
                        self.worker_spec.update(self._spec_of(pick))
                while len(self.worker_spec) < (self._first_workers or 0):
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
            self._failure = cause = launch.own_error(error)
            raise cause from cause.__cause__

    async def _close(self) -> None:
        with self._while_open:
            await super()._close()  # type: ignore[no-untyped-call]

    async def _watch(self, nanny: Nanny) -> None:
        await nanny.finished()
        del self._watches[nanny]
        # A worker that waited for its slot fails after its start has returned.
        self._failure = failure_of(nanny) or self._failure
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
            elif nanny.status == Status.running and name in self.worker_spec:
                # Scaled down and up at once, it kept its old locks. Drop the new ones.
                self.worker_spec[name]["options"].get("claims", []).clear()

    async def _refresh(self) -> None:
        """Read the GPUs' state now, since `scale` on the event loop must not block."""
        if not (self._is_asynchronous or self._adaptive):
            return
        with suppress(SetupError):  # A starting worker reports a broken driver.
            await asyncio.to_thread(self._picker.refresh)
        self._fit_adaptive()

    def _fit_adaptive(self) -> None:
        for name, asked in self._adaptive_limits.items():
            setattr(
                self._adaptive, name, min(asked, self._picker.room(self.worker_spec))
            )


@typed_like(LocalGPUCluster)
def local_cluster(*args: Any, **options: Any) -> LocalGPUCluster:
    """Start a scheduler, and a worker for each GPU of this host.

    `LocalGPUCluster` describes the arguments and the errors. In a script, call this
    under ``if __name__ == "__main__":``, since each worker imports the script.

    Returns
    -------
    LocalGPUCluster

    Examples
    --------
    >>> from dask_gpusetup import local_cluster
    >>> with local_cluster(devices=[2, 3], n_workers=0, dashboard_address=None) as c:
    ...     c.cuda_visible_devices
    [2, 3]
    """
    return LocalGPUCluster(*args, **options)


def _take(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}
