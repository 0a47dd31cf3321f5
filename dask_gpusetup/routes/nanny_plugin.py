"""A nanny plugin that restarts the worker, to set it up before CUDA starts."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
from distributed import Nanny, NannyPlugin, Worker
from distributed.core import Status

from dask_gpusetup.compat.nanny import restart_or_raise, set_worker_class
from dask_gpusetup.compat.on_scheduler import has_nanny_plugin
from dask_gpusetup.compat.remote import run_remotely
from dask_gpusetup.hardware.inventory import VISIBLE
from dask_gpusetup.model.piece import BasePiece, in_order
from dask_gpusetup.model.slot_request import names_devices, request_among
from dask_gpusetup.routes.command_line import PRELOAD
from dask_gpusetup.routes.make_worker import (
    build_worker,
    configured_pieces,
    make_worker,
    preloads_of,
)
from dask_gpusetup.runtime.exit_status import fail_command, spare_command
from dask_gpusetup.runtime.plugin_stack import PieceList
from dask_gpusetup.runtime.waiting import check_plans
from dask_gpusetup.settings import travel


class SetupNannyPlugin(NannyPlugin):
    """Gives a nanny's workers pieces, in place of those of their kinds that they had.

    A running worker is restarted. If the new one cannot be set up, the nanny gets a
    worker as before, the registration is withdrawn, and the client gets the error.
    """

    restart = True

    def __init__(self, pieces: Sequence[BasePiece]) -> None:
        self.pieces = tuple(pieces)

    async def setup(self, nanny: Nanny) -> None:
        # Restart here and not through Dask, which would drop the new worker's error.
        self.restart = False
        # A launcher's nanny holds a slot, which is not the one that these pieces want.
        if request_among(self.pieces) and hasattr(nanny, "release_claims"):
            nanny.release_claims()
        if nanny.process is None:
            set_worker_class(nanny, _factory_for(nanny))
            return
        name = next(name for name, plugin in nanny.plugins.items() if plugin is self)
        try:
            async with _lock_of(nanny):
                await self._try_out(nanny, name)
        except Exception:
            with suppress(ValueError, OSError):  # Another nanny may have been first.
                await nanny.scheduler.unregister_nanny_plugin(name=name)
            raise
        # If another nanny failed and unregistered the plugin, the scheduler could not
        # tell this one while its worker was restarting. So ask.
        with suppress(OSError, ValueError):
            run = nanny.scheduler.run_function
            if not await run_remotely(run, has_nanny_plugin, name):
                await nanny.plugin_remove(name)

    async def teardown(self, nanny: Nanny) -> None:
        if nanny.status == Status.running:
            async with _lock_of(nanny):
                await _restart_if_changed(nanny)

    async def _try_out(self, nanny: Nanny, name: str) -> None:
        factory = _factory_for(nanny)
        if factory == nanny.Worker or not isinstance(factory, _WorkerFactory):
            return
        try:
            # Check before restarting, unless the worker sees other GPUs than the nanny.
            if VISIBLE not in nanny.env:
                await asyncio.to_thread(check_plans, self.pieces)
            set_worker_class(nanny, replace(factory, is_trial=True))
            await restart_or_raise(nanny)
        except Exception:
            nanny.plugins.pop(name, None)
            await _restart_if_changed(nanny)
            raise
        set_worker_class(nanny, factory)


@dataclass(frozen=True)
class _WorkerFactory:
    """Stands where a nanny's worker class does, and is called in the new process."""

    #: What the nanny had before any of these plugins.
    original: Callable[..., Worker]
    #: A nanny sends this object with plain pickle, and pieces may be from a notebook.
    pickled_pieces: bytes
    #: Whether the nanny goes back to its old worker if this one fails.
    is_trial: bool = False

    def __call__(self, **options: Any) -> Worker:
        with _failing(self.is_trial):
            worker_class, pieces = self.original, pickle.loads(self.pickled_pieces)
            request = request_among(pieces)
            given = travel.take_slot()
            # Ignore a launcher's choice of GPU if these pieces name GPUs, or need more.
            if request and (names_devices(request) or request.gpus_per_worker > 1):
                given = None
            was_early = getattr(worker_class, "func", worker_class) is make_worker
            if was_early:
                keywords = getattr(worker_class, "keywords", {})
                worker_class = keywords.get("worker_class", Worker)
            if was_early or PRELOAD in preloads_of(options):
                pieces = [*configured_pieces(options), *pieces]
            kind = _TrialPlugin if self.is_trial else PieceList
            plugin = kind(in_order(pieces))
            return build_worker(plugin, given, worker_class, (), options)


class _TrialPlugin(PieceList):
    async def setup(self, worker: Worker) -> None:
        with _failing(is_trial=True):
            await super().setup(worker)


@contextmanager
def _failing(is_trial: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        (spare_command if is_trial else fail_command)(error)
        raise


def _factory_for(nanny: Nanny) -> Callable[..., Worker]:
    """What builds the worker, given the plugins that the nanny has now."""
    original: Callable[..., Worker] = nanny.Worker
    if isinstance(original, _WorkerFactory):
        original = original.original
    plugins = [p for p in nanny.plugins.values() if isinstance(p, SetupNannyPlugin)]
    if not plugins:
        return original
    pieces = in_order([p for plugin in plugins for p in plugin.pieces])
    return _WorkerFactory(original, cloudpickle.dumps(pieces))


async def _restart_if_changed(nanny: Nanny) -> None:
    factory = _factory_for(nanny)
    if factory != nanny.Worker and nanny.status == Status.running:
        set_worker_class(nanny, factory)
        await nanny.restart(reason="gpusetup-nanny-plugin")


def _lock_of(nanny: Nanny) -> asyncio.Lock:
    """One restart at a time: the plugin may be unregistered in the middle of one."""
    lock: asyncio.Lock = vars(nanny).setdefault("_gpusetup_restart", asyncio.Lock())
    return lock
