"""The nanny that `LocalGPUCluster` and `GPUWorkers` start."""

from __future__ import annotations

import multiprocessing.forkserver
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from threading import Lock
from typing import Any

import dask
from distributed import Nanny
from distributed.core import Status

from dask_gpusetup.compat import launch
from dask_gpusetup.runtime.environment import temporary_environment

START_METHOD = "distributed.worker.multiprocessing-method"
FORK_SERVER_PRELOAD = ["distributed", "dask_gpusetup.launch.worker_imports"]
# Keeps RAPIDS libraries from starting CUDA while the worker imports the main script.
_NO_EARLY_CUDA = {"RAPIDS_NO_INITIALIZE": "True"}


class GPUNanny(Nanny):
    """A nanny that raises its worker's error, and leaves its own process as it was.

    Dask reads the start method from the whole process's config, and writes a worker's
    variables to the caller's environment. Here both are set only while a worker starts.
    """

    _may_start = True

    async def instantiate(self) -> Status:
        # distributed 2025.7 would restart a first worker that fails, during close().
        if not self._may_start:
            return Status.failed
        self._may_start = self.status != Status.init
        if self.process is None:
            self.env = _OverCurrentEnvironment(self.env)
        method = self.config.get(START_METHOD) or dask.config.get(START_METHOD)
        with _process_settings.for_start(method, self.pre_spawn_env):
            status = await launch.with_own_error(self, super().instantiate())
        self._may_start |= status == Status.running
        return status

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

    @contextmanager
    def for_start(self, method: str, variables: Mapping[str, str]) -> Iterator[None]:
        parent = dict.fromkeys(launch.PARENT_VARIABLES, str(os.getpid()))
        env = {**_NO_EARLY_CUDA, **parent, **variables}
        try:
            with self._lock:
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


class _OverCurrentEnvironment(dict[str, str]):
    """A nanny's ``env``. Unpickling it copies the nanny's ``os.environ`` to the worker.

    A fork server's children would keep the environment that the server started with.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _replace_environment, (dict(os.environ), dict(self))


def _replace_environment(
    inherited: dict[str, str], env: dict[str, str]
) -> dict[str, str]:
    for name in os.environ.keys() - inherited.keys():
        del os.environ[name]
    os.environ.update(inherited)
    return env
