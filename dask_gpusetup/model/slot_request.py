"""What kind of slot a worker asks for, and which slots a host has for that."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from dask_gpusetup.errors import SetupError
from dask_gpusetup.hardware import inventory
from dask_gpusetup.hardware.device import Device, Host
from dask_gpusetup.hardware.visibility import Selection
from dask_gpusetup.model.piece import BasePiece
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.values import entries


@dataclass(frozen=True, repr=False)
class SlotRequest:
    """A piece chooses its worker's slot by being one of these.

    `DeviceAssignment` documents the fields.
    """

    devices: Sequence[int | str] | int | str | None = None
    workers_per_gpu: int = 1
    when_full: str = "share"
    hide_peers: bool = False
    require_gpu: bool = False


def request_among(pieces: Iterable[BasePiece]) -> SlotRequest | None:
    return next((piece for piece in pieces if isinstance(piece, SlotRequest)), None)


def candidates(
    request: SlotRequest, host: Host, environ: Mapping[str, str] = os.environ
) -> Selection:
    """The devices to choose from, and what is odd about the inherited list."""
    allowed, problems = inventory.inherited(host, environ)
    if request.devices is None:
        return Selection(allowed, problems)
    text = ",".join(entries(request.devices))
    chosen, faults = inventory.select(text, host, environ)
    if faults:
        raise SetupError(faults[0], "Name GPUs that `dask gpusetup devices` lists")
    outside = [device for device in chosen if device not in allowed]
    if outside and not inventory.may_name_any(environ):
        reason = inventory.why_hidden(host, environ)
        raise SetupError(
            f"{outside[0]} is not among this process's GPUs ({reason})",
            "Name only GPUs that `dask gpusetup devices` lists as visible",
        )
    return Selection(chosen, problems)


def check_gpu_not_required(request: SlotRequest, why_none: str) -> None:
    if request.require_gpu:
        raise SetupError(
            f"a GPU is required, and none is visible: {why_none}",
            "Give the worker a GPU, or drop --require-gpu to run it as a CPU worker",
        )


def make_slot(
    request: SlotRequest,
    devices: Sequence[Device],
    device: Device,
    index: int,
    by_uuid: bool,
) -> Slot:
    position = devices.index(device)
    peers = (*devices[position + 1 :], *devices[:position])
    # One instance per process is the only use of MIG that every driver allows.
    alone = request.hide_peers or device.is_mig
    return Slot(
        device=device,
        peers=() if alone else tuple(peer for peer in peers if not peer.is_mig),
        index=index,
        workers_per_gpu=request.workers_per_gpu,
        cpus=tuple(sorted(os.sched_getaffinity(0).intersection(device.cpus))),
        by_uuid=by_uuid,
    )


def list_slots(request: SlotRequest) -> list[Slot]:
    """This host's slots, the first of every GPU first. One CPU slot without a GPU."""
    if request.devices == ():
        return [Slot()]
    host = inventory.read_host()
    devices = candidates(request, host).devices
    if not devices:
        check_gpu_not_required(request, inventory.why_hidden(host))
        return [Slot()]
    by_uuid = inventory.needs_uuids(host)
    return [
        make_slot(request, devices, device, index, by_uuid)
        for index in range(request.workers_per_gpu)
        for device in devices
    ]
