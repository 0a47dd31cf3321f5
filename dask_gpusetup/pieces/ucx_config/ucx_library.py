"""What the UCX that runs in this process really has. Asking never starts it."""

from __future__ import annotations

from functools import partial

import pynvml

from dask_gpusetup.compat.launch import started_ucx_library
from dask_gpusetup.hardware.cuda import nvml
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.model.slot import Slot

_INFINIBAND = ("rc", "dc", "ud")


def name() -> str | None:
    library = started_ucx_library()
    return None if library is None else str(library.__name__)


def allowed_transports() -> list[str] | None:
    """The ``UCX_TLS`` that UCX started with; ``None`` if it has not started."""
    library = started_ucx_library()
    return None if library is None else library.get_config()["TLS"].split(",")


def active_transports() -> list[str]:
    """The allowed transports that UCX has found a device for."""
    library = started_ucx_library()
    return [] if library is None else sorted(library.get_active_transports())


def absences(slot: Slot, nvlink: bool, infiniband: bool) -> list[str]:
    """A sentence for each of the two that is asked for and absent."""
    active = active_transports()
    found = []
    if nvlink and slot.device and (reason := _why_no_nvlink(slot, active)):
        found.append(f"NVLink was asked for, but {reason}")
    if infiniband and not any(t.split("_")[0] in _INFINIBAND for t in active):
        found.append(
            "InfiniBand was asked for, but UCX has no such device. Check "
            "`ucx_info -d`; the UCX of PyPI's wheels is built without InfiniBand"
        )
    return found


def _why_no_nvlink(slot: Slot, active: list[str]) -> str | None:
    if "cuda_ipc" not in active:
        return "UCX has no cuda_ipc transport here"
    if not slot.peers:
        return "this worker sees no other GPU"
    if slot.device and nvml.ask(partial(_has_active_link, slot.device)) is False:
        return f"{slot.device} has no active link, so its peers are reached over PCIe"
    return None


def _has_active_link(device: Device) -> bool:
    handle = nvml.optional(pynvml.nvmlDeviceGetHandleByUUID, device.uuid)
    return handle is not None and any(
        nvml.optional(pynvml.nvmlDeviceGetNvLinkState, handle, link)
        for link in range(pynvml.NVML_NVLINK_MAX_LINKS)
    )
