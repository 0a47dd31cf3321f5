"""A launcher's word to others that it has chosen a slot.

A worker claims its slot seconds after its launcher has chosen it, and until then every
rival would choose the same. A reservation only makes a GPU the last choice. Nothing
here waits, so it may run on an event loop.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from dask_gpusetup.hardware.claim_files import WHOLE, file_name, is_of_set, read_spans
from dask_gpusetup.hardware.claims import claims_directory
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.hardware.lock_file import LockFile


def reserve(devices: Iterable[Device], slots: int) -> ExitStack | None:
    """Reserve one of ``slots`` slots on each device until the result is closed.

    ``None`` if some device has none left.
    """
    width = WHOLE // slots
    spans = [range(index * width, (index + 1) * width) for index in range(slots)]
    with ExitStack() as held:
        with suppress(OSError):
            # In one order for all, so that of two rivals one gets through.
            for device in sorted(devices, key=lambda device: device.uuid):
                if not any(map(held.enter_context(_opened(device)).try_lock, spans)):
                    return None
        return held.pop_all()


def loads(devices: Iterable[Device]) -> dict[Device, float]:
    """The part of each device that is claimed or, if that is more, reserved.

    It is infinite for a device in a worker's set, which cannot even be shared.
    """
    found = {}
    for device, spans in read_spans(devices, claims_directory()).items():
        claimed = math.inf if any(map(is_of_set, spans)) else sum(map(len, spans))
        # Rounded, since a slot is a whole number of bytes.
        found[device] = round(max(claimed / WHOLE, reserved(device)), 5)
    return found


def reserved(device: Device) -> float:
    """The part of ``device`` that launchers have reserved. Nothing is created."""
    with suppress(OSError):
        if _path(device).exists():
            with _opened(device) as file:
                return sum(map(len, file.locked_by_others())) / WHOLE
    return 0


def _path(device: Device) -> Path:
    return claims_directory() / f"reserved-{file_name(device)}"


def _opened(device: Device) -> closing[LockFile]:
    path = _path(device)
    return closing(LockFile(path.parent, path.name))
