"""Which of its host's slots a local cluster's next worker gets."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

from dask_gpusetup.errors import ConfigError
from dask_gpusetup.hardware.cuda.occupancy import Occupancy, read_occupancy
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.hardware.faults import Fault, find_faults
from dask_gpusetup.model.slot import Slot

#: A worker's name: its GPU's index or UUID, and its number on a divided GPU.
Name = int | str


class SlotPicker:
    """The GPU slots by name. Only `refresh` asks NVML, so `pick` may run on a loop."""

    def __init__(self, slots: Iterable[Slot], when_full: str) -> None:
        self.slots: dict[Name, Slot] = {}
        self._devices: dict[Name, Device] = {}
        for slot in slots:
            if device := slot.device:
                gpu = device.uuid if slot.by_uuid else device.index
                name = gpu if slot.workers_per_gpu == 1 else f"{gpu}-{slot.index}"
                if slot.other_devices:
                    name = "+".join(str(device.index) for device in slot.devices)
                self.slots[name], self._devices[name] = slot, device
        self._takes_cpus = not self.slots or when_full == "cpu"
        self._faults: dict[Device, Fault] = {}
        self._occupancy: dict[Device, Occupancy] = {}
        self.refresh()

    def refresh(self) -> None:
        """Read which GPUs are faulty, and how full each is."""
        if devices := set(self._devices.values()):
            self._faults = find_faults(devices)
            self._occupancy = read_occupancy(devices)

    def room(self, taken: Collection[Name]) -> float:
        """How many workers fit, those that are ``taken`` included."""
        if self._takes_cpus:
            return math.inf
        return len(self.slots.keys() & taken) + len(self._free(taken))

    def check_room(self, count: int, taken: Collection[Name]) -> None:
        if count > (room := self.room(taken)):
            faults = "".join(f" {fault.error()}" for fault in self._faults.values())
            raise ConfigError(
                f"{count} workers do not fit in this host's {room} slots. "
                f"Start fewer, or pass workers_per_gpu=, or when_full='cpu'.{faults}"
            )

    def _free(self, taken: Collection[Name]) -> list[Name]:
        """The slots that are neither ``taken`` nor on a faulty GPU."""
        return [
            name
            for name, device in self._devices.items()
            if name not in taken and device not in self._faults
        ]

    def pick(self, taken: Collection[Name]) -> Name | None:
        """The free slot on the least claimed GPU and, of equals, on the freest."""
        if not (free := self._free(taken)):
            return None
        from dask_gpusetup.hardware import claims  # Linux only

        devices = {self._devices[name] for name in free}
        shares = claims.shares_by_device(devices, claims.claims_directory())
        own = [self._devices.get(name) for name in taken]

        def rank(name: Name) -> tuple[object, ...]:
            device = self._devices[name]
            # This cluster's own workers may not have made their claims yet.
            planned = own.count(device) / self.slots[name].workers_per_gpu
            # Rounded, since a claim is a whole number of bytes.
            load = round(max(sum(shares[device]), planned), 5)
            return load, self._occupancy[device].rank

        return min(free, key=rank)
