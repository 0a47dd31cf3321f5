"""Which GPUs a launcher's next worker gets, if each worker has several."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from dask_gpusetup.errors import logger
from dask_gpusetup.hardware import inventory
from dask_gpusetup.hardware.cuda.links import read_topology
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.launch.slot_picker import Name, SlotPicker, name_of
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.model.slot_request import (
    SlotRequest,
    candidates,
    make_slot,
    whole_gpus,
    without_faulty,
)


class SetPicker(SlotPicker):
    """Forms each set when it is needed, around the GPUs that others have claimed.

    ``slots`` are the sets of the host if it is empty. The environment is read at once.
    """

    _FIX = "Start fewer, lower gpus_per_worker, or pass when_full='cpu'."

    def __init__(self, slots: Sequence[Slot], request: SlotRequest) -> None:
        super().__init__(slots, request.when_full)
        self._request, self._size = request, request.gpus_per_worker
        self._by_uuid = slots[0].by_uuid
        found = candidates(request, inventory.read_host()).devices
        # Listing the slots has warned of faulty GPUs.
        self._visible = without_faulty(found, lambda warning: None)
        self._topology = read_topology(whole_gpus(request, self._visible))
        self.refresh()
        used = {device for slot in slots for device in slot.devices}
        if left := [device for device in self._visible if device not in used]:
            logger.warning(
                "In no set of %d GPUs, and so unused: %s. A set has whole GPUs, and "
                "does not leave an NVLink island that could hold it.",
                self._size,
                ", ".join(map(str, left)),
            )

    def _usable_slots(self) -> list[Slot]:
        """Reserve every set that is free, so that a rival launch takes none of them.

        The claimed ones follow, for workers that are to fail or to do without a GPU.
        """
        names = list(self._reserved)
        while self._free_count(names):
            name = name_of(self._reserve_best(names))
            if self._when_full == "share" and name not in self._reserved:
                break
            names.append(name)
        return [self.slots[name] for name in names]

    def devices(self) -> Sequence[Device]:
        return self._topology.devices

    def _unused_devices(self, taken: Collection[Name]) -> set[Device]:
        own = [self.slots[name] for name in list(taken) if name in self.slots]
        return set(self.devices()).difference(self._faults, *(s.devices for s in own))

    def _free_count(self, taken: Collection[Name]) -> int:
        return self._topology.room(self._size, self._unused_devices(taken))

    def _best(self, taken: Collection[Name], loads: dict[Device, float]) -> Slot:
        """The best unclaimed set. Failing that, one whose worker may be just ending."""

        def rank(device: Device) -> tuple[int, ...]:
            return loads[device] > 0, *self._occupancy[device].rank

        own = self._topology.best_set(self._size, self._unused_devices(taken), rank)
        assert own, "a set is asked for only if there is room for one"
        return make_slot(self._request, self._visible, own, 0, self._by_uuid)
