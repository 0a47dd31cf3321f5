"""Configure UCX in the processes of launchers, schedulers and workers.

UCX starts when a server listens or a client connects, which is before any preload or
plugin runs. So its config has to be set before that, by whoever starts the process.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from dask_gpusetup.compat.launch import is_ucx, start_ucx
from dask_gpusetup.errors import SetupError, logger
from dask_gpusetup.hardware import inventory
from dask_gpusetup.model.piece import BasePiece
from dask_gpusetup.pieces.ucx_config.piece import EARLY_ROUTE, UCXConfig


def default_protocol(pieces: Iterable[BasePiece]) -> str:
    """UCX if there is a `UCXConfig`, unless that only refuses transports."""
    ucx = _find(pieces)
    return "ucx" if ucx and (ucx._switches(True) or not ucx._switches(False)) else "tcp"


def check_protocol(pieces: Iterable[BasePiece], protocol: str) -> None:
    """Raise `ConfigError` if the pieces ask for transports that ``protocol`` lacks."""
    if ucx := _find(pieces):
        ucx._check_protocol(protocol)


def without_transports(pieces: Iterable[BasePiece], protocol: str) -> UCXConfig | None:
    """If ``protocol`` has none of the transports asked for, warn and drop them.

    Returns the piece to use instead. It stays, so that reports say UCX is not in use.
    """
    ucx = _find(pieces)
    if not ucx or not ucx._switches(True) or is_ucx(protocol):
        return None
    logger.warning(
        "%r has no effect, since the protocol is %s://. To use those transports, "
        "start the scheduler with --protocol ucx, and join its ucx:// address.",
        ucx,
        protocol,
    )
    return UCXConfig()


def start_comms(pieces: Iterable[BasePiece], protocol: str, *, gpu: bool) -> None:
    """Start UCX in a launcher's process, if it is the protocol.

    Without ``gpu`` the process moves no device memory, and leaves the GPUs alone.
    """
    if is_ucx(protocol):
        ucx = _find(pieces) or UCXConfig()
        with ucx.configure() if gpu else ucx._set_config(gpu=False, context=False):
            start_ucx(protocol)


def prepare_scheduler(
    pieces: Iterable[BasePiece], protocols: Sequence[str] = ()
) -> None:
    """Set the config in the process of a scheduler, and check its ``protocols``."""
    if ucx := _find(pieces):
        if protocols:
            ucx._check_protocol(next(filter(is_ucx, protocols), protocols[0]))
        ucx.configure()


def prepare_worker_command(pieces: Iterable[BasePiece], is_early_route: bool) -> None:
    """Set the config in the process of ``dask worker``, for its workers to inherit."""
    if ucx := _find(pieces):
        # The early route is `--worker-class dask_gpusetup.make_worker`. There each
        # worker configures UCX itself, so this config is for nannies, which need no
        # GPU.
        gpu = not is_early_route and _visible_count() > 0
        ucx._set_config(gpu, context=gpu)
        ucx._override_library_defaults()


def prepare_worker(pieces: Sequence[BasePiece], protocol: str) -> list[BasePiece]:
    """Before a worker listens: return its pieces, with a `UCXConfig` on ``ucx://``."""
    if ucx := _find(pieces):
        ucx._override_library_defaults()
    return [*pieces, UCXConfig()] if is_ucx(protocol) and not ucx else [*pieces]


def check_gpu_can_be_chosen(protocol: str) -> None:
    """Refuse if a listening worker's UCX has already picked among several GPUs."""
    if is_ucx(protocol) and (count := _visible_count()) > 1:
        raise SetupError(
            f"ucx:// starts CUDA before --preload can choose among {count} GPUs",
            EARLY_ROUTE,
        )


def _find(pieces: Iterable[BasePiece]) -> UCXConfig | None:
    return next((piece for piece in pieces if isinstance(piece, UCXConfig)), None)


def _visible_count() -> int:
    return len(inventory.inherited(inventory.read_host()).devices)
