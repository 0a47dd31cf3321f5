"""CUDA's rules for reading ``CUDA_VISIBLE_DEVICES``."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dask_gpusetup.hardware.device import Card, Device, Host

_LEADING_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")


class Selection(NamedTuple):
    devices: list[Device]
    #: A message for each entry that CUDA drops or misreads.
    problems: list[str]


class _BadEntry(Exception):
    pass


def names_uuid(entry: str) -> bool:
    return entry.lstrip().startswith(("GPU-", "MIG-"))


def select(
    text: str, host: Host, cuda_order: Callable[[], Sequence[Card]]
) -> Selection:
    """The devices that ``text`` makes visible.

    ``cuda_order`` lists the cards as indices count them. It may be slow, and is
    called only for a list of indices. A card in MIG mode stands for its instances.
    """
    entries = [entry.strip() for entry in text.split(",")]
    if not entries[-1]:
        entries.pop()
    devices: list[Device] = []
    problems = []
    for position, entry in enumerate(entries):
        try:
            if names_uuid(entry) != names_uuid(entries[0]):
                raise _BadEntry("is not of the same kind as the first entry")
            if names_uuid(entry):
                found = _by_uuid(entry, host)
            else:
                index = _leading_index(entry)
                found = _by_index(index, cuda_order())
                if not _LEADING_INTEGER.fullmatch(entry):
                    problems.append(f"{entry!r} is read as {index}")
        except _BadEntry as bad:
            dropped = ",".join(entries[position:])
            problems.append(f"{entry!r} {bad}, so CUDA drops {dropped!r}")
            break
        if any(device in devices for device in found):
            return Selection([], [f"{entry!r} is a repeat, so CUDA drops every entry"])
        devices += found
    return Selection(devices, problems)


def _leading_index(entry: str) -> int:
    if not (digits := _LEADING_INTEGER.match(entry)):
        raise _BadEntry("is neither an index nor a UUID")
    return int(digits[0])


def _by_index(index: int, cards: Sequence[Card]) -> Sequence[Device]:
    if not 0 <= index < len(cards):
        raise _BadEntry(f"is not one of this host's {len(cards)} GPUs")
    return cards[index].devices


def _by_uuid(entry: str, host: Host) -> Sequence[Device]:
    known: dict[str, Sequence[Device]] = {d.uuid: (d,) for d in host.devices}
    for card in host.cards:
        known[card.uuid] = card.devices
        entry = card.legacy_mig_names.get(entry, entry)
    matches = [uuid for uuid in known if uuid.lower().startswith(entry.lower())]
    if not matches:
        raise _BadEntry("matches no GPU of this host")
    if len(matches) > 1:
        raise _BadEntry(f"matches {len(matches)} GPUs")
    return known[matches[0]]
