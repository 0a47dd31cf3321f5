"""One worker's place on a host."""

from __future__ import annotations

from dataclasses import dataclass, field

from dask_gpusetup.hardware.device import Device


@dataclass(frozen=True)
class Slot:
    """A device, the peers that its worker can see, and the worker's share of it.

    ``Slot()``, with no device, makes a CPU worker.
    """

    device: Device | None = None
    peers: tuple[Device, ...] = field(default=(), repr=False)
    #: Which of the device's slots this is, from 0.
    index: int = 0
    workers_per_gpu: int = 1
    #: The device's nearest CPUs, among those that the process may use.
    cpus: tuple[int, ...] = field(default=(), repr=False)
    #: Whether ``CUDA_VISIBLE_DEVICES`` must name devices by UUID, not by index.
    by_uuid: bool = field(default=False, repr=False)

    @property
    def memory(self) -> int:
        """The worker's share in bytes. Every fraction is a fraction of this."""
        return self.device.total_memory // self.workers_per_gpu if self.device else 0

    @property
    def visible(self) -> tuple[Device, ...]:
        """What the worker's CUDA sees, its own device first."""
        return (self.device, *self.peers) if self.device else ()
