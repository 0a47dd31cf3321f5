"""Shims over ``SpecCluster``, ``Nanny`` and the UCX back ends."""

from __future__ import annotations

import asyncio
import importlib
import sys
from collections.abc import Awaitable
from contextlib import suppress
from inspect import signature
from queue import Empty
from typing import TYPE_CHECKING, Any

import distributed.utils
from distributed.comm.registry import get_backend
from distributed.core import Status

from dask_gpusetup.compat import incompatible, private
from dask_gpusetup.errors import SetupError

if TYPE_CHECKING:
    from distributed import Nanny, Worker

#: A nanny sets one of these in its own process, depending on Dask's version.
PARENT_VARIABLES = ("__DASK_PARENT_PID", "DASK_PARENT")
# Each back end, and the name under which it keeps its library once that has started.
_UCX_BACKENDS = {"distributed_ucxx.ucxx": "ucxx", "distributed.comm.ucx": "ucp"}


def is_ucx(protocol: str) -> bool:
    return protocol in ("ucx", "ucxx")


def protocol_of(server: Worker | Nanny) -> str:
    """The protocol that ``server`` listens with, or will, without ``://``."""
    return str(private(server, "_protocol") or "tcp").removesuffix("://")


def started_ucx_library() -> Any:
    """The ``ucxx`` or ``ucp`` module, if Dask has started either in this process."""
    found = (getattr(sys.modules.get(m), n, None) for m, n in _UCX_BACKENDS.items())
    return next(filter(None, found), None)


def start_ucx(protocol: str) -> None:
    """Start UCX as the first connection would, with the config that is set now."""
    try:
        module = importlib.import_module(type(get_backend(protocol)).__module__)
        # From 2025.9 on, distributed's own module is a stub without this function.
        vars(module)["init_once"]()
    except (ImportError, KeyError, ValueError) as error:
        raise SetupError(
            f"{protocol}:// has no library here ({type(error).__name__}: {error})",
            "Install dask-gpusetup's extra `ucx-cu12` or `ucx-cu13`",
        ) from None


def keep_forkserver_preload() -> None:
    """Stop Dask from replacing the fork server's list of modules with its own."""
    private(distributed.utils, "_forkserver_preload_set")
    distributed.utils._forkserver_preload_set = True


async def with_own_error(nanny: Nanny, instantiation: Awaitable[Status]) -> Status:
    """Await ``nanny.instantiate()``, and raise the error of a worker that failed.

    A nanny polls for that error, and drops it unread if the process ends first.
    """
    queues = []

    def keep_queue() -> None:
        if nanny.process is not None:
            queues.append(private(nanny.process, "init_result_q"))

    asyncio.get_running_loop().call_soon(keep_queue)
    status = await instantiation
    if status == Status.stopped and queues and queues[0] is not None:
        with suppress(Empty):
            if error := queues[0].get_nowait().get("exception"):
                raise error
    return status


def own_error(error: BaseException) -> Any:
    """Unwrap the worker's error from Dask's "Nanny failed to start"."""
    while (
        type(error) is RuntimeError
        and "failed to start" in str(error)
        and error.__cause__ is not None
    ):
        error = error.__cause__
    return error


async def correct_process_status(nanny: Nanny) -> None:
    """Call this before ``kill``, which could otherwise leave ``close`` hanging.

    If a worker fails and ends at once, distributed 2025.7 may record its process as
    failed and not as stopped. ``kill`` then uses queues that have been released. And
    after a start that a signal or a timeout has cancelled, ``kill`` refuses to act.
    """
    if (child := nanny.process) is not None:
        if child.status == Status.starting:
            await child.running.wait()
        if child.status == Status.starting and child.process:
            # Terminate it, since a worker cannot close cleanly while it starts.
            child.status = Status.failed
            await child.process.terminate()
        if child.status == Status.failed and child.process is None:
            child.status = Status.stopped


def check_overrides(subclass: type, base: type, *names: str) -> None:
    """Raise unless ``base`` has these private methods, taking as many arguments."""
    for name in names:
        stock = signature(private(base, name))
        if len(stock.parameters) != len(signature(vars(subclass)[name]).parameters):
            raise incompatible(f"has changed {base.__name__}.{name} to take {stock}")
