"""Host-wide claims, by which workers that know nothing of each other spread out.

No mutex is needed, which a stopped process could hold for ever. Nobody waits while it
holds a lock: rivals try for the same bytes, and the losers let go and look again.
"""

from __future__ import annotations

import itertools
import os
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

import dask

from dask_gpusetup.hardware import claim_files
from dask_gpusetup.hardware.claim_files import IN_SET, TENTATIVE, WHOLE, is_of_set
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.hardware.lock_file import LockFile, share_directory

# How long a rival may take over the GPUs of its set before they count as claimed.
_PATIENCE_SECONDS = 5
# Not $TMPDIR, which differs between the jobs that must meet here.
_DEFAULT_DIRECTORY = "/tmp/dask-gpusetup-claims"


def claims_directory() -> Path:
    # A nanny's config can hide the variables that it sets for its worker.
    configured = dask.config.get("gpusetup.claims-directory", None) or os.environ.get(
        "DASK_GPUSETUP__CLAIMS_DIRECTORY"
    )
    return Path(str(configured or _DEFAULT_DIRECTORY)).expanduser().absolute()


class _Opening(NamedTuple):
    """The first free slot of a device. The best one sorts first."""

    overcommits: bool
    claimed: int
    slot: int
    span: range


class Claim:
    """A held slot. It lasts until `release`, or until the process ends."""

    def __init__(
        self, device: Device, slots: int, file: LockFile, opening: _Opening
    ) -> None:
        self.device = device
        self._slots = slots
        self._file = file
        self._opening = opening

    @property
    def index(self) -> int:
        return self._opening.slot

    @property
    def overcommits(self) -> bool:
        return self._opening.overcommits

    def divide(self, slots: int) -> None:
        """Hold one of ``slots`` slots instead. The device never looks unclaimed."""
        if slots == self._slots:
            return
        with claim_files.explained(self._file.path.parent):
            while True:
                (listed,) = claim_files.listed_spans([self._file.path])
                held = claim_files.with_listed(
                    self._file, listed - {self._opening.span}
                )
                opening = _first_opening(held, slots)
                if self._file.try_lock(opening.span):
                    break
            self._file.unlock_all_but(opening.span)
        self._slots, self._opening = slots, opening

    def refresh(self) -> None:
        """Keep the lock file alive. If it has been deleted, move to a new one."""
        if self._file.is_current():
            self._file.touch()
            return
        # Until that works, the claim on the deleted file counts.
        with suppress(OSError), ExitStack() as stack:
            path = self._file.path
            renewed = stack.enter_context(closing(LockFile(path.parent, path.name)))
            if renewed.try_lock(self._opening.span):
                stack.pop_all()
                self._file.close()
                self._file = renewed

    def release(self) -> None:
        self._file.close()


def claim(
    devices: Sequence[Device],
    slots: int,
    directory: Path,
    preferred: str | None = None,
    *,
    may_share: bool = True,
    pack: bool = False,
) -> Claim | None:
    """Take one of ``slots`` slots on the least claimed device; the first, of equals.

    The device with the UUID ``preferred`` comes before all, if it has a free slot.
    With ``pack``, the most claimed device that has one comes next.

    If every device is full, the claim says that it `overcommits`. There is none if it
    may not share, or if every device is in another worker's set.
    """

    def rank(device: Device) -> tuple[object, ...]:
        overcommits, claimed = openings[device][:2]
        if overcommits:
            return True, claimed
        return False, device.uuid != preferred, -claimed if pack else claimed

    for is_patient in _attempts(directory):
        with claim_files.opened(directory, devices) as files:
            held = claim_files.held_spans(files)
            openings = {
                device: _first_opening(spans, slots)
                for device, spans in held.items()
                if not any(map(is_of_set, spans))
            }
            best = min(openings, key=rank, default=None)
            is_full = best is None or openings[best].overcommits
            if is_full and is_patient and any(TENTATIVE in s for s in held.values()):
                continue
            if best is None or (is_full and not may_share):
                break
            file, span = files[best], openings[best].span
            if file.try_lock(span) and claim_files.are_alone([file], span):
                return Claim(best, slots, files.pop(best), openings[best])
    return None


def claim_set(
    devices: Sequence[Device],
    choose: Callable[[list[Device]], Sequence[Device] | None],
    directory: Path,
) -> list[Claim]:
    """Take all the devices that ``choose`` picks among the unclaimed ones, or none."""
    for is_patient in _attempts(directory):
        with claim_files.opened(directory, devices) as files:
            held = claim_files.held_spans(files)
            if is_patient and any(TENTATIVE in spans for spans in held.values()):
                continue
            if not (chosen := choose([d for d in devices if not held[d]])):
                break
            # In one order for all, so that of two rivals one gets through.
            own = [files[device] for device in sorted(chosen, key=lambda d: d.uuid)]
            if (
                all(file.try_lock(TENTATIVE) for file in own)
                and claim_files.are_alone(own, TENTATIVE)
                and all(file.try_lock(IN_SET) for file in own)
            ):
                opening = _Opening(False, 0, 0, IN_SET)
                return [Claim(d, 1, files.pop(d), opening) for d in chosen]
    return []


def _attempts(directory: Path) -> Iterator[bool]:
    """Yield for each attempt whether a rival's unfinished set is worth waiting for."""
    if directory == Path(_DEFAULT_DIRECTORY):
        share_directory(directory)  # A job's script may have made it under a umask.
    start, pause = time.monotonic(), 0.001
    while True:
        yield time.monotonic() - start < _PATIENCE_SECONDS
        # Rivals may both have let go, so they come back apart.
        pause = min(2 * pause, 1)
        time.sleep(random.SystemRandom().uniform(0, pause))


def claimed_shares(device: Device, directory: Path) -> list[float]:
    """The part of ``device`` that each of its present claimants holds."""
    return shares_by_device([device], directory)[device]


def shares_by_device(
    devices: Iterable[Device], directory: Path
) -> dict[Device, list[float]]:
    """`claimed_shares` for several devices, at the cost of one. Nothing is created."""
    return {
        device: [1.0 if is_of_set(span) else len(span) / WHOLE for span in spans]
        for device, spans in claim_files.read_spans(devices, directory).items()
    }


def _first_opening(held: set[range], slots: int) -> _Opening:
    claimed = sum(map(len, held))
    width = WHOLE // slots
    for index in itertools.count():
        layer, place = divmod(index, slots)
        start = layer * WHOLE + place * width
        span = range(start, start + width)
        if not any(claim_files.overlap(span, other) for other in held):
            break
    return _Opening(layer > 0 or claimed + width > WHOLE, claimed, index, span)
