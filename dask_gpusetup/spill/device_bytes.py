"""Device memory for unspilling a buffer whose library has no known allocator."""

from __future__ import annotations

import sys
from typing import Any

from dask_gpusetup.hardware.cuda import copies, driver
from dask_gpusetup.hardware.cuda.copies import Memory
from dask_gpusetup.runtime.allocators.rmm import layers


class DeviceBytes:
    """A run of bytes on the device, with the CUDA array interface."""

    __slots__ = ("__weakref__", "_memory", "address", "allocation", "nbytes")

    def __init__(
        self,
        memory: Memory | None,
        allocation: tuple[int, int],
        address: int,
        nbytes: int,
    ) -> None:
        self._memory = memory
        self.allocation = allocation
        self.address = address
        self.nbytes = nbytes

    @classmethod
    def allocate(cls, nbytes: int) -> DeviceBytes:
        """Take memory from RMM's resource if one is set, or else from the driver."""
        if nbytes == 0:
            return cls(None, (0, 0), 0, 0)
        rmm = sys.modules.get("rmm.mr")
        ordinal = driver.current_ordinal()
        resource = rmm.get_per_device_resource(ordinal) if rmm else None
        if rmm and resource and not _is_default(rmm, resource):
            address = resource.allocate(nbytes)
            memory = Memory(
                address, copies.free_on, ordinal, resource.deallocate, address, nbytes
            )
        else:
            memory = copies.allocate_device(nbytes)
        return cls(memory, (memory.address, nbytes), memory.address, nbytes)

    def __len__(self) -> int:
        return self.nbytes

    def __getitem__(self, part: slice) -> DeviceBytes:
        start, stop, step = part.indices(self.nbytes)
        if step != 1:
            raise ValueError(f"Device bytes cannot be sliced with a step of {step}")
        nbytes = max(0, stop - start)
        return DeviceBytes(self._memory, self.allocation, self.address + start, nbytes)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "shape": (self.nbytes,),
            "strides": None,
            "typestr": "|u1",
            "data": (self.address, False),
            "version": 3,
        }


def _is_default(mr: Any, resource: Any) -> bool:
    """Whether this is RMM's default resource, with at most `SpillPolicy`'s wrappers."""
    from dask_gpusetup.runtime.rmm_high_water import HighWaterMark  # It imports RMM.

    plain = mr.FailureCallbackResourceAdaptor, HighWaterMark, mr.CudaMemoryResource
    return all(isinstance(layer, plain) for layer in layers(resource))
