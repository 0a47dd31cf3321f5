"""What a worker does when no slot is free: share, wait, go without a GPU, or fail."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from dask_gpusetup.errors import SetupError, logger
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.model.slot_request import SlotRequest, SlotsFull

Warn = Callable[[str], None]

_FREE_SOME = (
    "Start fewer workers, or use --when-full wait or cpu. "
    "`dask gpusetup devices` shows the claims"
)


@contextmanager
def warnings_unless_waiting() -> Iterator[Warn]:
    """Log warnings at the end. A worker that waits would repeat them at each try."""
    warnings: list[str] = []
    try:
        yield warnings.append
    except SlotsFull:
        warnings.clear()
        raise
    finally:
        for warning in warnings:
            logger.warning("%s", warning)


def may_share(
    request: SlotRequest, devices: Sequence[Device], shared: Device | None
) -> bool:
    """With no slot free: True to go on with ``shared``, False for no GPU, or raise."""
    count, gpus = request.workers_per_gpu, len(devices)
    full = f"every slot is claimed ({count} on each of {gpus} GPUs)"
    fix = "Start fewer workers, or divide each GPU with --workers-per-gpu"
    if request.gpus_per_worker > 1:
        among = ", ".join(str(device.index) for device in devices)
        full = (
            f"no set of {request.gpus_per_worker} is free among GPUs {among} (a set "
            "shares no GPU, and does not leave an NVLink island that could hold it)"
        )
        fix = _FREE_SOME
    elif request.when_full == "share" and not shared:
        full = "every GPU belongs to a worker with several, which shares none"
        fix = _FREE_SOME
    if request.when_full == "wait":
        raise SlotsFull(f"{full}, or is left to a worker that has waited longer", fix)
    if request.when_full == "cpu":
        logger.info("This is a CPU worker: %s", full)
        return False
    if request.when_full == "error" or not shared:
        raise SetupError(full, fix)
    logger.warning("This worker shares %s, since %s. %s.", shared, full, fix)
    return True
