"""What else is going on on each GPU, as far as NVML says. CUDA is not started."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil
import pynvml

from dask_gpusetup.hardware.cuda import nvml
from dask_gpusetup.hardware.device import Device

# Compare memory in use in steps of 5%, since no two idle GPUs report quite the same.
_STEPS = 20


@dataclass(frozen=True)
class GPUProcess:
    """A process with a context. In a container NVML may give the host's PID."""

    pid: int
    memory: int | None
    #: None where the process cannot be seen from here.
    user: str | None = None
    command: str | None = None


@dataclass(frozen=True)
class Occupancy:
    """The defaults stand for an idle GPU, and for one that NVML knows nothing of."""

    free: int | None = None
    #: The part of its memory that programs hold, from 0 to 1.
    held: float = 0
    drives_display: bool = False
    processes: tuple[GPUProcess, ...] = ()
    is_exclusive: bool = False
    is_prohibited: bool = False

    @property
    def rank(self) -> tuple[bool, bool, bool, int]:
        """The better GPU for a new worker sorts first.

        That is the freest, with a display's GPU after all that have real room.
        """
        is_closed = self.is_prohibited or (self.is_exclusive and bool(self.processes))
        return is_closed, self.held > 0.5, self.drives_display, int(self.held * _STEPS)


def read_occupancy(devices: Iterable[Device]) -> dict[Device, Occupancy]:
    """Ask about each device. This waits for NVML, so keep it off an event loop."""
    unknown = dict.fromkeys(devices, Occupancy())
    return nvml.ask(lambda: {d: occupancy_of(d.uuid) for d in unknown}) or unknown


def occupancy_of(uuid: str) -> Occupancy:
    """Ask about one device, in a thread that has NVML initialised."""
    handle = nvml.optional(pynvml.nvmlDeviceGetHandleByUUID, uuid)
    if handle is None:
        return Occupancy()

    def ask(query: Any, *args: Any) -> Any:
        return nvml.optional(query, handle, *args)

    # Version 1 counts as used what the driver reserves, which differs between models.
    memory = ask(pynvml.nvmlDeviceGetMemoryInfo, pynvml.nvmlMemory_v2)
    memory = memory or ask(pynvml.nvmlDeviceGetMemoryInfo)
    mode = ask(pynvml.nvmlDeviceGetComputeMode)
    processes = ask(pynvml.nvmlDeviceGetComputeRunningProcesses) or ()
    return Occupancy(
        free=memory.free if memory else None,
        held=memory.used / memory.total if memory and memory.total else 0,
        drives_display=bool(ask(pynvml.nvmlDeviceGetDisplayActive)),
        processes=tuple(_describe(p.pid, p.usedGpuMemory) for p in processes),
        is_exclusive=mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        is_prohibited=mode == pynvml.NVML_COMPUTEMODE_PROHIBITED,
    )


def _describe(pid: int, memory: int | None) -> GPUProcess:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return GPUProcess(pid, memory, process.username(), process.name())
    return GPUProcess(pid, memory)
