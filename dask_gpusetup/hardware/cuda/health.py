"""What NVML knows of a card's health: its lasting state, and Xid errors as they occur.

Every function here may wait for NVML, so none is called on an event loop.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import pynvml

from dask_gpusetup.hardware.cuda.nvml import optional
from dask_gpusetup.hardware.device import Device

#: The Xids after which NVIDIA's catalogue asks for a reset, or for more than that.
GRAVE_XIDS = frozenset(
    {46, 48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158}
)

_RECOVERY_ACTION = 230  # NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, which old bindings lack
# The recovery actions that count as a fault. The others concern only GPUs' links.
_RESETS_AND_REBOOTS = (1, 2, 4, 6, 7)
_WHOLE_CARD = 0xFFFFFFFF


class CardState(NamedTuple):
    """A query that NVML does not answer counts as healthy."""

    #: Uncorrectable ones, since the card was last reset.
    ecc_errors: int = 0
    remap_failed: bool = False
    #: ``None`` before driver 570, which does not say.
    needs_reset: bool | None = None


def read_state(device: Device) -> CardState:
    """Return the state of the card that ``device`` is on. NVML must be initialised."""
    card = optional(_card_handle, device)
    if card is None:
        return CardState()
    errors = optional(
        pynvml.nvmlDeviceGetTotalEccErrors,
        card,
        pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
        pynvml.NVML_VOLATILE_ECC,
    )
    *_, remap_failed = optional(pynvml.nvmlDeviceGetRemappedRows, card) or [False]
    fields = optional(pynvml.nvmlDeviceGetFieldValues, card, [_RECOVERY_ACTION])
    needs_reset = None
    if fields and fields[0].nvmlReturn == pynvml.NVML_SUCCESS:
        needs_reset = fields[0].value.uiVal in _RESETS_AND_REBOOTS
    return CardState(errors or 0, bool(remap_failed), needs_reset)


def is_lost(device: Device) -> bool:
    """Whether NVML, which must be initialised, says that the GPU is off the bus."""
    try:
        pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(device.uuid))
    except pynvml.NVMLError as error:
        return isinstance(error, pynvml.NVMLError_GpuIsLost)
    return False


def card_uuid(device: Device) -> str:
    """Return the UUID of the card that ``device`` is on. NVML must be initialised."""
    card = optional(_card_handle, device) if device.is_mig else None
    return (card and optional(pynvml.nvmlDeviceGetUUID, card)) or device.uuid


def _card_handle(device: Device) -> Any:
    handle = pynvml.nvmlDeviceGetHandleByUUID(device.uuid)
    if device.is_mig:
        return pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
    return handle


class Xid(NamedTuple):
    number: int
    #: If false, it concerns one MIG instance.
    is_of_card: bool


class XidEvents:
    """The Xid errors of a device from now on. NVML must be initialised."""

    def __init__(self, events: Any, instance: int | None) -> None:
        self._events = events
        self._instance = instance

    def take(self) -> list[Xid]:
        """Return those since the last call, without waiting for more."""
        found = []
        while event := optional(pynvml.nvmlEventSetWait_v2, self._events, 0):
            is_of_card = self._instance is None or event.gpuInstanceId == _WHOLE_CARD
            if is_of_card or event.gpuInstanceId == self._instance:
                found.append(Xid(event.eventData, is_of_card))
        return found


@contextmanager
def xid_events(device: Device) -> Iterator[XidEvents | None]:
    """Listen within a block. Gives ``None`` where NVML has no events, as on WSL2."""
    events = optional(pynvml.nvmlEventSetCreate)
    if events is None:
        yield None
        return
    try:
        yield optional(_register, device, events)
    finally:
        optional(pynvml.nvmlEventSetFree, events)


def _register(device: Device, events: Any) -> XidEvents:
    instance = None
    if device.is_mig:
        handle = pynvml.nvmlDeviceGetHandleByUUID(device.uuid)
        instance = pynvml.nvmlDeviceGetGpuInstanceId(handle)
    kind = pynvml.nvmlEventTypeXidCriticalError
    pynvml.nvmlDeviceRegisterEvents(_card_handle(device), kind, events)
    return XidEvents(events, instance)
