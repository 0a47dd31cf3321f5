"""The NVLinks and PCIe paths between GPUs, as far as NVML says."""

from __future__ import annotations

from collections.abc import Sequence

from dask_gpusetup.hardware.device import Device
from dask_gpusetup.hardware.topology import Topology


def read_topology(devices: Sequence[Device]) -> Topology:
    return Topology(devices)
