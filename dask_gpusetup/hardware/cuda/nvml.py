"""Questions to NVML, any one of which may go unanswered."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

import pynvml

from dask_gpusetup.errors import SetupError, logger
from dask_gpusetup.hardware.device import Card, Device, Host
from dask_gpusetup.hardware.threads import in_daemon_thread

T = TypeVar("T")

TIMEOUT_SECONDS = 30
REPAIR_DRIVER = (
    "Check that `nvidia-smi` works; after a driver upgrade the host needs a reboot"
)
_CPU_MASK_BITS = 64
_UNREACHABLE = (
    pynvml.NVMLError_GpuIsLost,
    pynvml.NVMLError_InsufficientPower,
    pynvml.NVMLError_IrqIssue,
    pynvml.NVMLError_NoPermission,
    # What many drivers say of a GPU that has fallen off the bus.
    pynvml.NVMLError_Unknown,
)


def ask(question: Callable[[], T]) -> T | None:
    """Call ``question`` with NVML initialised. ``None`` if the host has no NVML."""
    answer = in_daemon_thread("nvml", lambda: _initialised(question))
    try:
        return answer.result(TIMEOUT_SECONDS)
    except TimeoutError:
        raise SetupError(
            f"NVML did not answer within {TIMEOUT_SECONDS} s", REPAIR_DRIVER
        ) from None


def _initialised(question: Callable[[], T]) -> T | None:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError_LibRmVersionMismatch as error:
        raise SetupError(
            f"the NVIDIA driver is broken (NVML: {error})", REPAIR_DRIVER
        ) from None
    except pynvml.NVMLError:
        # The CUDA driver, asked next, tells an absent driver from a broken one.
        return None
    try:
        return question()
    finally:
        optional(pynvml.nvmlShutdown)


def optional(query: Callable[..., Any], *args: Any) -> Any:
    """The answer to one query, or ``None`` if it fails."""
    try:
        return query(*args)
    # On WSL2, driver 555 gives names that are not text.
    except (pynvml.NVMLError, UnicodeDecodeError):
        return None


def read_host() -> Host | None:
    """This host's GPUs, or ``None`` if NVML cannot identify them.

    A name or a memory size that NVML does not know is left ``""`` or ``0``.
    """
    host: Host | None = ask(lambda: optional(_read_host))
    return host


def _read_host() -> Host | None:
    count = pynvml.nvmlDeviceGetCount()
    cards = []
    unexplained = 0
    for index in range(count):
        try:
            cards.append(_read_card(index))
        except _UNREACHABLE as error:
            _warn_once(f"GPU {index} is left out: {error}")
            unexplained += isinstance(error, pynvml.NVMLError_Unknown)
    if count and unexplained == count:
        return None  # The fault may be NVML's own, so the driver is asked.
    return Host(tuple(cards), has_gaps=len(cards) < count)


@cache
def _warn_once(message: str) -> None:
    """Log each message once, since a worker that waits for a slot polls the host."""
    logger.warning("%s", message)


def _read_card(index: int) -> Card:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    cpus = _nearest_cpus(handle)
    card = _read_device(handle, index, cpus)
    mode = optional(pynvml.nvmlDeviceGetMigMode, handle)
    enabled = mode is not None and mode[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    instances = _mig_handles(handle) if enabled or mode is None else []
    if not enabled and not instances:
        return Card(card.uuid, card.name, (card,))

    devices = tuple(_read_device(instance, index, cpus) for instance in instances)
    legacy_names = {}
    for instance, device in zip(instances, devices, strict=True):
        gpu_id = optional(pynvml.nvmlDeviceGetGpuInstanceId, instance)
        compute_id = optional(pynvml.nvmlDeviceGetComputeInstanceId, instance)
        legacy_names[f"MIG-{card.uuid}/{gpu_id}/{compute_id}"] = device.uuid
    return Card(card.uuid, card.name, devices, legacy_names)


def _read_device(handle: Any, index: int, cpus: tuple[int, ...]) -> Device:
    memory = optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    return Device(
        index=index,
        # CUDA and Dask know a UUID by its prefix, which NVML does not promise.
        uuid=uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}",
        name=optional(pynvml.nvmlDeviceGetName, handle) or "",
        total_memory=memory.total if memory else 0,
        cpus=cpus,
    )


def _mig_handles(handle: Any) -> list[Any]:
    # No GPU has more than eight places for instances.
    places = optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 8
    found = (
        optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, place)
        for place in range(places)
    )
    return [instance for instance in found if instance is not None]


def _nearest_cpus(handle: Any) -> tuple[int, ...]:
    configured = os.sysconf("SC_NPROCESSORS_CONF") if os.name == "posix" else 0
    words = configured // _CPU_MASK_BITS + 1
    mask = optional(pynvml.nvmlDeviceGetCpuAffinity, handle, words) or ()
    return tuple(
        position * _CPU_MASK_BITS + bit
        for position, word in enumerate(mask)
        for bit in range(_CPU_MASK_BITS)
        if word >> bit & 1
    )


def refuses(name: str) -> bool:
    """Whether the host has GPUs, but NVML fails when asked about this index or UUID."""

    def read() -> bool:
        if not optional(pynvml.nvmlDeviceGetCount):
            return False
        try:
            if name.startswith(("GPU-", "MIG-")):
                handle = pynvml.nvmlDeviceGetHandleByUUID(name)
            else:
                handle = pynvml.nvmlDeviceGetHandleByIndex(int(name))
            with suppress(pynvml.NVMLError_NotSupported):
                pynvml.nvmlDeviceGetMemoryInfo(handle)
            with suppress(pynvml.NVMLError_NotSupported):
                pynvml.nvmlDeviceGetName(handle)
        except (pynvml.NVMLError, ValueError):
            return True
        return False

    return bool(ask(read))


def has_active_link(device: Device) -> bool | None:
    """Whether any NVLink of ``device`` is up. ``None`` if the host has no NVML."""

    def read() -> bool:
        handle = optional(pynvml.nvmlDeviceGetHandleByUUID, device.uuid)
        return handle is not None and any(
            optional(pynvml.nvmlDeviceGetNvLinkState, handle, link)
            for link in range(pynvml.NVML_NVLINK_MAX_LINKS)
        )

    return ask(read)


def free_memory(device: Device) -> int | None:
    """The free bytes on ``device``, if NVML says. Asking does not start CUDA."""

    def read() -> int:
        handle = pynvml.nvmlDeviceGetHandleByUUID(device.uuid)
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).free)

    free: int | None = ask(lambda: optional(read))
    return free


def memory_by_process(device: Device) -> dict[int, int | None]:
    """Bytes held on ``device`` by PID, as far as NVML says. For messages only.

    In a container these are the host's PIDs, and WSL2 lists none.
    """

    def read() -> dict[int, int | None]:
        handle = pynvml.nvmlDeviceGetHandleByUUID(device.uuid)
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        return {process.pid: process.usedGpuMemory for process in processes}

    return ask(lambda: optional(read)) or {}
