"""A worker class that chooses the GPU before the ``Worker`` is built."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import dask
from distributed import Worker
from distributed.core import Status

from dask_gpusetup.compat.launch import protocol_of
from dask_gpusetup.compat.monitor import guard_gpu_monitor
from dask_gpusetup.model.piece import BasePiece, in_order, is_inactive, plan_for
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.model.slot_request import SlotRequest, SlotsFull, request_among
from dask_gpusetup.pieces.ucx_config import comms
from dask_gpusetup.routes import command_line
from dask_gpusetup.routes.fail_closed import add_starting_plugin
from dask_gpusetup.runtime.active_pieces import Step
from dask_gpusetup.runtime.environment import Environment
from dask_gpusetup.runtime.exit_status import fail_command
from dask_gpusetup.runtime.plugin_stack import PieceList
from dask_gpusetup.runtime.slot_lease import SlotLease
from dask_gpusetup.runtime.slot_queue import QueuePlace
from dask_gpusetup.runtime.waiting import Wait, check_can_wait, check_plans
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.settings import travel


def make_worker(
    *args: Any, worker_class: Callable[..., Worker] = Worker, **options: Any
) -> Worker:
    """Claim a slot, set the environment, and return a stock ``Worker``.

    Use it as ``--worker-class dask_gpusetup.make_worker`` where something starts CUDA
    before preloads run, as ``ucx://`` does. ``--preload-nanny dask_gpusetup`` installs
    it too. The set-up comes from the settings, and from the flags of
    ``--preload dask_gpusetup`` if that is also given.

    Parameters
    ----------
    *args, **options
        Passed to `worker_class`.
    worker_class
        What builds the worker.

    Returns
    -------
    distributed.Worker
        Not yet started. With ``when_full="wait"`` and no free slot, it starts all the
        same, but joins, and runs its preloads and plugins, only once it has a slot.

    Raises
    ------
    ConfigError
        If a setting is invalid.
    SetupError
        If the worker can have no slot, or a piece's plan does not fit it.

    Notes
    -----
    A ``ucx://`` worker without a `UCXConfig` gets the default one, so that its CUDA
    context exists before UCX starts.
    """
    try:
        plugin = PieceList(configured_pieces(options))
        return build_worker(plugin, travel.take_slot(), worker_class, args, options)
    except Exception as error:
        fail_command(error)
        raise


def preloads_of(options: Mapping[str, Any]) -> list[str]:
    names = options.get("preload") or dask.config.get("distributed.worker.preload")
    return [names] if isinstance(names, str) else list(names)


def configured_pieces(options: Mapping[str, Any]) -> list[BasePiece]:
    """The pieces in the settings, and in the flags that the worker's preload gets."""
    names = preloads_of(options)
    argv = options.get("preload_argv") or dask.config.get(
        "distributed.worker.preload-argv"
    )
    if command_line.PRELOAD not in names or not argv:
        argv = []
    elif not isinstance(argv[0], str):
        argv = argv[names.index(command_line.PRELOAD)]
    return command_line.pieces_for_worker(argv)


def build_worker(
    plugin: PieceList,
    given_slot: Sequence[str] | None,
    worker_class: Callable[..., Worker],
    args: Sequence[Any],
    options: dict[str, Any],
) -> Worker:
    """Return a worker that has its slot and environment, and starts with ``plugin``.

    One that waits for its slot gets both later, before its preloads and plugins run.
    """
    lease, environment = SlotLease(given_slot), Environment()
    place = QueuePlace()
    request = request_among(plugin.pieces) or SlotRequest()

    def take_slot() -> None:
        place.acquire(lease, request)
        lease.check_in_time(is_new=True, before_worker=True)

    def prepare() -> None:
        # Only now is the protocol known: it may come from a scheduler file.
        protocol = protocol_of(runtime.worker)
        plugin.pieces = in_order(comms.prepare_worker(plugin.pieces, protocol))
        runtime.lease = lease
        runtime.apply_before_driver(_plan(plugin.pieces, lease.slot, environment))

    async def try_again() -> None:
        with ExitStack() as unless_used:
            unless_used.callback(lease.release)
            await asyncio.to_thread(take_slot)
            if runtime.worker.status is Status.starting:  # It may have closed since.
                prepare()
                unless_used.pop_all()

    with ExitStack() as on_error:
        on_error.callback(place.leave)
        on_error.callback(lease.release)
        on_error.callback(environment.set, None, [])
        full, slot = None, None
        try:
            take_slot()
            slot = lease.slot
            _plan(plugin.pieces, slot, environment)
        except SlotsFull as error:
            full = error
            check_plans(plugin.pieces)
        guard_gpu_monitor()
        worker = _construct(plugin, slot, worker_class, args, options)
        runtime = WorkerRuntime(worker, None, environment)
        runtime.queue_place = place
        if full:
            check_can_wait(runtime, full)
            Wait(runtime, try_again, full)
        else:
            prepare()
        on_error.pop_all()
    return worker


def _construct(
    plugin: PieceList,
    slot: Slot | None,
    worker_class: Callable[..., Worker],
    args: Sequence[Any],
    options: dict[str, Any],
) -> Worker:
    if worker_class is not Worker:
        # Another class may pass ``plugins`` or ``data`` of its own to the base.
        worker = worker_class(*args, **options)
        add_starting_plugin(worker, plugin)
        return worker
    for piece in plugin.pieces:
        if slot and not is_inactive(piece, slot):
            options = piece._worker_options(options, slot)
    plugins = (plugin, *(options.get("plugins") or ()))
    return Worker(*args, **{**options, "plugins": plugins})


def _plan(
    pieces: Sequence[BasePiece], slot: Slot, environment: Environment
) -> list[Step]:
    steps = [Step(piece, slot, plan_for(piece, slot)) for piece in pieces]
    environment.set(slot, [step.plan for step in steps])
    return steps
