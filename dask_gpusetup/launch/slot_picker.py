"""Which of its host's slots a launcher's next worker gets, and under what name."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from dask_gpusetup.errors import ConfigError, logger
from dask_gpusetup.hardware import inventory
from dask_gpusetup.hardware.cuda.links import read_topology
from dask_gpusetup.hardware.cuda.occupancy import Occupancy, read_occupancy
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.hardware.faults import Fault, find_faults
from dask_gpusetup.hardware.topology import Topology
from dask_gpusetup.model.choice import choose
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.model.slot_request import (
    SlotRequest,
    candidates,
    make_slot,
    whole_gpus,
    without_faulty,
)

if TYPE_CHECKING:
    from dask_gpusetup.hardware.claims import Claim

#: A worker's name, as `name_of` makes it.
Name = int | str


def name_of(slot: Slot) -> Name:
    """Its GPU's index or UUID, with its number on a divided GPU; ``0+1`` for a set."""
    if slot.other_devices:
        return "+".join(str(device.index) for device in slot.devices)
    (device,) = slot.devices
    gpu = device.uuid if slot.by_uuid else device.index
    return gpu if slot.workers_per_gpu == 1 else f"{gpu}-{slot.index}"


class Pick(NamedTuple):
    name: Name
    #: ``None`` for a worker that waits for the first slot to be free.
    slot: Slot | None
    #: Empty if the slot was not free. The worker then tries, and says why it fails.
    claims: list[Claim]


class SlotPicker:
    """Claims slots, and names their workers.

    `pick` does not ask NVML, so it may run on an event loop: `refresh` does that.
    ``slots`` are those that the host has while nothing is claimed. A worker's several
    GPUs are chosen only in `pick`, among those that are then free. ``taken`` is always
    the names of this launcher's present workers. The environment is read on creation.
    """

    def __init__(self, slots: Sequence[Slot], request: SlotRequest) -> None:
        self._slots = {name_of(slot): slot for slot in slots if slot.device}
        self._request, self._size = request, request.gpus_per_worker
        self._by_uuid = slots[0].by_uuid
        self._visible = list({slot.devices[0]: None for slot in self._slots.values()})
        self._topology = Topology(self._visible)
        self._faults: dict[Device, Fault] = {}
        self._occupancy: dict[Device, Occupancy] = {}
        if slots[0].other_devices:
            self._read_sets(slots)
        self.refresh()

    def _read_sets(self, slots: Sequence[Slot]) -> None:
        found = candidates(self._request, inventory.read_host()).devices
        # Listing the slots has warned of faulty GPUs.
        self._visible = without_faulty(found, lambda warning: None)
        self._topology = read_topology(whole_gpus(self._request, self._visible))
        used = {device for slot in slots for device in slot.devices}
        if left := [device for device in self._visible if device not in used]:
            logger.warning(
                "In no set of %d GPUs, and so unused: %s. A set has whole GPUs, and "
                "does not leave an NVLink island that could hold it.",
                self._size,
                ", ".join(map(str, left)),
            )

    def devices(self) -> Sequence[Device]:
        """The GPUs that workers may take."""
        return self._topology.devices

    def refresh(self) -> None:
        """Read which GPUs are faulty, and how full each is."""
        if devices := self.devices():
            self._faults = find_faults(devices)
            self._occupancy = read_occupancy(devices)

    def room(self, taken: Collection[Name]) -> float:
        """How many workers fit, those that are ``taken`` included."""
        if not self._slots or self._request.when_full == "cpu":
            return math.inf
        return len(self._slots.keys() & taken) + self._free_count(taken)

    def check_room(self, count: int, taken: Collection[Name]) -> None:
        if count > (room := self.room(taken)):
            more = (
                "lower gpus_per_worker" if self._size > 1 else "pass workers_per_gpu="
            )
            faults = "".join(f" {fault.error()}" for fault in self._faults.values())
            raise ConfigError(
                f"{count} workers do not fit in this host's {room} slots. "
                f"Start fewer, {more}, or pass when_full='cpu'.{faults}"
            )

    def pick(self, taken: Collection[Name]) -> Pick:
        """The next worker, which is a CPU worker if no slot is left."""
        if self._slots and self._request.when_full == "wait":
            return Pick(_unused("worker", taken), None, [])
        if not self._free_count(taken):
            return Pick(_unused("cpu", taken), Slot(), [])
        from dask_gpusetup.hardware.claims import claim, claims_directory  # Linux only

        request, free = self._request, self._free_devices(taken)
        claims = claim(
            free,
            request.workers_per_gpu,
            claims_directory(),
            lambda loads: choose(request, loads, self._occupancy, self._topology),
        )
        own: Sequence[Device] | None = [held.device for held in claims]
        if self._size > 1:
            own = own or self._topology.best_set(self._size, free)
            slot = make_slot(request, self._visible, own or (), 0, self._by_uuid)
            self._slots[name_of(slot)] = slot
        else:
            first = (own or free)[0]
            slot = next(s for s in self._free_slots(taken) if s.device == first)
        return Pick(name_of(slot), slot, claims)

    def pick_all(self) -> list[Pick]:
        """The workers of a launch that was given no count, in the slots' order."""
        picks: dict[Name, Pick] = {}
        for _ in range(self._free_count(()) or 1):
            pick = self.pick(picks)
            picks[pick.name] = pick
        every = list(picks.values())
        if self._request.when_full == "wait" or not self._slots:
            return every
        every.sort(key=self._place)
        usable = [p for p in every if p.claims or self._request.when_full != "share"]
        if 0 < len(usable) < len(every):
            logger.warning(
                "Only %d of %d workers start: a worker with several GPUs shares none, "
                "and others have claimed the rest.",
                len(usable),
                len(every),
            )
        # With none, a worker is started all the same, and says why it fails.
        return usable or every[:1]

    def _place(self, pick: Pick) -> tuple[int, int]:
        slot = self._slots[pick.name]
        return slot.index, self._visible.index(slot.devices[0])

    def _free_slots(self, taken: Collection[Name]) -> list[Slot]:
        unused = (slot for name, slot in self._slots.items() if name not in taken)
        return [slot for slot in unused if slot.device not in self._faults]

    def _free_devices(self, taken: Collection[Name]) -> list[Device]:
        """The sound GPUs on which this launcher has room for a worker of its own."""
        if self._size == 1:
            free = {slot.devices[0] for slot in self._free_slots(taken)}
        else:
            own = (self._slots[name].devices for name in self._slots.keys() & taken)
            free = {*self.devices()}.difference(self._faults, *own)
        return [device for device in self.devices() if device in free]

    def _free_count(self, taken: Collection[Name]) -> int:
        if self._size == 1:
            return len(self._free_slots(taken))
        return self._topology.room(self._size, self._free_devices(taken))


def _unused(prefix: str, taken: Collection[Name]) -> str:
    names = (f"{prefix}-{number}" for number in itertools.count())
    return next(name for name in names if name not in taken)
