"""Turning a whole value into a spilled one, whose frames are still on the device."""

from __future__ import annotations

from collections.abc import Iterable

from dask.typing import Key

from dask_gpusetup.hardware.cuda import copies
from dask_gpusetup.spill import stays
from dask_gpusetup.spill.array_interface import Span
from dask_gpusetup.spill.containers import container_of
from dask_gpusetup.spill.device_tier import DeviceTier, StoredValue
from dask_gpusetup.spill.spilled_value import SpilledValue
from dask_gpusetup.spill.stays import Stay
from dask_gpusetup.spill.survey import Survey


class Busy(Exception):
    """A task has the value, or it was read or deleted meanwhile."""


def take_apart(tier: DeviceTier, key: Key) -> None:
    """Take apart what can move of a value, and note why the rest cannot.

    Values that share objects, as a model and its optimizer may under two keys, are
    taken apart together, and return together. Call this without the tier's lock. If it
    raises, nothing has changed.
    """
    with tier.lock:
        entry = tier.entries.get(key)
        if entry is None or tier.schedule.in_use(key):
            raise Busy
        if entry.spilled is not None:
            tier.let_go(entry)
            return
    group = _with_sharers(tier, key)
    try:
        group.take_apart()
    finally:
        group.close()


def _with_sharers(tier: DeviceTier, key: Key) -> _Group:
    """Return ``key`` with the stored values that hold its objects, if any do."""
    group = _Group(tier, [key])
    held = group.survey.held
    while group.survey.held and (more := group.neighbours()):
        keys = [*group.entries, *more]
        del group  # its references would count as other code's
        group = _Group(tier, keys)
    if len(group.entries) > 1 and held <= group.survey.held:
        del group
        group = _Group(tier, [key])
    return group


class _Group:
    """Whole values, with what was known of them when they were surveyed."""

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

    def neighbours(self) -> set[Key]:
        """The other whole values that use the memory of what is held."""
        with self._tier.lock:
            staying = self.survey.staying().keys() & self._held.keys()
            keys = {key for span in staying for key in self._held[span].keys}
        return keys - self.entries.keys()

    def take_apart(self) -> None:
        tier, survey = self._tier, self.survey
        with tier.lock:
            if any(allocation.is_captured() for allocation in self._held.values()):
                self._stay(dict.fromkeys(self._held, stays.CAPTURED))
                return
            if not survey.leaves():
                self._stay(survey.staying())
                return
            written = {
                fence
                for key, entry in self.entries.items()
                for fence in tier.written(key, entry).values()
            }
        with copies.beside_tasks:
            spilled = SpilledValue(survey, written, tier.ledger, tier.host, tier.lock)
        with tier.lock:
            if not self._is_current():
                spilled.discard()
                raise Busy
            for allocation in self._held.values():
                tier.ledger.note_stay(allocation, None)
            for position, (key, entry) in enumerate(self.entries.items()):
                tier.drop_spilled(entry)
                spilled.positions[key] = position
                entry.spilled, entry.value = spilled, None
                tier.let_go(entry)
            self._note(survey.staying())
        if survey.is_cyclic():
            for item in survey.containers():
                container = container_of(item)
                assert container is not None
                container.clear(item)

    def close(self) -> None:
        """Drop the originals, but none here whose end may wait for the GPU."""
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
