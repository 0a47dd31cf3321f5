"""What the UCX that runs in this process really has. Asking never starts it."""

from __future__ import annotations

from dask_gpusetup.compat.launch import started_ucx_library
from dask_gpusetup.hardware.cuda import nvml
from dask_gpusetup.model.slot import Slot

#: What importing UCXX writes to the environment, where it is not set. Child processes
#: inherit it, and any variable beats Dask's config.
DEFAULT_VARIABLES = {
    "UCX_CUDA_COPY_MAX_REG_RATIO": "1.0",
    "UCX_MAX_RNDV_RAILS": "1",
    "UCX_MEMTYPE_CACHE": "n",
    "UCX_PROTO_ENABLE": "n",
    "UCX_RNDV_FRAG_MEM_TYPE": "cuda",
    "UCX_RNDV_THRESH": "8192",
}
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
    """Return a warning each for NVLink and InfiniBand, if asked for and absent."""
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
        return "this worker sees no other GPU" + " than its own" * bool(
            slot.other_devices
        )
    for device in slot.devices:
        if nvml.has_active_link(device) is False:
            return f"{device} has no active link, so its peers are reached over PCIe"
    return None
