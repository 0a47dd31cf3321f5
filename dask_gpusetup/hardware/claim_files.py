"""The byte ranges of the lock files by which workers claim GPUs.

Each device has one file. Its first `WHOLE` bytes stand for the device. A *slot* is one
worker's share: slot *i* of *n* locks the *i*-th of *n* equal parts, so launches with
different *n* cannot overcommit the device. Slots past the *n*-th lie beyond `WHOLE`,
and are for workers that share a full device. A *span* is a locked range.

A *set* is the GPUs of a worker that has several. That worker locks a little less than
`WHOLE` on each. This overlaps every slot, and its length marks the GPU as not shared.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from dask_gpusetup.errors import SetupError
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.hardware.lock_file import LockFile, locks_on_host

# Workers of different releases meet in these files, so these numbers never change.
WHOLE = 720720 * 1024
#: Locked on each GPU of a set. No run of slots has this length, or `TENTATIVE`'s.
IN_SET = range(WHOLE - 1024)
#: Locked while the set's other GPUs are still to be locked. Its holder may yet let go.
TENTATIVE = range(WHOLE - 1025)


def file_name(device: Device) -> str:
    return device.uuid.replace("/", "-") + ".lock"


@contextmanager
def opened(
    directory: Path, devices: Iterable[Device]
) -> Iterator[dict[Device, LockFile]]:
    """The devices' files. Those left in the mapping are closed at the end."""
    files: dict[Device, LockFile] = {}
    with explained(directory):
        try:
            for device in devices:
                files[device] = LockFile(directory, file_name(device))
            yield files
        finally:
            for file in files.values():
                file.close()


def listed_spans(paths: Iterable[Path]) -> list[set[range]]:
    """Each path's spans in ``/proc/locks``, this process's own included.

    Several files may go by one path: a deleted one, or one in a job's private ``/tmp``.
    """
    return [{lock.span for lock in locks} for locks in locks_on_host(paths).values()]


def read_spans(devices: Iterable[Device], directory: Path) -> dict[Device, set[range]]:
    """What is held of each device. Nothing is created."""
    paths = {device: directory / file_name(device) for device in devices}
    with explained(directory):
        found = dict(zip(paths, listed_spans(paths.values()), strict=True))
        for device, path in paths.items():
            if path.exists():
                with closing(LockFile(directory, path.name)) as file:
                    found[device].update(file.locked_by_others())
    return found


def held_spans(files: dict[Device, LockFile]) -> dict[Device, set[range]]:
    """The spans that others hold on each device. ``files`` must hold no lock."""
    listed = listed_spans(file.path for file in files.values())
    return {
        device: with_listed(file, spans)
        for (device, file), spans in zip(files.items(), listed, strict=True)
    }


def with_listed(file: LockFile, listed: set[range]) -> set[range]:
    held = listed.union(file.locked_by_others())
    # For a moment in `Claim.divide`, one holder has two slots, which may touch.
    if any(len(span) > 2 * WHOLE for span in held):
        raise OSError(f"another program has locked {file.path}")
    return held


def is_of_set(span: range) -> bool:
    return span in (IN_SET, TENTATIVE)


def overlap(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop


def are_alone(files: Iterable[LockFile], span: range) -> bool:
    """Whether no other lock conflicts with ``span``, which each of ``files`` holds.

    The kernel misses two conflicts: a set with a slot beyond `WHOLE`, and locks in
    different files of one path. But every claimant locks before it checks, so of two
    rivals at least one sees the other.
    """
    by_path = {file.path: file for file in files}

    def rules_out(other: range) -> bool:
        return is_of_set(span) or is_of_set(other) or overlap(span, other)

    for path, listed in locks_on_host(by_path).items():
        file = by_path[path]
        holders = {lock.file for lock in listed if rules_out(lock.span)}
        rivals = {lock.span for lock in listed} - {span} | {*file.locked_by_others()}
        if len(holders) > 1 or any(map(rules_out, rivals)) or not file.is_current():
            return False
    return True


@contextmanager
def explained(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(
            f"GPUs cannot be claimed in {str(directory)!r} ({error})",
            "Remove what is in the way, or set gpusetup.claims-directory to a local "
            "directory, not a link, that all workers of this host can write to",
        ) from None
