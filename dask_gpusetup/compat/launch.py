"""What the launchers need of ``SpecCluster``, ``Nanny`` and the UCX back ends."""

from __future__ import annotations

import asyncio
import importlib
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from queue import Empty
from typing import TYPE_CHECKING, Any

import distributed.utils
from distributed.comm.registry import get_backend
from distributed.core import Status
from distributed.deploy.cluster import Cluster

from dask_gpusetup.compat import private
from dask_gpusetup.errors import SetupError

if TYPE_CHECKING:
    from distributed import Nanny, SpecCluster, Worker

#: What a nanny adds to its own process's environment, beside its ``pre_spawn_env``:
#: the one or the other, by version.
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


def set_worker_class(nanny: Nanny, worker_class: Callable[..., Worker]) -> None:
    """Change what builds a nanny's worker, from its next start on."""
    nanny.Worker = worker_class
    if nanny.process is not None:
        # The nanny reads its own attribute only for the first start.
        private(nanny.process, "Worker")
        nanny.process.Worker = worker_class


def keep_forkserver_preload() -> None:
    """Stop Dask from importing NumPy and pandas here, to set a list of its own."""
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


def let_close_after_failure(nanny: Nanny) -> None:
    """Keep a nanny whose worker failed, and ended at once, from closing for ever.

    distributed 2025.7 may then mark the process as failed though it has stopped, and
    ``kill`` trips over the queues that went with it.
    """
    stock = nanny.kill

    async def kill(*args: Any, **kwargs: Any) -> None:
        if (child := nanny.process) is not None:
            if child.status == Status.starting:
                await child.running.wait()
            if child.status == Status.failed and child.process is None:
                child.status = Status.stopped
        await stock(*args, **kwargs)

    vars(nanny)["kill"] = kill


def keep_absent_workers(cluster: SpecCluster) -> None:
    """Drop the timer that closes a nanny whose worker happens to be restarting."""
    update = private(Cluster, "_update_worker_status")
    vars(cluster)["_update_worker_status"] = update.__get__(cluster)


def around_corrections(
    cluster: SpecCluster,
    wrapper: Callable[[Callable[[], Awaitable[None]]], Awaitable[None]],
) -> None:
    """Pass ``wrapper`` each round of starting and closing workers, for it to run."""
    stock = private(cluster, "_correct_state_internal")
    vars(cluster)["_correct_state_internal"] = lambda: wrapper(stock)


def around_waits(
    cluster: SpecCluster, wrapper: Callable[[Awaitable[None]], Awaitable[None]]
) -> None:
    """Pass ``wrapper`` each wait of ``wait_for_workers``, for it to await."""
    stock = private(cluster, "_wait_for_workers")
    vars(cluster)["_wait_for_workers"] = lambda *a, **k: wrapper(stock(*a, **k))


def close(cluster: SpecCluster) -> Awaitable[None]:
    """Close on the cluster's own loop, whether or not it is asynchronous."""
    closing: Awaitable[None] = private(cluster, "_close")()
    return closing
