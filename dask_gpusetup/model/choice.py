"""Which GPUs the next worker gets. Workers and launchers all decide here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from dask_gpusetup.hardware.cuda.occupancy import Occupancy
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.hardware.topology import Topology
from dask_gpusetup.model.slot_request import SlotRequest

if TYPE_CHECKING:
    from dask_gpusetup.hardware.claims import Load


class Ties(NamedTuple):
    """What binds a worker to certain GPUs, before it has claimed any."""

    #: Those of the worker that it replaces.
    previous: Sequence[Device] = ()
    #: Those that CUDA has started on in its process, in order.
    started: Sequence[Device] = ()
    #: Whether it can still make another GPU than the first of those current.
    can_move: bool = True


def choose(
    request: SlotRequest,
    loads: Mapping[Device, Load],
    occupancy: Mapping[Device, Occupancy],
    topology: Topology,
    ties: Ties = Ties(),  # noqa: B008
) -> Sequence[Device]:
    """Return the devices to claim among those in ``loads``, or none if none will do.

    One GPU is chosen by these, in order: a free slot; being the replaced worker's; the
    fewest claims; `Occupancy.rank`, which covers compute mode, displays and free
    memory; and the order of ``loads``. This function reads no state of the host.
    """
    if (count := request.gpus_per_worker) > 1:
        free = [device for device, load in loads.items() if not load.claimed]
        # Once CUDA has started, no other set can be devices 0 to N-1.
        tied = (ties.started or ties.previous)[:count]
        if set(tied) <= set(free) and topology.room(count, tied):
            return tied
        return topology.best_set(count, free, lambda d: occupancy[d].rank) or ()

    def rank(device: Device) -> tuple[object, ...]:
        load, must_move = loads[device], device not in ties.started[:1]
        # A worker that can wait takes the most claimed GPU with room, which leaves
        # whole GPUs for the workers that need them.
        packs = request.when_full == "wait"
        return (
            load.is_full,
            load.is_full or device not in ties.previous,
            -load.claimed if packs else load.claimed,
            must_move and not ties.can_move,
            occupancy[device].rank,
            must_move,
        )

    may_share = request.when_full == "share"
    usable = [
        device
        for device, load in loads.items()
        if not load.is_in_set and (may_share or not load.is_full)
    ]
    return [min(usable, key=rank)] if usable else []
