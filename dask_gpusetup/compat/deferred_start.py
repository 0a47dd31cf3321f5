"""Let a worker's start return before the worker has joined, and finish it later.

A worker that waits for a free GPU cannot do so inside ``Worker.start``. Until that
returns, ``death_timeout`` runs, the nanny cannot close the worker, and no nanny plugin
can be registered on the whole cluster.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from distributed import Worker
from distributed.comm import CommClosedError
from distributed.core import Status

from dask_gpusetup.compat import private
from dask_gpusetup.compat.on_nanny import change_plugins, plugin_modules
from dask_gpusetup.compat.on_scheduler import nanny_plugins
from dask_gpusetup.compat.patch import patched
from dask_gpusetup.compat.remote import run_remotely
from dask_gpusetup.errors import logger


class DeferredStart:
    """Postpones a starting worker's remaining preloads and plugins, and its joining.

    ``Worker.start`` awaits ``instead`` where it would have registered with the
    scheduler. From then until `finish`, the worker's status is ``starting``.
    """

    def __init__(self, worker: Worker, instead: Callable[[], Awaitable[None]]) -> None:
        self._worker = worker
        self._instead = instead
        self._preloads: list[Callable[[], Awaitable[None]]] = []
        self._plugins: list[Callable[[], Awaitable[Any]]] = []
        with ExitStack() as stack:
            hold = stack.enter_context
            for preload in worker.preloads:
                hold(patched(preload, "start", self._hold_preload))
            hold(patched(worker, "plugin_add", self._hold_plugin))
            hold(patched(worker, "_register_with_scheduler", self._hold_registration))
            hold(patched(worker, "start_periodic_callbacks", lambda original: None))
            self._patches = stack.pop_all()

    async def _hold_preload(self, start: Callable[[], Awaitable[None]]) -> None:
        self._preloads.append(start)

    async def _hold_plugin(self, add: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._plugins.append(partial(add, *args, **kwargs))
        return {"status": "OK"}

    async def _hold_registration(self, register: Any) -> None:
        self._register = register
        await self._instead()
        # If it stayed `init`, Dask would mark it `running`, or start it again at the
        # next request.
        if self._worker.status is Status.init:
            self._worker.status = Status.starting

    async def finish(self) -> None:
        """Take the steps that were held back, as Dask would have."""
        worker = self._worker
        self._patches.close()
        for start in self._preloads:
            try:
                await start()
            except Exception:  # Dask too only logs it.
                logger.exception("A preload has failed")
        # These are the plugins that the preloads have just added.
        added = private(worker, "_pending_plugins")
        adding = (
            *(worker.plugin_add(plugin, catch_errors=False) for plugin in added),
            *(add() for add in self._plugins),
        )
        for outcome in await asyncio.gather(*adding, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome
        await self._register()
        worker.start_periodic_callbacks()


class NannyPlugins:
    """Passes changes of the nanny plugins on to a worker's nanny.

    The scheduler knows a nanny only through a worker that has joined.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._known: dict[str, bytes | None] | None = None

    async def follow(self) -> None:
        """Bring the nanny up to date. A plugin may have it restart this worker."""
        if not self._worker.nanny:
            return
        try:
            scheduler = self._worker.scheduler
            wanted = await run_remotely(scheduler.run_function, nanny_plugins)
        except (OSError, ValueError):  # The scheduler has gone, or blocks the request.
            return
        # A nanny that closes hangs up first. Any other is asked again at the next call.
        with suppress(CommClosedError):
            await self._pass_on(wanted)

    async def _pass_on(self, wanted: dict[str, bytes | None]) -> None:
        run = self._worker.rpc(str(self._worker.nanny)).run
        if self._known is None:
            # Another package's plugin may have come from a preload, and has to stay.
            self._known = {
                name: wanted.get(name)
                for name, module in (await run_remotely(run, plugin_modules)).items()
                if name in wanted or module.startswith("dask_gpusetup.")
            }
        changes = dict.fromkeys(self._known.keys() - wanted.keys())
        changes |= {n: p for n, p in wanted.items() if p != self._known.get(n)}
        if changes:
            await run_remotely(run, change_plugins, changes)
        self._known = wanted
