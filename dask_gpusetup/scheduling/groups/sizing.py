"""How many workers each group should have. Pure, so that it can be tested alone."""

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
    #: How many resources its workers advertise: the plainer group is asked first.
    resources: int = 0
    running: int = 0
    busy: int = 0


def targets(tasks: Sequence[TaskCount], groups: Sequence[GroupState]) -> list[int]:
    """Share the tasks out, each to one group, and return what each group then needs."""
    loads = [0.0] * len(groups)
    floors = [group.least for group in groups]
    order = sorted(
        range(len(groups)), key=lambda i: (groups[i].has_gpu, groups[i].resources)
    )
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
        rooms += [
            (i, groups[i].most) for i in able if not (spare_gpus and groups[i].has_gpu)
        ]
        left = float(number)
        for i, room in rooms:
            taken = min(left, (room - loads[i]) * capacity[i])
            if taken > 1e-9:
                loads[i] += taken / capacity[i]
                left -= taken
                if stuck and groups[i].running:
                    # Its workers differ, and none so far will do. The next one may.
                    floors[i] = max(floors[i], groups[i].running + 1)
    return [
        min(group.most, max(floor, math.ceil(load - 1e-9)))
        for group, floor, load in zip(groups, floors, loads, strict=True)
    ]
