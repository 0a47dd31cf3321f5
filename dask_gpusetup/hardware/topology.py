"""How well a host's GPUs are connected, and which of them belong together.

An *island* is GPUs that NVLink joins. A *set* is the GPUs that one worker gets.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from dask_gpusetup.hardware.device import Device

DeviceSet = tuple[Device, ...]
#: Two devices' UUIDs.
Pair = frozenset[str]

# Weights in a pair's score: an NVLink counts most, then equal models, then PCIe.
_NVLINK, _SAME_MODEL, _PCIE_STEP = 200, 70, 10


@dataclass(frozen=True)
class Topology:
    """The connections among ``devices``. A pair that is not listed has none known."""

    devices: Sequence[Device]
    #: How many NVLinks join a pair, directly or through a switch.
    nvlinks: Mapping[Pair, int] = field(default_factory=dict)
    #: How near a pair is on PCIe: from 1, across CPU sockets, to 6, on one board.
    nearness: Mapping[Pair, int] = field(default_factory=dict)

    @cached_property
    def islands(self) -> list[DeviceSet]:
        """The groups that NVLinks join, in PCI order. A GPU without any is its own."""
        found: list[DeviceSet] = []
        left = _in_pci_order(self.devices)
        while left:
            island = [left.pop(0)]
            for member in island:
                island += [d for d in left if self.nvlinks.get(_pair(member, d))]
                left = [device for device in left if device not in island]
            found.append(tuple(_in_pci_order(island)))
        return found

    def partition(self, size: int) -> list[DeviceSet]:
        """Divide the devices into the best-connected sets. Some may be left over.

        A GPU whose island could hold a whole set is never put with a GPU outside it.
        The sets are in PCI order, and the GPUs of each in that of `devices`.
        """
        pools = self._pools(size, self.devices)
        sets = [s for pool in pools for s in self._divide(pool, size)]
        return sorted(sets, key=lambda members: min(d.index for d in members))

    def room(self, size: int, free: Collection[Device]) -> int:
        """How many sets the ``free`` devices make."""
        return sum(len(pool) // size for pool in self._pools(size, free))

    def best_set(
        self,
        size: int,
        free: Collection[Device],
        rank: Callable[[Device], tuple[int, ...]] = lambda device: (0,),
    ) -> DeviceSet | None:
        """The set of ``free`` devices that the next worker should have, if any.

        ``rank`` gives a less used GPU a lower tuple. All but the tuple's last number
        outweigh connections. Of equal sets, one in the island with the fewest free GPUs
        is chosen, which keeps the other islands whole for larger sets.
        """
        for worst in sorted({rank(device)[:-1] for device in free}):
            usable = [device for device in free if rank(device)[:-1] <= worst]
            ranked = [
                (
                    -sum(self.nvlinks.get(_pair(*p), 0) for p in _pairs(members)),
                    len({device.name for device in members}),
                    max(map(rank, members)),
                    len(pool),
                    -sum(self._score(*pair) for pair in _pairs(members)),
                    min(device.index for device in members),
                    members,
                )
                for pool in self._pools(size, usable)
                for members in self._divide(pool, size)
            ]
            if ranked:
                return min(ranked, key=lambda entry: entry[:-1])[-1]
        return None

    def _pools(self, size: int, free: Collection[Device]) -> list[list[Device]]:
        """The free GPUs of each island that can hold a set, then one list of others."""
        islands = self.islands
        rest = (d for island in islands if len(island) < size for d in island)
        pools = [*(i for i in islands if len(i) >= size), _in_pci_order(rest)]
        uuids = {device.uuid for device in free}
        return [[d for d in pool if d.uuid in uuids] for pool in pools]

    def _divide(self, pool: Sequence[Device], size: int) -> list[DeviceSet]:
        scores = [[0 if a is b else self._score(a, b) for b in pool] for a in pool]
        return [
            tuple(sorted((pool[i] for i in members), key=self.devices.index))
            for members in best_groups(scores, size)
        ]

    def _score(self, one: Device, other: Device) -> int:
        pair = _pair(one, other)
        return (
            _NVLINK * self.nvlinks.get(pair, 0)
            + _SAME_MODEL * (one.name == other.name)
            + _PCIE_STEP * self.nearness.get(pair, 0)
        )


def best_groups(scores: Sequence[Sequence[int]], size: int) -> list[list[int]]:
    """As many groups of ``size`` as there can be, whose pairs score high in sum.

    Trying every partition would take years for 64 GPUs. So the best group is grown
    from each seed, and then members change places for as long as that gains.
    """
    left = list(range(len(scores)))
    groups = []
    while len(left) >= size:
        grown = (_grow(scores, seed, left, size) for seed in left)
        groups.append(max(grown, key=lambda each: each[0])[1])
        left = [member for member in left if member not in groups[-1]]

    def gain(group: list[int], goes: int, comes: int) -> int:
        stay = () if group is left else (m for m in group if m != goes)
        return sum(scores[comes][member] - scores[goes][member] for member in stay)

    has_gained = True
    while has_gained:
        has_gained = False
        for one, other in itertools.combinations([*groups, left], 2):
            for i, j in itertools.product(range(len(one)), range(len(other))):
                if gain(one, one[i], other[j]) + gain(other, other[j], one[i]) > 0:
                    one[i], other[j], has_gained = other[j], one[i], True
    return groups


def _grow(
    scores: Sequence[Sequence[int]], seed: int, among: Sequence[int], size: int
) -> tuple[int, list[int]]:
    total, group = 0, [seed]
    gains = {member: 0 for member in among if member != seed}
    while len(group) < size:
        row = scores[group[-1]]
        gains = {member: gain + row[member] for member, gain in gains.items()}
        group.append(max(gains, key=gains.__getitem__))
        total += gains.pop(group[-1])
    return total, group


def _pair(one: Device, other: Device) -> Pair:
    return frozenset((one.uuid, other.uuid))


def _pairs(devices: Iterable[Device]) -> Iterable[tuple[Device, Device]]:
    return itertools.combinations(devices, 2)


def _in_pci_order(devices: Iterable[Device]) -> list[Device]:
    return sorted(devices, key=lambda device: device.index)
