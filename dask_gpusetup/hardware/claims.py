"""Host-wide claims, by which workers that know nothing of each other spread out.

Each device has a lock file. Its first `_WHOLE` bytes stand for the device, and slot
*i* of *n* locks that part of them, so launches with different *n* cannot overcommit
it. Slots past the *n*-th are for workers that share a full device.
"""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import dask

from dask_gpusetup.errors import SetupError, logger
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.hardware.lock_file import LockFile, deleted_while_locked

# Workers of different releases meet in these files, so this number never changes.
_WHOLE = 720720 * 1024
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
        self.index = opening.slot
        self.overcommits = opening.overcommits
        self._slots = slots
        self._file = file
        self._lost = False

    def divide(self, slots: int) -> None:
        """Hold one of ``slots`` slots instead. The device never looks unclaimed."""
        if slots == self._slots:
            return
        with _explained(self._file.path.parent):
            opening = _first_opening(self._file, slots)
            while not self._file.try_lock(opening.span):
                opening = _first_opening(self._file, slots)
            self._file.unlock_all_but(opening.span)
        self.index, self.overcommits = opening.slot, opening.overcommits
        self._slots = slots

    def refresh(self) -> None:
        """Keep the lock file alive, and claim again if it has been deleted."""
        if self._file.is_current():
            self._file.touch()
            return
        try:
            renewed = claim([self.device], self._slots, self._file.path.parent, 0)
        except SetupError as error:
            if not self._lost:
                logger.warning("The claim on %s has lapsed: %s", self.device, error)
            self._lost = True
        else:
            self._file.close()
            self._file, self._lost = renewed._file, False

    def release(self) -> None:
        self._file.close()


def claim(
    devices: Sequence[Device],
    slots: int,
    directory: Path,
    patience: float = 5,
) -> Claim:
    """Take one of ``slots`` slots on the least claimed device; the first, of equals.

    If every device is full, the claim says that it `overcommits`. Holders whose files
    have been deleted are given ``patience`` seconds to renew their claims first.
    """
    deadline = time.monotonic() + patience
    # No mutex is needed, which a stopped process could hold for ever: rivals that
    # choose one device try for the same slot, and the losers look again.
    while True:
        with _explained(directory), ExitStack() as stack:
            files: list[LockFile] = []
            stack.callback(_close_all, files)
            files.extend(_lock_file(directory, device) for device in devices)
            if time.monotonic() < deadline and deleted_while_locked(files):
                time.sleep(0.05)
                continue
            openings = [_first_opening(file, slots) for file in files]
            best = min(range(len(devices)), key=lambda i: openings[i][:2])
            if files[best].try_lock(openings[best].span) and files[best].is_current():
                return Claim(devices[best], slots, files.pop(best), openings[best])


def _close_all(files: list[LockFile]) -> None:
    for file in files:
        file.close()


def claimed_shares(device: Device, directory: Path) -> list[float]:
    """The part of ``device`` that each of its present claimants holds."""
    if not (directory / _file_name(device)).exists():
        return []
    with _explained(directory), closing(_lock_file(directory, device)) as file:
        return [len(span) / _WHOLE for span in file.locked_by_others()]


def _file_name(device: Device) -> str:
    return device.uuid.replace("/", "-") + ".lock"


def _lock_file(directory: Path, device: Device) -> LockFile:
    return LockFile(directory, _file_name(device))


def _first_opening(file: LockFile, slots: int) -> _Opening:
    held = file.locked_by_others()
    claimed = sum(map(len, held))
    # For a moment in `Claim.divide`, one holder has two slots, which may touch.
    if any(len(span) > 2 * _WHOLE for span in held):
        raise OSError(f"another program has locked {file.path}")
    width = _WHOLE // slots
    for index in itertools.count():
        layer, place = divmod(index, slots)
        start = layer * _WHOLE + place * width
        span = range(start, start + width)
        if all(span.stop <= other.start or other.stop <= start for other in held):
            break
    return _Opening(layer > 0 or claimed + width > _WHOLE, claimed, index, span)


@contextmanager
def _explained(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(
            f"GPUs cannot be claimed in {str(directory)!r} ({error})",
            "Remove what is in the way, or set gpusetup.claims-directory to a local "
            "directory, not a link, that all workers of this host can write to",
        ) from None
