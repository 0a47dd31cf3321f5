"""Host-wide claims, by which workers that know nothing of each other spread out.

Each device has a lock file. Its first `_WHOLE` bytes stand for the device, and slot
*i* of *n* locks that part of them, so launches with different *n* cannot overcommit
it. Slots past the *n*-th are for workers that share a full device.
"""

from __future__ import annotations

import itertools
import os
import random
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import dask

from dask_gpusetup.errors import SetupError
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.hardware.lock_file import LockFile, locks_on_host, share_directory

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
        with _explained(self._file.path.parent):
            while True:
                (listed,) = _listed_spans([self._file.path])
                others = listed - {self._opening.span}
                opening = _first_opening(self._file, others, slots)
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
) -> Claim:
    """Take one of ``slots`` slots on the least claimed device; the first, of equals.

    The device with the UUID ``preferred`` comes before all, if it has a free slot.
    If every device is full, the claim says that it `overcommits`.
    """
    if directory == Path(_DEFAULT_DIRECTORY):
        share_directory(directory)  # A job's script may have made it under a umask.
    pause = 0.01
    # No mutex is needed, which a stopped process could hold for ever: rivals that
    # choose one device try for the same slot, and the losers look again.
    while True:
        with _explained(directory), ExitStack() as stack:
            files: list[LockFile] = []
            stack.callback(_close_all, files)
            files.extend(_lock_file(directory, device) for device in devices)
            listed = _listed_spans(file.path for file in files)
            openings = [
                _first_opening(file, spans, slots)
                for file, spans in zip(files, listed, strict=True)
            ]
            best = _best(devices, openings, preferred)
            if not files[best].try_lock(openings[best].span):
                continue
            if _is_alone(files[best], openings[best].span):
                return Claim(devices[best], slots, files.pop(best), openings[best])
        # Rivals with a file each may both have let go, so they come back apart.
        pause = min(2 * pause, 1)
        time.sleep(random.SystemRandom().uniform(0, pause))


def _best(
    devices: Sequence[Device], openings: Sequence[_Opening], preferred: str | None
) -> int:
    for position, device in enumerate(devices):
        if device.uuid == preferred and not openings[position].overcommits:
            return position
    return min(range(len(devices)), key=lambda position: openings[position][:2])


def _is_alone(file: LockFile, span: range) -> bool:
    """Whether nobody has locked ``span`` in another file of the same path.

    Every claimant locks before it looks, so of two rivals at least one sees the other.
    """
    listed = locks_on_host([file.path])[file.path]
    holders = {lock.file for lock in listed if _overlap(lock.span, span)}
    return len(holders) <= 1 and file.is_current()


def _listed_spans(paths: Iterable[Path]) -> list[set[range]]:
    return [{lock.span for lock in locks} for locks in locks_on_host(paths).values()]


def _overlap(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop


def _close_all(files: list[LockFile]) -> None:
    for file in files:
        file.close()


def claimed_shares(device: Device, directory: Path) -> list[float]:
    """The part of ``device`` that each of its present claimants holds."""
    return shares_by_device([device], directory)[device]


def shares_by_device(
    devices: Iterable[Device], directory: Path
) -> dict[Device, list[float]]:
    """`claimed_shares` for several devices, at the cost of one. Nothing is created."""
    paths = {device: directory / _file_name(device) for device in devices}
    shares = {}
    with _explained(directory):
        for device, spans in zip(paths, _listed_spans(paths.values()), strict=True):
            if paths[device].exists():
                with closing(_lock_file(directory, device)) as file:
                    spans.update(file.locked_by_others())
            shares[device] = [len(span) / _WHOLE for span in spans]
    return shares


def _file_name(device: Device) -> str:
    return device.uuid.replace("/", "-") + ".lock"


def _lock_file(directory: Path, device: Device) -> LockFile:
    return LockFile(directory, _file_name(device))


def _first_opening(file: LockFile, listed: set[range], slots: int) -> _Opening:
    held = listed.union(file.locked_by_others())
    claimed = sum(map(len, held))
    # For a moment in `Claim.divide`, one holder has two slots, which may touch.
    if any(len(span) > 2 * _WHOLE for span in held):
        raise OSError(f"another program has locked {file.path}")
    width = _WHOLE // slots
    for index in itertools.count():
        layer, place = divmod(index, slots)
        start = layer * _WHOLE + place * width
        span = range(start, start + width)
        if not any(_overlap(span, other) for other in held):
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
