"""What kind of slot a worker asks for, and which slots a host has for that.

A *slot* is one worker's GPU, its part of one, or its *set* of several whole GPUs.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from dask_gpusetup.errors import SetupError, logger
from dask_gpusetup.hardware import inventory
from dask_gpusetup.hardware.cuda.links import read_topology
from dask_gpusetup.hardware.device import Device, Host
from dask_gpusetup.hardware.faults import find_faults
from dask_gpusetup.hardware.grants import portion_of
from dask_gpusetup.hardware.visibility import Selection
from dask_gpusetup.model.piece import BasePiece
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.values import entries


@dataclass(frozen=True, repr=False)
class SlotRequest:
    """The fields of `DeviceAssignment`, for code that cannot import that piece."""

    devices: Sequence[int | str] | int | str | None = None
    workers_per_gpu: int = 1
    when_full: str = "share"
    hide_peers: bool = False
    require_gpu: bool = False
    exclude: Sequence[int | str] | int | str | None = None
    gpus_per_worker: int = 1


class SlotsFull(SetupError):
    """No slot is free just now, and the request says to wait for one."""


def request_among(pieces: Iterable[BasePiece]) -> SlotRequest | None:
    return next((piece for piece in pieces if isinstance(piece, SlotRequest)), None)


def names_devices(request: SlotRequest) -> bool:
    return request.devices is not None or bool(request.exclude)


def candidates(
    request: SlotRequest, host: Host, environ: Mapping[str, str] = os.environ
) -> Selection:
    """Return the GPUs to choose from, and warnings about the lists that name them."""
    devices, problems = inventory.inherited(host, environ)
    if request.devices is not None:
        devices = _named(entries(request.devices), devices, host, environ)
    for entry in entries(request.exclude or ()) if devices else ():
        excluded = inventory.select(entry, host, environ).devices
        if not excluded:
            # No error: one set-up may serve many hosts, of which one has that GPU.
            problems.append(f"exclude holds {entry!r}, which names no single GPU here")
        devices = [device for device in devices if device not in excluded]
    return Selection(devices, problems)


def _named(
    names: Sequence[str], allowed: list[Device], host: Host, environ: Mapping[str, str]
) -> list[Device]:
    chosen, faults = inventory.select(",".join(names), host, environ)
    if faults:
        raise SetupError(faults[0], "Name GPUs that `dask gpusetup devices` lists")
    for name in () if inventory.may_name_any(environ) else names:
        if not set(inventory.select(name, host, environ).devices) <= set(allowed):
            reason = inventory.why_hidden(host, environ)
            raise SetupError(
                f"GPU {name} is not among this process's GPUs ({reason})",
                "Name only GPUs that `dask gpusetup devices` lists",
            )
    return chosen


def without_faulty(
    devices: Sequence[Device], warn: Callable[[str], None] = logger.warning
) -> list[Device]:
    """Leave out faulty devices, with a warning. If all are faulty, raise."""
    faults = find_faults(devices) if devices else {}
    if faults and len(faults) == len(devices):
        raise faults[devices[0]].error()
    for fault in faults.values():
        warn(f"A faulty GPU is left out: {fault.error()}")
    return [device for device in devices if device not in faults]


def whole_gpus(request: SlotRequest, devices: Sequence[Device]) -> list[Device]:
    """The devices that can be in a set. Raise if they are too few for one."""
    whole = [device for device in devices if not device.is_mig]
    count = request.gpus_per_worker
    if len(whole) >= count:
        return whole
    if len(whole) < len(devices):
        raise SetupError(
            f"gpus_per_worker={count} needs whole GPUs, but of the {len(devices)} "
            f"devices here {len(devices) - len(whole)} are MIG instances, which a "
            "process cannot combine",
            "Drop --gpus-per-worker, or use GPUs that are not in MIG mode",
        )
    raise SetupError(
        f"gpus_per_worker={count} is more than the {len(whole)} that this worker can "
        f"use (GPU {', '.join(str(device.index) for device in whole)})",
        "Lower --gpus-per-worker, or give the worker more GPUs: "
        "`dask gpusetup devices --all` lists the hidden and faulty ones too",
    )


def why_no_gpu(
    request: SlotRequest, host: Host, environ: Mapping[str, str] = os.environ
) -> str:
    """Why `candidates` has found none."""
    if candidates(replace(request, exclude=None), host, environ).devices:
        return f"exclude={request.exclude!r} leaves none"
    return inventory.why_hidden(host, environ)


def list_warnings(request: SlotRequest) -> list[str]:
    """Return the warnings about GPU lists, for a launcher to log for its workers."""
    if request.devices == ():
        return []
    host = inventory.read_host()
    devices, problems = candidates(request, host)
    if not devices:
        return [*problems, f"Workers get no GPU: {why_no_gpu(request, host)}"]
    return problems


def check_gpu_not_required(request: SlotRequest, why_none: str) -> None:
    if request.require_gpu:
        raise SetupError(
            f"a GPU is required, and none is visible: {why_none}",
            "Give the worker a GPU, or drop --require-gpu to run it as a CPU worker",
        )


def make_slot(
    request: SlotRequest,
    devices: Sequence[Device],
    own: Sequence[Device],
    index: int,
    by_uuid: bool,
    environ: Mapping[str, str] = os.environ,
) -> Slot:
    position = devices.index(own[0])
    peers = (*devices[position:], *devices[:position])
    # One instance per process is the only use of MIG that every driver allows.
    alone = request.hide_peers or own[0].is_mig
    near = {cpu for device in own for cpu in device.cpus}
    return Slot(
        device=own[0],
        other_devices=tuple(own[1:]),
        peers=() if alone else tuple(p for p in peers if not (p.is_mig or p in own)),
        index=index,
        workers_per_gpu=request.workers_per_gpu,
        cpus=tuple(sorted(os.sched_getaffinity(0) & near)),
        by_uuid=by_uuid,
        portion=portion_of(own[0], environ),
    )


def list_slots(
    request: SlotRequest,
    environ: Mapping[str, str] = os.environ,
    warn: Callable[[str], None] = logger.warning,
) -> list[Slot]:
    """List slot 0 of every GPU, then slot 1, and so on; or one CPU slot if no GPU."""
    if request.devices == ():
        return [Slot()]
    host = inventory.read_host()
    devices = without_faulty(candidates(request, host, environ).devices, warn)
    if not devices:
        check_gpu_not_required(request, why_no_gpu(request, host, environ))
        return [Slot()]
    by_uuid = inventory.needs_uuids(host, environ)
    if request.gpus_per_worker > 1:
        topology = read_topology(whole_gpus(request, devices))
        sets = topology.partition(request.gpus_per_worker)
        return [make_slot(request, devices, own, 0, by_uuid, environ) for own in sets]
    return [
        make_slot(request, devices, [device], index, by_uuid, environ)
        for index in range(request.workers_per_gpu)
        for device in devices
    ]
