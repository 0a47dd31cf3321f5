"""Work out, from a worker's pieces, which slot its `SlotLease` should hold."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any

from distributed import Worker

from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.model.piece import BasePiece
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.model.slot_request import SlotRequest, request_among
from dask_gpusetup.runtime import rebind_device
from dask_gpusetup.runtime.slot_lease import SlotLease


def new_lease(worker: Worker, pieces: Sequence[BasePiece]) -> SlotLease:
    # Unless a piece says otherwise, respect a choice that other code has made.
    can_rebind = rebind_device.can_rebind(worker)
    may_choose = request_among(pieces) or can_rebind
    return SlotLease(None if may_choose else driver.started_on(), can_rebind)


def request_for(
    wanted: Sequence[BasePiece], present: Iterable[BasePiece], lease: SlotLease
) -> SlotRequest:
    """Return what to ask for, as the ``present`` pieces give way to the ``wanted``."""
    if request := request_among(wanted):
        return request
    if lease.request is None:
        return SlotRequest()
    if request_among(present) and lease.slot.workers_per_gpu > 1:
        # Without the piece that chose it, the worker keeps its GPU but claims it whole.
        return replace(lease.request, workers_per_gpu=1, when_full="share")
    return lease.request


def driver_state() -> object:
    """Return a value that changes when CUDA starts, and with its first context."""
    started = driver.started_on()
    return started, started and driver.is_unused()


def describe_slot(slot: Slot) -> dict[str, Any]:
    # Each peer's list of CPUs would be most of the answer.
    peers = [{"uuid": peer.uuid} for peer in slot.peers]
    fields = "index", "uuid", "name", "total_memory"
    devices = [{name: getattr(d, name) for name in fields} for d in slot.devices]
    described = asdict(replace(slot, peers=(), other_devices=()))
    del described["other_devices"]
    return described | {"peers": peers, "devices": devices}
