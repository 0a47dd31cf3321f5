"""Watch a worker's GPUs for hardware faults, through NVML.

An Xid is the driver's numbered report of a GPU error. Only those that call for a reset
make a GPU faulty, and the rest are logged.
"""

from __future__ import annotations

import math
import threading
import time
from contextlib import ExitStack

import pynvml

from dask_gpusetup.errors import logger
from dask_gpusetup.hardware import faults
from dask_gpusetup.hardware.cuda import health, nvml
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.hardware.faults import Fault
from dask_gpusetup.runtime.gpu_watch import FAULTY_GPU, lost

#: How often ECC counts and remapped rows are read while no Xid gives a reason to.
_STATE_SECONDS = 5


class CardWatch:
    """Collects Xid events from the first `examine` on, and polls the GPUs' state.

    Its methods wait for NVML, and may be called from any thread. Without NVML it finds
    nothing.
    """

    def __init__(self, *devices: Device) -> None:
        self._devices = devices
        self._lock = threading.Lock()
        self._open: ExitStack | None = None
        self._has_nvml = False
        self._events: dict[Device, health.XidEvents] = {}
        self._read_at = -math.inf
        self._problem: Fault | None = None

    def examine(self, *, thorough: bool = False) -> Fault | None:
        with self._lock:
            if self._open is None:
                self._start()
            if self._has_nvml and not self._problem:
                self._problem = self._find(thorough)
            return self._problem

    def close(self) -> None:
        with self._lock:
            self._has_nvml = False
            self._open = self._open or ExitStack()
            self._open.close()

    def _start(self) -> None:
        self._open = ExitStack()
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError:
            return
        self._has_nvml = True
        self._open.callback(nvml.optional, pynvml.nvmlShutdown)
        for device in self._devices:
            if events := self._open.enter_context(health.xid_events(device)):
                self._events[device] = events

    def _find(self, thorough: bool) -> Fault | None:
        heard = {device: events.take() for device, events in self._events.items()}
        is_due = time.monotonic() > self._read_at + _STATE_SECONDS
        if not (thorough or is_due or any(heard.values())):
            return None
        self._read_at = time.monotonic()
        # Go through all cards, so that each one's Xids are recorded.
        found = [_fault_of(device, heard.get(device, [])) for device in self._devices]
        return next(filter(None, found), None)


def _fault_of(device: Device, heard: list[health.Xid]) -> Fault | None:
    grave = []
    for xid in heard:
        if xid.number in health.GRAVE_XIDS and not faults.is_ignored(str(xid.number)):
            grave.append(xid)
        else:  # the check of the context decides whether the worker is replaced
            logger.warning("%s has reported Xid %d.", device, xid.number)
    for xid in grave:
        faults.record_xid(device, xid)
    if health.is_lost(device):
        return lost(device)
    fault = faults.fault_of(device)
    if grave and not fault:  # The record could not be written.
        fault = faults.xid_fault(device, grave[0].number, "See `dmesg`")
    return fault._replace(kind=FAULTY_GPU) if fault else None
