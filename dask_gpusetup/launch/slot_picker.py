"""Which of its host's slots a launcher's next worker gets."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from dask_gpusetup.errors import ConfigError, logger
from dask_gpusetup.hardware.cuda.occupancy import Occupancy, read_occupancy
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.hardware.faults import Fault, find_faults
from dask_gpusetup.model.slot import Slot

#: A worker's name, as `name_of` makes it.
Name = int | str


def name_of(slot: Slot) -> Name:
    """Its GPU's index or UUID, with its number on a divided GPU; ``0+1`` for a set."""
    if slot.other_devices:
        return "+".join(str(device.index) for device in slot.devices)
    (device,) = slot.devices
    gpu = device.uuid if slot.by_uuid else device.index
    return gpu if slot.workers_per_gpu == 1 else f"{gpu}-{slot.index}"


class SlotPicker:
    """The GPU slots by name. Only `refresh` asks NVML, so `pick` may run on a loop.

    What it picks while `reserving` stays reserved until `keep_only` leaves it out.
    That should be once the worker has its own claim.
    """

    _FIX = "Start fewer, or pass workers_per_gpu=, or when_full='cpu'."

    def __init__(self, slots: Iterable[Slot], when_full: str) -> None:
        self.slots = {name_of(slot): slot for slot in slots if slot.device}
        self._when_full = when_full
        self._reserved: dict[Name, ExitStack] = {}
        self._is_reserving = False
        self._faults: dict[Device, Fault] = {}
        self._occupancy: dict[Device, Occupancy] = {}

    def refresh(self) -> None:
        """Read which GPUs are faulty, and how full each is."""
        if devices := self.devices():
            self._faults = find_faults(devices)
            self._occupancy = read_occupancy(devices)

    def all_slots(self) -> list[Slot | None]:
        """A slot for each worker of a launch that was given no count."""
        slots = list(self.slots.values())
        if not slots:
            return [Slot()]
        if self._when_full == "wait":
            return [None] * len(slots)
        usable = self._usable_slots()
        if 0 < len(usable) < len(slots):
            logger.warning(
                "Only %d of %d workers start: a worker with several GPUs shares none, "
                "and others have claimed the rest.",
                len(usable),
                len(slots),
            )
        # With none, a worker is started all the same, and says why it fails.
        return [*(usable or slots[:1])]

    def _usable_slots(self) -> list[Slot]:
        """All slots but, for workers that would share, those that none can have."""
        if self._when_full != "share":
            return list(self.slots.values())
        from dask_gpusetup.hardware.reservations import loads  # Linux only

        found = loads(self.devices())
        return [s for s in self.slots.values() if found[s.devices[0]] < math.inf]

    def room(self, taken: Collection[Name]) -> float:
        """How many workers fit, those that are ``taken`` included."""
        if not self.slots or self._when_full == "cpu":
            return math.inf
        return len(self.slots.keys() & taken) + self._free_count(taken)

    def check_room(self, count: int, taken: Collection[Name]) -> None:
        if count > (room := self.room(taken)):
            faults = "".join(f" {fault.error()}" for fault in self._faults.values())
            raise ConfigError(
                f"{count} workers do not fit in this host's {room} slots. "
                f"{self._FIX}{faults}"
            )

    def pick(self, taken: Collection[Name]) -> tuple[Name, Slot | None]:
        """The next worker's name and slot, which is a CPU worker's if none is left.

        A worker that waits for its turn gets ``None``, and takes the first to be free.
        """
        if self._when_full == "wait" and self.slots:
            return _unused("worker", taken), None
        for name in list(self._reserved):
            if name not in taken:
                return name, self.slots[name]
        if self._free_count(taken):
            slot = self._reserve_best(taken)
            if not self._is_reserving:
                self.keep_only(taken)
            return name_of(slot), slot
        return _unused("cpu", taken), Slot()

    @contextmanager
    def reserving(self) -> Iterator[None]:
        """A block whose picks will all be started, unless it fails."""
        before, self._is_reserving = list(self._reserved), True
        try:
            yield
        except BaseException:
            self.keep_only(before)
            raise
        finally:
            self._is_reserving = False

    def keep_only(self, names: Collection[Name]) -> None:
        """Give up the reservations of all other workers."""
        for name in list(self._reserved):
            if name not in names and (reservation := self._reserved.pop(name, None)):
                reservation.close()

    def _reserve_best(self, taken: Collection[Name]) -> Slot:
        from dask_gpusetup.hardware import reservations  # Linux only

        # A rival may be quicker, but only once for each slot. Then the host is full.
        for _ in range(len(self.slots) + 1):
            loads = reservations.loads(self.devices())
            slot = self._best(taken, loads)
            self.slots[name_of(slot)] = slot
            share = 1 / slot.workers_per_gpu
            if any(round(loads[device] + share, 4) > 1 for device in slot.devices):
                break
            if held := reservations.reserve(slot.devices, slot.workers_per_gpu):
                self._reserved[name_of(slot)] = held
                break
        return slot

    def devices(self) -> Sequence[Device]:
        """The GPUs that workers may take."""
        return list({slot.devices[0]: None for slot in self.slots.values()})

    def _free(self, taken: Collection[Name]) -> list[Slot]:
        """The slots that are neither ``taken`` nor on a faulty GPU."""
        return [
            slot
            for name, slot in self.slots.items()
            if name not in taken and slot.device not in self._faults
        ]

    def _free_count(self, taken: Collection[Name]) -> int:
        return len(self._free(taken))

    def _best(self, taken: Collection[Name], loads: dict[Device, float]) -> Slot:
        """The free slot on the least claimed GPU and, of equals, on the freest."""
        own = [slot.device for name, slot in self.slots.items() if name in taken]

        def rank(slot: Slot) -> tuple[object, ...]:
            (device,) = slot.devices
            # On a full host, this launcher's own workers have no reservation.
            planned = round(own.count(device) / slot.workers_per_gpu, 5)
            return max(loads[device], planned), self._occupancy[device].rank

        return min(self._free(taken), key=rank)


def _unused(prefix: str, taken: Collection[Name]) -> str:
    names = (f"{prefix}-{number}" for number in itertools.count())
    return next(name for name in names if name not in taken)
