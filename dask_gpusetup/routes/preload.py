"""``--preload dask_gpusetup``, for a worker, a nanny or a scheduler."""

from __future__ import annotations

import functools
from typing import Any

import click
from distributed import Nanny, Scheduler, Worker

from dask_gpusetup.compat.launch import protocol_of
from dask_gpusetup.hooks import call_hook
from dask_gpusetup.model.piece import in_order
from dask_gpusetup.pieces.ucx_config import comms
from dask_gpusetup.routes import command_line
from dask_gpusetup.routes.fail_closed import stop_server
from dask_gpusetup.routes.make_worker import make_worker
from dask_gpusetup.runtime.plugin_stack import PieceList
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.settings.flags import click_options


class _PreloadCommand(click.Command):
    """Puts off parsing, since Dask only logs an error that is raised there."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Dask calls this once while it parses its own command, and then in each server.
        outer = click.get_current_context(silent=True)
        if outer is not None and outer is not ctx:
            command_line.prepare_command(outer, args)
        ctx.params = {"argv": list(args)}
        return []


async def _preload(server: Any, argv: list[str]) -> None:
    try:
        if isinstance(server, Worker):
            await _on_worker(server, argv)
        elif isinstance(server, Nanny):
            _on_nanny(server)
        else:
            _on_scheduler(server, argv)
    except Exception as error:  # Dask would only log it, and start without a set-up.
        stop_server(server, error)


async def _on_worker(worker: Worker, argv: list[str]) -> None:
    pieces = command_line.pieces_for_worker(argv)
    runtime = WorkerRuntime.find(worker)
    by_dask_cuda = any(p.name == "dask_cuda.initialize" for p in worker.preloads)
    if not (by_dask_cuda or (runtime and runtime.lease)):
        comms.check_gpu_can_be_chosen(protocol_of(worker))
    # Pieces from `make_worker` or a nanny plugin win: the slot was chosen for them.
    plugin = PieceList(in_order([*pieces, *(runtime.early_pieces if runtime else ())]))
    await worker.plugin_add(plugin, name="gpusetup-preload", catch_errors=False)


def _on_nanny(nanny: Nanny) -> None:
    # The preload may be named twice, and a worker must claim only once.
    if getattr(nanny.Worker, "func", nanny.Worker) is not make_worker:
        nanny.Worker = functools.partial(make_worker, worker_class=nanny.Worker)


def _on_scheduler(scheduler: Scheduler, argv: list[str]) -> None:
    comms.prepare_scheduler(command_line.pieces_from_flags(argv))
    call_hook("scheduler_preloaded", scheduler)


dask_setup = _PreloadCommand("dask_setup", callback=_preload, params=[*click_options()])
