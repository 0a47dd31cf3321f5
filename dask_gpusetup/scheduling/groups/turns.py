"""Decide which workers give their GPUs up for another group's. No state, no clock.

A *slot* is the GPUs that one worker needs. A worker *gives way* by retiring. It has
*had its turn* once it has held its slot for a minimum time.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

#: The UUIDs of some GPUs.
GPUs = frozenset[str]


class Holder(NamedTuple):
    """A worker that has a slot."""

    job: str
    gpus: GPUs
    tasks: int = 0
    draining: bool = False
    #: Whether it has been there long enough to be interrupted.
    had_turn: bool = False
    #: Whether it has long been draining, while its tasks use neither CPU nor GPU.
    is_stuck: bool = False


class Contender(NamedTuple):
    """A group with GPUs on this host. The numbers count workers."""

    slots: Sequence[GPUs]
    holders: Sequence[Holder] = ()
    wanted: int = 0
    waiting: int = 0
    least: int = 0
    #: GPUs that have long looked free, but that the waiting workers do not get:
    #: something outside the groups holds them.
    out_of_reach: GPUs = frozenset()
    #: Since when none of the waiting workers has got a slot.
    since: float = 0


class Turn(NamedTuple):
    """What is decided for one group."""

    #: The jobs that are to go.
    yielding: set[str]
    #: The GPUs that its waiting workers can expect.
    expected: set[str]


def decide_turns(groups: Sequence[Contender]) -> list[Turn]:
    """Make room for the workers that wait, as far as that is fair.

    An idle worker that its group does not need always gives way. One that has had its
    turn gives way to a group without any GPU, and to a group that even then has no more
    GPUs than the worker's group keeps. No group goes below its minimum. The group with
    the fewest GPUs chooses first, and of equals the one that has waited longest.
    """
    turns = [Turn(set(), set()) for _ in groups]
    ranks = [(len(_gpus(group.holders)), group.since) for group in groups]
    for i in sorted(range(len(groups)), key=ranks.__getitem__):
        group = groups[i]
        missing = min(group.waiting, group.wanted - len(group.holders))
        room = Counter(group.slots) - Counter(h.gpus for h in group.holders)
        while missing > 0 and not turns[i].yielding:
            options = {
                slot: cost
                for slot in room
                if (cost := _cost(slot, i, groups, turns)) is not None
            }
            if not options:
                break
            slot = min(options, key=options.__getitem__)
            for j, other in enumerate(groups):
                if j != i:
                    turns[j].yielding.update(
                        h.job for h in other.holders if h.gpus & slot
                    )
            turns[i].expected.update(slot)
            missing -= room[slot]
    return turns


def can_come(i: int, groups: Sequence[Contender]) -> bool:
    """Return whether group ``i`` gets a slot once all others have had their turn."""
    later = [
        group._replace(holders=[h._replace(had_turn=True) for h in group.holders])
        for group in groups
    ]
    turns = [Turn(set(), set()) for _ in groups]
    kept = _gpus(h for group in groups for h in group.holders if h.is_stuck)
    slots = (slot for slot in groups[i].slots if slot.isdisjoint(kept))
    return any(_cost(slot, i, later, turns) is not None for slot in slots)


def _cost(
    slot: GPUs, i: int, groups: Sequence[Contender], turns: Sequence[Turn]
) -> tuple[int, ...] | None:
    """Return what it takes to clear a slot for group ``i``, or None if it may not."""
    group = groups[i]
    promised = (gpu for turn in turns for gpu in turn.expected)
    own_elsewhere = _gpus(h for h in group.holders if h.gpus != slot)
    if not slot.isdisjoint([*promised, *own_elsewhere, *group.out_of_reach]):
        return None
    has = _gpus(group.holders) | turns[i].expected
    leaving: list[Holder] = []
    for j, other in enumerate(groups):
        left = [h for h in other.holders if h.job not in turns[j].yielding]
        going = [h for h in left if h.gpus & slot]
        if j == i or not going:
            continue
        staying = [h for h in left if h not in going]
        is_needless = len(staying) >= other.wanted and not any(h.tasks for h in going)
        is_fair = not has or len(_gpus(staying)) >= len(has | slot)
        is_due = is_fair and any(h.had_turn for h in going)
        if len(staying) < other.least or not (is_needless or is_due):
            return None
        leaving += going
    # Keep to an earlier choice, whose workers have given their tasks back already.
    interrupted = sum(h.tasks > 0 and not h.draining for h in leaving)
    return interrupted, len(leaving), sum(h.tasks for h in leaving)


def _gpus(holders: Iterable[Holder]) -> set[str]:
    return {gpu for holder in holders for gpu in holder.gpus}
