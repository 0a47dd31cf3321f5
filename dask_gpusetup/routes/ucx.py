"""UCX starts when a server listens, which is before any preload runs."""

from __future__ import annotations

import click
import dask
from distributed import Worker

from dask_gpusetup.compat import launch
from dask_gpusetup.errors import SetupError
from dask_gpusetup.hardware import inventory
from dask_gpusetup.pieces.ucx_config.piece import EARLY_ROUTE, UCXConfig
from dask_gpusetup.runtime.worker_setup import Record


def configure_command(ucx: UCXConfig | None, command: click.Context) -> None:
    """Set the transports while ``dask scheduler`` or ``dask worker`` is parsed."""
    if ucx is None:
        return
    params = command.params
    if all(parameter.name != "scheduler" for parameter in command.command.params):
        in_host = (params.get("host") or "").rpartition("://")[0]
        usual = dask.config.get("distributed.comm.default-scheme")
        protocol = in_host or params.get("protocol") or usual
        # A scheduler may listen with several protocols at once.
        listed = [name.removesuffix("://") for name in protocol.split(",")]
        ucx._check_protocol(next(filter(launch.is_ucx, listed), listed[0]))
        ucx.configure()
        return
    # On the early route each worker does this itself, and only nannies are left.
    early = f"{params.get('worker_class')} {params.get('preload_nanny')}"
    gpu = "dask_gpusetup" not in early and _visible_count() > 0
    dask.config.set(ucx._config(gpu, context=gpu))


def check_preload_is_in_time(worker: Worker) -> None:
    """Refuse if UCX has started on a GPU that nobody has chosen for this worker."""
    record = Record.find(worker)
    chosen = (record is not None and record.seat is not None) or any(
        preload.name == "dask_cuda.initialize" for preload in worker.preloads
    )
    if chosen or not launch.is_ucx(launch.protocol_of(worker)):
        return
    if (count := _visible_count()) > 1:
        raise SetupError(
            f"ucx:// starts CUDA before --preload can choose among {count} GPUs",
            EARLY_ROUTE,
        )


def _visible_count() -> int:
    return len(inventory.inherited(inventory.read_host()).devices)
