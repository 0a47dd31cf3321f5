"""Host-wide claims, by which workers that know nothing of each other spread out.

A *claim* is a lock on a byte range of a GPU's lock file. It stands for a *slot*, one
worker's share of that GPU. A worker with several GPUs, a *set*, claims each whole.

There is no mutex, since a stopped process could hold one for ever. Nobody waits while
holding a lock: rivals try for the same bytes, and the losers let go and look again.
"""

from __future__ import annotations

import itertools
import os
import random
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

import dask

from dask_gpusetup.errors import SetupError
from dask_gpusetup.hardware import claim_files
from dask_gpusetup.hardware.claim_files import IN_SET, TENTATIVE, WHOLE, is_of_set
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.hardware.grants import stated_portion
from dask_gpusetup.hardware.lock_file import LockFile, share_directory

# How long to wait for a rival that has locked only some GPUs of its set. After that
# those count as claimed.
_PATIENCE_SECONDS = 5
# Not $TMPDIR, which differs between the jobs that must meet here.
_DEFAULT_DIRECTORY = "/tmp/dask-gpusetup-claims"


def claims_directory() -> Path:
    # Read the variable too: a worker inherits its nanny's config, which can hide it.
    configured = dask.config.get("gpusetup.claims-directory", None) or os.environ.get(
        "DASK_GPUSETUP__CLAIMS_DIRECTORY"
    )
    directory = Path(str(configured or _DEFAULT_DIRECTORY)).expanduser().absolute()
    with suppress(SetupError):  # a worker with a GPU is told of a bad value
        # A Pod with a fraction of a GPU divides only that, so it ignores other Pods.
        if stated_portion(os.environ) < 1:
            return directory / f"pod-{socket.gethostname()}"
    return directory


class Load(NamedTuple):
    """How much of a device other workers have claimed."""

    #: In all, where 1 is the whole device.
    claimed: float
    #: Whether one more slot of the size that is wanted would overcommit it.
    is_full: bool
    #: Whether it belongs to a worker with several GPUs, which shares none.
    is_in_set: bool


class _Opening(NamedTuple):
    """The first free slot of a device."""

    overcommits: bool
    slot: int
    span: range


class Claim:
    """A held slot. It lasts until `release`, or until the process ends.

    A launcher can pickle it for a process that it is starting. It then lasts until both
    have let go, so neither a worker's restart nor its launcher's death opens a gap.
    """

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
        if slots == self._slots and not self.overcommits:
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

    def renew(self) -> bool:
        """Lock the original slot again, and no other. Return False if that fails.

        A launcher shares the lock with its worker, which may have divided or revoked
        it.
        """
        span = self._opening.span
        if is_held := self._file.is_current() and self._file.try_lock(span):
            self._file.unlock_all_but(span)
        return is_held

    def release(self) -> None:
        self._file.close()

    def revoke(self) -> None:
        """Release the claim in both processes that share it: launcher and worker."""
        self._file.unlock_all_but(range(0))
        self.release()


def claim(
    devices: Sequence[Device],
    slots: int,
    directory: Path,
    choose: Callable[[dict[Device, Load]], Sequence[Device]],
) -> list[Claim]:
    """Claim all that ``choose`` returns, or nothing. It is asked again after a race.

    Of one device, this takes one of ``slots`` slots, and `Claim.overcommits` says if it
    was full. Several devices are taken whole.
    """
    for is_patient in _attempts(directory):
        with claim_files.opened(directory, devices) as files:
            held = claim_files.held_spans(files)
            loads = {device: _load(spans, slots) for device, spans in held.items()}
            chosen = choose(loads)
            is_content = len(chosen) == 1 and not loads[chosen[0]].is_full
            may_improve = any(TENTATIVE in spans for spans in held.values())
            if is_patient and may_improve and not is_content:
                continue
            if not chosen:
                break
            # Every process locks in UUID order, so that one of two rivals succeeds.
            own = [files[device] for device in sorted(chosen, key=lambda d: d.uuid)]
            if len(chosen) == 1:
                opening = _first_opening(held[chosen[0]], slots)
                first = opening.span
            else:
                opening, first = _Opening(False, 0, IN_SET), TENTATIVE
            if (
                all(file.try_lock(first) for file in own)
                and claim_files.are_alone(own, first)
                and all(file.try_lock(opening.span) for file in own)
            ):
                return [Claim(d, slots, files.pop(d), opening) for d in chosen]
    return []


def read_loads(devices: Iterable[Device], slots: int) -> dict[Device, Load]:
    """What `claim` would find now. Nothing is created."""
    found = claim_files.read_spans(devices, claims_directory())
    return {device: _load(spans, slots) for device, spans in found.items()}


def _load(held: set[range], slots: int) -> Load:
    # Rounded, since a slot is a whole number of bytes.
    claimed = round(sum(map(len, held)) / WHOLE, 5)
    is_full = _first_opening(held, slots).overcommits
    return Load(claimed, is_full, any(map(is_of_set, held)))


def _attempts(directory: Path) -> Iterator[bool]:
    """Yield for each attempt whether a rival's unfinished set is worth waiting for."""
    if directory == Path(_DEFAULT_DIRECTORY):
        share_directory(directory)  # A job's script may have made it under a umask.
    start, pause = time.monotonic(), 0.001
    while True:
        yield time.monotonic() - start < _PATIENCE_SECONDS
        # Rivals may both have let go. A random pause keeps them from colliding again.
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
    return _Opening(layer > 0 or claimed + width > WHOLE, index, span)
