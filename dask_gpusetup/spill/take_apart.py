"""The first step of a spill: splitting a value into buffers, still on the device."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import closing

from dask.typing import Key

from dask_gpusetup.hardware.cuda import copies
from dask_gpusetup.spill import stays
from dask_gpusetup.spill.array_interface import Span
from dask_gpusetup.spill.containers import container_of
from dask_gpusetup.spill.device_tier import DeviceTier
from dask_gpusetup.spill.search import find
from dask_gpusetup.spill.spilled_value import SpilledValue
from dask_gpusetup.spill.stays import Stay
from dask_gpusetup.spill.stored_value import StoredValue
from dask_gpusetup.spill.survey import Survey


class Busy(Exception):
    """A task has the value, or it was read or deleted meanwhile."""


def take_apart(tier: DeviceTier, key: Key) -> None:
    """Take apart what can move of a value, and note why the rest cannot.

    An object that it shares with other values is split off, and spills when the last of
    them has been taken apart. If the value is itself inside other stored values, they
    are taken apart together, and return together. Call this without the tier's lock.
    """
    with tier.lock:
        entry = tier.entries.get(key)
        if entry is None or tier.schedule.in_use(key):
            raise Busy
        if entry.spilled is not None:
            tier.let_go(entry)
            return
    with closing(_Group(tier, [key])) as group:
        sharers = group.holders()
        if not sharers:
            group.take_apart()
            return
    for other in sharers:
        with closing(_Group(tier, [other])) as group:
            if group.survey.held and not group.survey.is_held[0]:
                group.take_apart()
    with closing(_with_sharers(tier, key)) as group:
        group.take_apart()


def _with_sharers(tier: DeviceTier, key: Key) -> _Group:
    """Return ``key`` with the stored values that hold it, unless others do too."""
    group = _Group(tier, [key])
    while more := group.holders():
        keys = [*group.entries, *more]
        del group  # its references would count as other code's
        group = _Group(tier, keys)
    if len(group.entries) > 1 and group.survey.is_held[0]:
        del group
        group = _Group(tier, [key])
    return group


class _Group:
    """Values that are taken apart together, with a `Survey` of what may move."""

    def __init__(self, tier: DeviceTier, keys: Iterable[Key]) -> None:
        self._tier = tier
        self.entries: dict[Key, StoredValue] = {}
        with tier.lock:
            for key in keys:
                entry = tier.entries.get(key)
                if not (entry and entry.is_whole) or tier.schedule.in_use(key):
                    raise Busy
                self.entries[key] = entry
            entries = self.entries.values()
            self._reads = [entry.reads for entry in entries]
            self._held = {a.span: a for entry in entries for a in entry.held}
            shared = {
                span
                for span, allocation in self._held.items()
                if allocation.frames or allocation.keys.keys() - self.entries.keys()
            }
            values = [entry.value for entry in entries]
        self.survey = Survey(values, shared)

    def holders(self) -> set[Key]:
        """The keys that may hold a value of this group: they use all of its memory."""
        found: set[Key] = set()
        with self._tier.lock:
            for entry, is_held in zip(
                self.entries.values(), self.survey.is_held, strict=True
            ):
                users = sorted((allocation.keys for allocation in entry.held), key=len)
                if is_held and users:
                    found |= {key for key in users[0] if all(key in u for u in users)}
        return found - self.entries.keys()

    def take_apart(self) -> None:
        tier, survey = self._tier, self.survey
        apart = survey.kept(apart=True)
        with tier.lock:
            if any(allocation.is_captured() for allocation in self._held.values()):
                self._stay(dict.fromkeys(self._held, stays.CAPTURED))
                return
            if not (survey.leaves() or apart):
                self._stay(survey.staying())
                return
            written = {
                fence
                for key, entry in self.entries.items()
                for fence in tier.written(key, entry).values()
            }
        spans = [tier.spans_of(find(item)) for item in apart]
        with copies.worker_context:
            spilled = SpilledValue(survey, written, tier.ledger, tier.host, tier.lock)
        with tier.lock:
            if not self._is_current():
                spilled.discard()
                raise Busy
            for allocation in self._held.values():
                tier.ledger.note_stay(allocation, None)
            ready = next(iter(self.entries.values())).ready
            for item, own in zip(apart, spans, strict=True):
                spilled.links.append(tier.link(item, own, ready))
            for position, (key, entry) in enumerate(self.entries.items()):
                tier.drop_spilled(entry)
                spilled.positions[key] = position
                entry.spilled, entry.value = spilled, None
                tier.let_go(entry)
            linked = {span for own in spans for span in own}
            staying = survey.staying()
            self._note({span: staying[span] for span in staying.keys() - linked})
        if survey.is_cyclic():
            for item in survey.containers():
                container = container_of(item)
                assert container is not None
                container.clear(item)

    def close(self) -> None:
        """Drop the original objects, in the background if that may wait for the GPU."""
        survey, is_gone = self.survey, not self._is_current()
        del self.survey
        if any(entry.spilled for entry in self.entries.values()):
            others = [item for kind, item in survey.leaves() if not kind.is_array]
            if others:
                self._tier.background.discard(others)
        elif is_gone:
            self._tier.background.discard(survey)

    def _is_current(self) -> bool:
        now = [self._tier.entries.get(key) for key in self.entries]
        if now != list(self.entries.values()):
            return False
        return self._reads == [entry.reads for entry in self.entries.values()]

    def _stay(self, reasons: dict[Span, Stay]) -> None:
        if not self._is_current():
            raise Busy
        self._note(reasons)
        if any(stay.may_end for stay in reasons.values()):
            self._tier.set_aside.update(self.entries)

    def _note(self, reasons: dict[Span, Stay]) -> None:
        for span, stay in reasons.items():
            if allocation := self._tier.ledger.allocations.get(span):
                self._tier.note_stay(allocation, stay)
