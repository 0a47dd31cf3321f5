"""The early route: choose the GPU before the worker even exists."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import dask
from distributed import Worker

from dask_gpusetup.compat import launch
from dask_gpusetup.compat.plugins import add_starting_plugin
from dask_gpusetup.model.piece import plan_for
from dask_gpusetup.pieces.device_assignment import DeviceAssignment
from dask_gpusetup.pieces.ucx_config.piece import UCXConfig
from dask_gpusetup.routes import command_line
from dask_gpusetup.runtime.exit_status import end_command_with
from dask_gpusetup.runtime.slot_lease import Seat
from dask_gpusetup.runtime.worker_setup import Record
from dask_gpusetup.settings import travel
from dask_gpusetup.settings.setup import PRELOAD


def make_worker(
    *args: Any, worker_class: Callable[..., Worker] = Worker, **options: Any
) -> Worker:
    """Claim a slot, set the environment, and return a stock ``Worker``.

    Use it as ``--worker-class dask_gpusetup.make_worker`` where something starts CUDA
    before preloads run, as ``ucx://`` does. The set-up comes from the settings, and
    from the flags of ``--preload dask_gpusetup`` if that is given too. The other
    arguments go to ``worker_class``.
    """
    with ExitStack() as on_error:
        try:
            argv = _preload_argv(options)
            command_line.check_no_flag_was_lost(argv)
            setup = command_line.setup_from_flags(argv)
            seat = Seat(setup.get(DeviceAssignment), travel.take_slot())
            on_error.callback(seat.release)
            for piece in setup.without(DeviceAssignment):
                seat.keep_in_effect(plan_for(piece, seat.slot))
        except Exception as error:
            end_command_with(error)
            raise
        worker = worker_class(*args, **options)
        if launch.is_ucx(launch.protocol_of(worker)) and not setup.get(UCXConfig):
            setup |= UCXConfig()
            seat.keep_in_effect(plan_for(UCXConfig(), seat.slot))
        on_error.pop_all()
    Record.of(worker).sit(seat)
    add_starting_plugin(worker, setup)
    return worker


def _preload_argv(options: Mapping[str, Any]) -> list[str]:
    """The flags that the worker will pass to our preload, if that is one of its own."""
    names = options.get("preload") or dask.config.get("distributed.worker.preload")
    argv = options.get("preload_argv") or dask.config.get(
        "distributed.worker.preload-argv"
    )
    names = [names] if isinstance(names, str) else list(names)
    if PRELOAD not in names or not argv:
        return []
    return list(argv if isinstance(argv[0], str) else argv[names.index(PRELOAD)])
