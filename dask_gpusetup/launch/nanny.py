"""The nanny that `LocalGPUCluster` and `GPUWorkers` start."""

from __future__ import annotations

import asyncio
import multiprocessing.forkserver
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from multiprocessing.context import get_spawning_popen
from threading import Lock
from typing import TYPE_CHECKING, Any

import dask
from distributed import Nanny
from distributed.comm import Comm, connect
from distributed.core import Status

from dask_gpusetup.compat import launch
from dask_gpusetup.errors import ConfigError, SetupError, logger
from dask_gpusetup.hardware.inventory import visibility_variables
from dask_gpusetup.model.slot_request import SlotRequest, SlotsFull
from dask_gpusetup.runtime import slot_lease, thread_count
from dask_gpusetup.runtime.environment import temporary_environment
from dask_gpusetup.runtime.exit_status import fail_nanny
from dask_gpusetup.runtime.slot_queue import QueuePlace
from dask_gpusetup.runtime.waiting import log_wait, wait_for_slot
from dask_gpusetup.settings.travel import SLOT_VARIABLE

if TYPE_CHECKING:
    from dask_gpusetup.hardware.claims import Claim

START_METHOD = "distributed.worker.multiprocessing-method"
FORK_SERVER_PRELOAD = ["distributed", "dask_gpusetup.launch.worker_imports"]
# Keeps RAPIDS libraries from starting CUDA while the worker imports the main script.
_NO_EARLY_CUDA = {"RAPIDS_NO_INITIALIZE": "True"}
_GUARD = 'put the code that starts workers under `if __name__ == "__main__":`'


def check_main_guard() -> None:
    """Raise if this is a new worker's process, which is importing the main script."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise ConfigError(f"Each worker imports your script again, so {_GUARD}.")


class GPUNanny(Nanny):
    """A nanny that holds its worker's slot, through every restart.

    It takes over ``claims``, or else claims a slot for ``slot_request`` as it starts.
    If it has to wait for that, its start returns, and it starts its worker later.

    It also raises its worker's error, and leaves its own process as it was. Dask reads
    the start method from the whole process's config, and writes a worker's variables to
    the caller's environment. Here both are set only while a worker starts.
    """

    def __init__(
        self,
        *args: Any,
        claims: list[Claim] | None = None,
        slot_request: SlotRequest | None = None,
        **options: Any,
    ) -> None:
        check_main_guard()
        self._claims: list[Claim] = []
        while claims:  # A cluster keeps its workers' options, and must keep no claim.
            self._claims.append(claims.pop(0))
        self._slot_request = slot_request
        self._place = QueuePlace()
        self._late_start: asyncio.Task[None] | None = None
        self._may_start = True
        super().__init__(*args, **options)
        # Record the user's OMP_NUM_THREADS and MKL_NUM_THREADS in the config. The
        # worker could not otherwise tell their 1 from the one that Dask sets.
        given = {*_process_settings.users_variables(), *(options.get("env") or ())}
        for name in given.intersection(thread_count.VARIABLES, self.env):
            self.config[f"{thread_count.NANNY_ENVIRON}.{name}"] = self.env[name]

    @property
    def is_waiting(self) -> bool:
        """Whether its start has returned, and its worker has yet to start."""
        return self._late_start is not None and not self._late_start.done()

    async def start_unsafe(self) -> Any:
        try:
            await self._claim()
        except SlotsFull as full:
            log_wait(self.name, full)
            scheduler = await connect(self.scheduler_addr, **self.connection_args)
            self.status = Status.starting
            self._late_start = asyncio.create_task(self._start_later(scheduler))
            return self
        return await super().start_unsafe()  # type: ignore[no-untyped-call]

    async def _claim(self) -> None:
        if request := self._slot_request:
            lease = slot_lease.SlotLease(environ={**os.environ, **self.env})
            slot = await asyncio.to_thread(self._place.acquire, lease, request)
            self._claims = lease.claims
            self.env |= visibility_variables(slot.visible, slot.by_uuid)
            self.env[SLOT_VARIABLE] = ",".join(d.uuid for d in slot.visible)

    async def _start_later(self, scheduler: Comm) -> None:
        try:
            if await wait_for_slot(self._claim, scheduler):
                await super().start_unsafe()  # type: ignore[no-untyped-call]
                self.status = Status.running
                return
        except Exception as error:  # Its start has returned, so it cannot raise this.
            cause = launch.own_error(error)
            logger.error("The worker has waited, but cannot be set up: %s", cause)
            fail_nanny(cause, self)
        await self.close(reason="gpusetup-no-worker")

    def release_claims(self) -> None:
        """Release the slot's locks. A running worker keeps its own copies of them."""
        while self._claims:
            self._claims.pop().release()

    async def instantiate(self) -> Status:
        # distributed 2025.7 would restart a first worker that fails, during close().
        if not self._may_start:
            return Status.failed
        is_first = self.status in (Status.init, Status.starting)
        self._may_start = not is_first
        method = self.config.get(START_METHOD) or dask.config.get(START_METHOD)
        if self.process is None:
            self.env = _WorkerEnvironment(self.env, self._claims)
        # Locks are passed by pickling, which `fork` skips. A forked worker closes those
        # that it inherits, so release them here and let it claim for itself.
        if method == "fork" or not all(held.renew() for held in self._claims):
            self.release_claims()
        with _process_settings.for_start(method, self.pre_spawn_env):
            status = await launch.with_own_error(self, super().instantiate())
        if is_first and status == Status.stopped:
            raise SetupError(
                "a worker's process ended before the worker had started",
                f"See its output. In a script, {_GUARD}",
            )
        self._may_start |= status == Status.running
        return status

    async def finished(self) -> None:
        await super().finished()  # type: ignore[no-untyped-call]
        await self._late_start_ended()

    async def close(self, *args: Any, **kwargs: Any) -> Any:
        if self._late_start and self._late_start is not asyncio.current_task():
            if self.status is Status.starting:
                self._late_start.cancel()
            await self._late_start_ended()
        try:
            return await super().close(*args, **kwargs)
        finally:
            self._place.leave()
            self.release_claims()

    async def _late_start_ended(self) -> None:
        if self._late_start and self._late_start is not asyncio.current_task():
            await asyncio.wait([self._late_start])

    async def kill(self, *args: Any, **kwargs: Any) -> None:
        await launch.correct_process_status(self)
        await super().kill(*args, **kwargs)


def gpu_nanny_class(own: type[Nanny]) -> type[Nanny]:
    """Return a class that is both `GPUNanny` and the user's ``own`` nanny class."""
    if own is Nanny:
        return GPUNanny
    return own if issubclass(own, GPUNanny) else type(own.__name__, (GPUNanny, own), {})


class _ProcessSettings:
    """Variables and config of this process, held until no worker is starting."""

    def __init__(self) -> None:
        self._lock = Lock()  # Each synchronous cluster has a thread of its own.
        self._starting = 0
        self._changes = ExitStack()
        self._before: set[str] = set()

    def users_variables(self) -> set[str]:
        """The variables that the user set; none if a stock nanny has added its own."""
        with self._lock:
            names = self._before if self._starting else set(os.environ)
        return names if names.isdisjoint(launch.PARENT_VARIABLES) else set()

    @contextmanager
    def for_start(self, method: str, variables: Mapping[str, str]) -> Iterator[None]:
        parent = dict.fromkeys(launch.PARENT_VARIABLES, str(os.getpid()))
        env = {**_NO_EARLY_CUDA, **parent, **variables}
        try:
            with self._lock:
                if not self._starting:
                    self._before = set(os.environ)
                self._starting += 1
                self._changes.enter_context(
                    temporary_environment(env, {START_METHOD: method})
                )
                if method == "forkserver":
                    launch.keep_forkserver_preload()
                    multiprocessing.forkserver.set_forkserver_preload(
                        FORK_SERVER_PRELOAD
                    )
                    multiprocessing.forkserver.ensure_running()
            yield
        finally:
            with self._lock:
                self._starting -= 1
                if not self._starting:
                    self._changes.close()


_process_settings = _ProcessSettings()


class _WorkerEnvironment(dict[str, str]):
    """A nanny's ``env``. A new worker unpickles it before it does anything else.

    That hands it the nanny's claims, and the nanny's ``os.environ``: a fork server's
    children would keep the environment that the server started with.
    """

    def __init__(self, env: Mapping[str, str], claims: list[Claim]) -> None:
        super().__init__(env)
        self._claims = claims

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is None:
            return dict, (dict(self),)
        return _arrive, (dict(os.environ), dict(self), self._claims)


def _arrive(
    inherited: dict[str, str], env: dict[str, str], claims: list[Claim]
) -> dict[str, str]:
    for name in os.environ.keys() - inherited.keys():
        del os.environ[name]
    os.environ.update(inherited)
    slot_lease.handed_down[:] = claims
    return env
