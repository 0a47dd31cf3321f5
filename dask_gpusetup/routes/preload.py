"""``--preload dask_gpusetup``, for a worker, a nanny or a scheduler."""

from __future__ import annotations

import functools
from typing import Any

import click
from distributed import Nanny, Scheduler, Worker, WorkerPlugin

from dask_gpusetup.compat.plugins import add_starting_plugin
from dask_gpusetup.pieces.ucx_config.piece import UCXConfig
from dask_gpusetup.routes import command_line
from dask_gpusetup.routes.make_worker import make_worker
from dask_gpusetup.routes.ucx import check_preload_is_in_time
from dask_gpusetup.runtime.exit_status import end_command_with
from dask_gpusetup.scheduling.install import watch
from dask_gpusetup.settings.flags import click_options


class _PreloadCommand(click.Command):
    """Puts off parsing, since Dask only logs an error that is raised there."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Dask calls this once while it parses its own command, and then in each server.
        outer = click.get_current_context(silent=True)
        if outer is not None and outer is not ctx:
            command_line.take_part_in(outer, args)
        ctx.params = {"argv": list(args)}
        return []


class _FailedPreload(WorkerPlugin):
    name = "gpusetup-failed-preload"

    def __init__(self, error: Exception) -> None:
        self.error = error

    def setup(self, worker: Worker) -> None:
        raise self.error


async def _preload(server: Any, argv: list[str]) -> None:
    if isinstance(server, Worker):
        await _on_worker(server, argv)
    elif isinstance(server, Nanny):
        _on_nanny(server)
    else:
        _on_scheduler(server, argv)


async def _on_worker(worker: Worker, argv: list[str]) -> None:
    try:
        command_line.check_no_flag_was_lost(argv)
        setup = command_line.setup_from_flags(argv)
        check_preload_is_in_time(worker)
        await worker.plugin_add(setup, name="gpusetup-preload", catch_errors=False)
    except Exception as error:
        end_command_with(error)
        add_starting_plugin(worker, _FailedPreload(error))


def _on_nanny(nanny: Nanny) -> None:
    # The preload may be named twice, and a worker must claim only once.
    if getattr(nanny.Worker, "func", nanny.Worker) is not make_worker:
        nanny.Worker = functools.partial(make_worker, worker_class=nanny.Worker)


def _on_scheduler(scheduler: Scheduler, argv: list[str]) -> None:
    # From a later layer, since Dask takes one preload with flags.
    from dask_gpusetup.diagnostics.dashboard import add_dashboard_page

    if ucx := command_line.setup_from_flags(argv).get(UCXConfig):
        ucx.configure()
    watch(scheduler)
    add_dashboard_page(scheduler)


dask_setup = _PreloadCommand("dask_setup", callback=_preload, params=[*click_options()])
