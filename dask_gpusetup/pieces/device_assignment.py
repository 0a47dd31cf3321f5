"""Which GPU a worker gets."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dask_gpusetup import values
from dask_gpusetup.errors import ConfigError, SetupError
from dask_gpusetup.hardware import inventory
from dask_gpusetup.hardware.device import Device, Host
from dask_gpusetup.hardware.visibility import Selection, names_uuid
from dask_gpusetup.model.piece import attribute_errors_to
from dask_gpusetup.model.plan import Plan
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.model.stage import Stage
from dask_gpusetup.runtime.plugin import Piece


@dataclass(frozen=True, repr=False)
class DeviceAssignment(Piece):
    """Pick the worker's GPU, and put it first in ``CUDA_VISIBLE_DEVICES``.

    Parameters
    ----------
    devices
        The GPUs to choose from, as indices or UUIDs with the meaning that they have
        in ``CUDA_VISIBLE_DEVICES``. They must be among those that the worker
        inherits, all of which is the default. ``[]`` makes CPU workers.
    workers_per_gpu
        How many slots each GPU is divided into.
    when_full
        What a worker does when every slot is claimed: ``"share"`` a GPU, become a
        ``"cpu"`` worker, or raise an ``"error"``.
    hide_peers
        Show the worker its own GPU only. This rules out NVLink and CUDA IPC.
    require_gpu
        Fail rather than become a CPU worker.
    """

    devices: Sequence[int | str] | int | str | None = None
    workers_per_gpu: int = 1
    when_full: str = "share"
    hide_peers: bool = False
    require_gpu: bool = False

    stage = Stage.DEVICE
    needs_gpu = False

    def __post_init__(self) -> None:
        self.normalise(
            devices=_device_list,
            workers_per_gpu=values.whole_number(1, 1024),
            when_full=values.choice("share", "cpu", "error"),
            hide_peers=values.boolean,
            require_gpu=values.boolean,
        )
        if self.require_gpu and (self.devices == () or self.when_full == "cpu"):
            raise ConfigError(
                f"{self!r} both requires a GPU and asks for workers without one. "
                "Drop one of the two."
            )

    def plan(self, slot: Slot) -> Plan:
        names = [d.uuid if slot.by_uuid else str(d.index) for d in slot.visible]
        env = {inventory.VISIBLE: ",".join(names)}
        if names and not slot.by_uuid:
            env[inventory.ORDER] = inventory.PCI_ORDER
        return Plan(env=env, figures={"memory": slot.memory})


def _device_list(value: Any) -> tuple[int | str, ...] | None:
    if value is None:
        return None
    found: list[int | str] = []
    for entry in values.entries(value):
        if re.fullmatch("[0-9]{1,9}", entry):
            found.append(int(entry))
        elif re.fullmatch("(GPU|MIG|MIG-GPU)-[0-9a-fA-F][0-9a-fA-F/-]*", entry):
            found.append(entry)
        else:
            raise ValueError(
                f"holds {entry!r}, which is neither an index nor a UUID. "
                "Write a list like '0,1' or 'GPU-5b3e,GPU-91c0'."
            )
    if len(set(found)) < len(found):
        raise ValueError("repeats a GPU. To share one, raise workers_per_gpu.")
    if len({names_uuid(str(entry)) for entry in found}) > 1:
        raise ValueError("mixes indices with UUIDs, which CUDA cannot. Use one kind.")
    return tuple(found)


def candidates(assignment: DeviceAssignment, host: Host) -> Selection:
    """The devices to choose from here, and what is odd about the inherited list."""
    allowed, problems = inventory.inherited(host)
    if assignment.devices is None:
        return Selection(allowed, problems)
    text = ",".join(values.entries(assignment.devices))
    chosen, faults = inventory.select(text, host)
    if faults:
        raise SetupError(faults[0], "Name GPUs that `dask gpusetup devices` lists")
    if outside := [device for device in chosen if device not in allowed]:
        reason = inventory.why_hidden(host)
        raise SetupError(
            f"{outside[0]} is not among this process's GPUs ({reason})",
            "Name only GPUs that `dask gpusetup devices` lists as visible",
        )
    return Selection(chosen, problems)


def check_gpu_not_required(assignment: DeviceAssignment, host: Host) -> None:
    if assignment.require_gpu:
        raise SetupError(
            f"a GPU is required, and none is visible: {inventory.why_hidden(host)}",
            "Give the worker a GPU, or drop --require-gpu to run it as a CPU worker",
        )


def make_slot(
    assignment: DeviceAssignment,
    devices: Sequence[Device],
    device: Device,
    index: int,
    by_uuid: bool,
) -> Slot:
    position = devices.index(device)
    peers = (*devices[position + 1 :], *devices[:position])
    # One instance per process is the only use of MIG that every driver allows.
    alone = assignment.hide_peers or device.is_mig
    return Slot(
        device=device,
        peers=() if alone else tuple(peer for peer in peers if not peer.is_mig),
        index=index,
        workers_per_gpu=assignment.workers_per_gpu,
        cpus=tuple(sorted(os.sched_getaffinity(0).intersection(device.cpus))),
        by_uuid=by_uuid,
    )


def list_slots(assignment: DeviceAssignment) -> list[Slot]:
    """This host's slots, the first of every GPU first. One CPU slot without a GPU."""
    if assignment.devices == ():
        return [Slot()]
    with attribute_errors_to(assignment):
        host = inventory.read_host()
        devices = candidates(assignment, host).devices
        if not devices:
            check_gpu_not_required(assignment, host)
            return [Slot()]
    by_uuid = inventory.needs_uuids(host)
    return [
        make_slot(assignment, devices, device, index, by_uuid)
        for index in range(assignment.workers_per_gpu)
        for device in devices
    ]
