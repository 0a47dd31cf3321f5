"""One worker's place on a host."""

from __future__ import annotations

from dataclasses import dataclass, field

from dask_gpusetup.hardware.device import Device


@dataclass(frozen=True)
class Slot:
    """A worker's own GPUs, the peers that it can see, and its share of the memory.

    Pieces are given one, and `GPUSetup.slots` and `current_slot` return them. Build one
    yourself to test a plan. ``Slot()``, with no device, makes a CPU worker.

    Parameters
    ----------
    device
        The worker's GPU, or the first of several.
    peers
        The other GPUs that it can see, for NVLink and CUDA IPC.
    index
        Which of the device's slots this is, from 0.
    workers_per_gpu
        How many slots the device is divided into.
    cpus
        The devices' nearest CPUs, among those that the process may use.
    by_uuid
        Whether ``CUDA_VISIBLE_DEVICES`` must name devices by UUID, not by index.
    other_devices
        The rest of `devices`, for a worker with several GPUs.
    portion
        The part of each GPU that is for this Pod's workers, where Pods share GPUs.

    Examples
    --------
    >>> from dask_gpusetup import Device, Slot
    >>> gpu = Device(0, "GPU-0", "NVIDIA H100", total_memory=80 * 2**30)
    >>> Slot(gpu, workers_per_gpu=4).memory // 2**30
    20
    """

    device: Device | None = None
    peers: tuple[Device, ...] = field(default=(), repr=False)
    index: int = 0
    workers_per_gpu: int = 1
    cpus: tuple[int, ...] = field(default=(), repr=False)
    by_uuid: bool = field(default=False, repr=False)
    other_devices: tuple[Device, ...] = field(default=(), repr=False)
    portion: float = field(default=1.0, repr=False)

    @property
    def devices(self) -> tuple[Device, ...]:
        """All of the worker's own GPUs, which are its devices 0 to N-1."""
        return (self.device, *self.other_devices) if self.device else ()

    @property
    def memory(self) -> int:
        """The worker's bytes on each of its GPUs. Every fraction is one of this."""
        smallest = min((device.total_memory for device in self.devices), default=0)
        return int(smallest * self.portion) // self.workers_per_gpu

    @property
    def visible(self) -> tuple[Device, ...]:
        """What the worker's CUDA sees, its own devices first."""
        return (*self.devices, *self.peers) if self.device else ()
