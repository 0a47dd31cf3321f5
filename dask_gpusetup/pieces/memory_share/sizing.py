"""Work out how much of each of its GPUs a worker may allocate."""

from __future__ import annotations

import os
from typing import NamedTuple

from dask.utils import format_bytes
from distributed import Worker

from dask_gpusetup.errors import SetupError
from dask_gpusetup.hardware.cuda import driver, nvml
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.runtime.device_memory import DeviceMemory
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime

# A context grows as kernels are loaded, and as cuBLAS, cuDNN and NCCL start.
_GROWTH_FRACTION = 1 / 32
_MOST_GROWTH = 2**30
# A context's assumed size where NVML does not list the process, as on WSL2.
_USUAL_CONTEXT = 640 * 2**20
# A larger measurement must include some unknown allocator's memory, so is not used.
_LARGEST_CONTEXT = 2 * 2**30

# Each context's first measured size, by GPU UUID. Later ones could include such memory.
_contexts: dict[str, int] = {}


class GPU(NamedTuple):
    """One of the worker's GPUs. The figures are in bytes."""

    memory: DeviceMemory
    #: As CUDA counts it, which is what the libraries take their fractions of.
    total: int
    context: int
    share: int


def measure(worker: Worker, slot: Slot, size: int) -> dict[int, GPU]:
    """Return the worker's GPUs by ordinal, each with a share of at most ``size``."""
    gpus = {}
    for ordinal, device in zip(driver.own_ordinals(), slot.devices, strict=True):
        memory = WorkerRuntime.of(worker).memories[ordinal]
        with driver.current_context(ordinal):
            free, total = map(int, driver.call("cuMemGetInfo"))
            # NVML's total, and so the slot, includes what the driver keeps for itself.
            whole = min(slot.memory, int(total * slot.portion) // slot.workers_per_gpu)
            if device.uuid not in _contexts:
                guess = min(total - free, _USUAL_CONTEXT, whole // 2)
                _contexts[device.uuid] = _context_size(device, memory, guess)
        context = _contexts[device.uuid]
        room = whole - context - min(int(whole * _GROWTH_FRACTION), _MOST_GROWTH)
        if room <= 0:
            raise SetupError(
                f"the CUDA context takes {format_bytes(context)} of this worker's "
                f"{format_bytes(whole)} on {device}, which leaves nothing to allocate",
                "Lower --workers-per-gpu",
            )
        gpus[ordinal] = GPU(memory, total, context, min(size, room))
    return gpus


def _context_size(device: Device, memory: DeviceMemory, guess: int) -> int:
    """Return what this process holds on the current GPU outside its allocators."""
    # Free memory cannot tell: the other workers on the GPU start at the same time.
    held = nvml.memory_by_process(device).get(os.getpid())
    if held is None:
        return guess
    held -= sum(usage.reserved for usage in memory.usages())
    return held if 0 <= held <= _LARGEST_CONTEXT else guess
