"""How the launchers' stock nannies start their processes.

Dask takes the start method from the whole process's config, and leaves its workers'
variables in the caller's environment. Here both hold only while a worker starts.
"""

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
# Keeps RAPIDS libraries from starting CUDA while the worker imports the main script.
_NO_EARLY_CUDA = {"RAPIDS_NO_INITIALIZE": "True"}
# What every worker imports, and none of which touches the driver on import.
_SHARED_MODULES = [
    "distributed",
    "dask.multiprocessing",
    "dask_gpusetup.routes.preload",
    "dask_gpusetup.hardware.claims",
    "dask_gpusetup.routes.nanny_plugin",
    "dask_gpusetup.pieces.spill_policy.binding",
    "cuda.bindings.driver",
    __name__,
]


def dask_setup(nanny: Nanny) -> None:
    method = nanny.config.get(START_METHOD) or dask.config.get(START_METHOD)
    nanny.env = _OverCurrentEnvironment(nanny.env)
    launch.let_close_after_failure(nanny)
    instantiate = nanny.instantiate
    may_start = True

    async def instantiate_in_place() -> Status:
        nonlocal may_start
        if not may_start:
            return Status.failed
        # Dask would restart a first worker that fails, while it closes the nanny.
        may_start = nanny.status != Status.init
        with _starting.worker(method, nanny.pre_spawn_env):
            status = await launch.with_own_error(nanny, instantiate())
        may_start = may_start or status == Status.running
        return status

    vars(nanny)["instantiate"] = nanny.handlers["instantiate"] = instantiate_in_place


class _Starting:
    """Workers start side by side, so the last one to finish puts everything back."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._count = 0
        self._changes = ExitStack()

    @contextmanager
    def worker(self, method: str, variables: Mapping[str, str]) -> Iterator[None]:
        parent = dict.fromkeys(launch.PARENT_VARIABLES, str(os.getpid()))
        env = {**_NO_EARLY_CUDA, **parent, **variables}
        try:
            with self._lock:
                self._count += 1
                self._changes.enter_context(
                    temporary_environment(env, {START_METHOD: method})
                )
                if method == "forkserver":
                    _start_fork_server()
            yield
        finally:
            with self._lock:
                self._count -= 1
                if not self._count:
                    self._changes.close()


_starting = _Starting()


def _start_fork_server() -> None:
    launch.keep_forkserver_preload()
    multiprocessing.forkserver.set_forkserver_preload(_SHARED_MODULES)
    multiprocessing.forkserver.ensure_running()


class _OverCurrentEnvironment(dict[str, str]):
    """A nanny's ``env``, which on reaching the worker first puts the rest right.

    A fork server's children would get the environment that the server started with.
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
