"""Listen for the faults of a worker's card."""

from __future__ import annotations

import math
import threading
import time
from contextlib import ExitStack

import pynvml

from dask_gpusetup.hardware import faults
from dask_gpusetup.hardware.cuda import health, nvml
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.runtime.gpu_watch import FAULTY_GPU, Problem, lost

#: How often ECC counts and remapped rows are read while no Xid gives a reason to.
_STATE_SECONDS = 5


class CardWatch:
    """Its methods wait for NVML, and may be called from any thread.

    It hears Xids from the first `examine` on. Without NVML it finds nothing.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._open: ExitStack | None = None
        self._has_nvml = False
        self._events: health.XidEvents | None = None
        self._read_at = -math.inf
        self._problem: Problem | None = None

    def examine(self, *, thorough: bool = False) -> Problem | None:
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
        self._events = self._open.enter_context(health.xid_events(self._device))

    def _find(self, thorough: bool) -> Problem | None:
        heard = self._events.take() if self._events else []
        if not (thorough or heard or time.monotonic() > self._read_at + _STATE_SECONDS):
            return None
        self._read_at = time.monotonic()
        grave = [
            xid
            for xid in heard
            if xid.number not in health.PROGRAM_XIDS
            and not faults.is_ignored(str(xid.number))
        ]
        for xid in grave:
            faults.record_xid(self._device, xid)
        if health.is_lost(self._device):
            return lost(self._device)
        fault = faults.fault_of(self._device)
        if grave and not fault:  # The record could not be written.
            fault = faults.xid_fault(self._device, grave[0].number, "See `dmesg`")
        return Problem(FAULTY_GPU, fault.cause, fault.fix) if fault else None
