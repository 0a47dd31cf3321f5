"""The faults and the NVLinks of all GPUs on a worker's host, with a worker or not.

These functions wait for NVML. They take GPUs as `survey.read_gpus` gives them.
"""

from __future__ import annotations

import functools
import time
from contextlib import suppress
from typing import Any

from dask_gpusetup.errors import ConfigError, SetupError
from dask_gpusetup.hardware.cuda import health, nvml
from dask_gpusetup.hardware.cuda.links import read_topology
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.hardware.faults import Fault, fault_of
from dask_gpusetup.runtime.gpu_watch import lost

#: By UUID, when this process first saw a GPU's fault. NVML does not say when it came.
_first_seen: dict[str, float] = {}


def add_faults(gpus: list[dict[str, Any]]) -> None:
    """Give each GPU whose health can be read a "fault", which is None if it is well."""
    devices = _devices(gpus)
    with suppress(SetupError, ConfigError):
        faults = nvml.ask(lambda: list(map(_fault, devices))) or []
        for gpu, fault in zip(gpus, faults, strict=False):
            if fault:
                since = _first_seen.setdefault(gpu["uuid"], time.time())
                gpu["fault"] = fault._asdict() | {"time": since}
            else:
                _first_seen.pop(gpu["uuid"], None)
                gpu["fault"] = None


def _fault(device: Device) -> Fault | None:
    return lost(device) if health.is_lost(device) else fault_of(device)


def nvlinks(gpus: list[dict[str, Any]]) -> list[list[str]]:
    """Return the pairs of UUIDs that NVLink joins."""
    with suppress(SetupError):
        return _nvlinks(_devices(gpus))
    return []


@functools.lru_cache(maxsize=1)
def _nvlinks(devices: tuple[Device, ...]) -> list[list[str]]:
    return [sorted(pair) for pair, n in read_topology(devices).nvlinks.items() if n]


def _devices(gpus: list[dict[str, Any]]) -> tuple[Device, ...]:
    return tuple(Device(g["index"], g["uuid"], g["model"], 0) for g in gpus)
