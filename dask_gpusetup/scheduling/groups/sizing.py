"""Compute how many workers each group should have, from counts of tasks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from dask_gpusetup.scheduling.plugin.messages import TaskCount


class GroupState(NamedTuple):
    """A group as it is now, in workers."""

    least: int
    most: int
    has_gpu: bool = False
    #: How many resources its workers advertise. The group with fewer gets tasks first.
    resources: int = 0
    running: int = 0
    busy: int = 0
    #: How many GPUs a worker takes. The group with fewer gets tasks first.
    gpus: int = 1
    #: The GPUs that it and other groups use alternately, and how many workers fit.
    turns_on: frozenset[str] = frozenset()
    slots: int = 0


def targets(tasks: Sequence[TaskCount], groups: Sequence[GroupState]) -> list[int]:
    """Share the tasks out, each to one group, and return what each group then needs."""
    loads = [0.0] * len(groups)
    floors = [group.least for group in groups]
    order = sorted(range(len(groups)), key=lambda i: _preference(groups[i]))
    # Tasks with the least choice go first, so that others do not take their place.
    for capacity, number, stuck, has_cpu_worker in sorted(
        tasks, key=lambda row: sum(map(bool, row.capacity))
    ):
        able = [i for i in order if capacity[i] and groups[i].most]
        spare_gpus = has_cpu_worker or any(not groups[i].has_gpu for i in able)
        # First to the workers that are there anyway, and only then to new ones.
        rooms = [
            (i, max(groups[i].least, min(groups[i].busy, groups[i].most))) for i in able
        ]
        growing = [i for i in able if not (spare_gpus and groups[i].has_gpu)]
        rooms += [(i, groups[i].most) for i in _one_for_each_gpu(growing, groups)]
        left = float(number)
        for i, room in rooms:
            taken = min(left, (room - loads[i]) * capacity[i])
            if taken > 1e-9:
                loads[i] += taken / capacity[i]
                left -= taken
                if stuck and groups[i].running:
                    # No present worker can run these, but the next one's GPU may
                    # differ.
                    floors[i] = max(floors[i], groups[i].running + 1)
    return [
        min(group.most, max(floor, math.ceil(load - 1e-9)))
        for group, floor, load in zip(groups, floors, loads, strict=True)
    ]


def _preference(group: GroupState) -> tuple[int, ...]:
    # Of groups that take turns, the one that has the GPUs keeps them.
    has_turn = bool(group.turns_on and group.running)
    return group.has_gpu, not has_turn, group.gpus, group.resources


def _one_for_each_gpu(able: Sequence[int], groups: Sequence[GroupState]) -> list[int]:
    """Leave out groups that could grow only by taking an earlier one's GPUs."""
    kept, filled = [], set[str]()
    for i in able:
        group = groups[i]
        if not (group.turns_on and group.turns_on <= filled):
            kept.append(i)
            filled |= group.turns_on if group.most >= group.slots else set()
    return kept
