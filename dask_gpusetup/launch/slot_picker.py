"""Which of its host's slots a local cluster's next worker gets."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from dask_gpusetup.hardware.cuda.occupancy import Occupancy, read_occupancy
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.hardware.faults import Fault, find_faults
from dask_gpusetup.model.slot import Slot

#: A worker's name: its GPU's index or UUID, and its number on a divided GPU.
Name = int | str


class SlotPicker:
    """The GPU slots by name. Only `refresh` asks NVML, so `pick` may run on a loop."""

    def __init__(self, slots: Iterable[Slot]) -> None:
        self.slots: dict[Name, Slot] = {}
        self._devices: dict[Name, Device] = {}
        for slot in slots:
            if device := slot.device:
                gpu = device.uuid if slot.by_uuid else device.index
                name = gpu if slot.workers_per_gpu == 1 else f"{gpu}-{slot.index}"
                self.slots[name], self._devices[name] = slot, device
        self.faults: dict[Device, Fault] = {}
        self._occupancy: dict[Device, Occupancy] = {}
        self.refresh()

    def refresh(self) -> None:
        """Read which GPUs are faulty, and how full each is."""
        if devices := set(self._devices.values()):
            self.faults = find_faults(devices)
            self._occupancy = read_occupancy(devices)

    def free(self, taken: Collection[Name]) -> list[Name]:
        """The slots that are neither ``taken`` nor on a faulty GPU."""
        return [
            name
            for name, device in self._devices.items()
            if name not in taken and device not in self.faults
        ]

    def pick(self, taken: Collection[Name]) -> Name | None:
        """The free slot on the least claimed GPU and, of equals, on the freest."""
        if not (free := self.free(taken)):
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
