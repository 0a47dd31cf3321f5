"""Byte-range locks on a file in a directory that every user can write to.

They are open file description locks. The kernel drops them when their holder dies,
and unlike ``lockf`` they also exclude each other within one process.
"""

from __future__ import annotations

import errno
import fcntl
import hashlib
import os
import stat
import struct
import uuid
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_END = 2**62
# Past the end, each holder marks one byte whose offset tells the path and the inode.
_PATH_BYTES, _INODE_BITS = 4, 28


class LockFile:
    """One opening of the file ``name``, which is created for all users if need be.

    Nothing is ever written to it, and no link is followed to reach it.
    """

    def __init__(self, directory: Path, name: str) -> None:
        self.path = directory / name
        folder = _open_directory(directory)
        try:
            self._file = os.fdopen(_open_or_create(folder, name), "rb", buffering=0)
        finally:
            os.close(folder)
        _open_files.add(self)
        if not stat.S_ISREG(os.fstat(self._file.fileno()).st_mode):
            self.close()
            raise OSError(errno.EINVAL, "Not a regular file", str(self.path))

    def try_lock(self, span: range) -> bool:
        try:
            self._control(fcntl.F_OFD_SETLK, span)
        except (BlockingIOError, PermissionError):
            return False
        self._control(fcntl.F_OFD_SETLK, self._mark(), fcntl.F_RDLCK)
        return True

    def unlock_all_but(self, span: range) -> None:
        for other in (range(span.start), range(span.stop, _END)):
            if other:  # A length of 0 would mean everything.
                self._control(fcntl.F_OFD_SETLK, other, fcntl.F_UNLCK)

    def _mark(self) -> range:
        digest = hashlib.sha256(os.fsencode(self.path)).digest()[:_PATH_BYTES]
        inode = os.fstat(self._file.fileno()).st_ino % 2**_INODE_BITS
        offset = _END + (int.from_bytes(digest) << _INODE_BITS) + inode
        return range(offset, offset + 1)

    def locked_by_others(self) -> list[range]:
        found = []
        unexplored = [range(_END)]
        while unexplored:
            if not (span := unexplored.pop()):
                continue
            kind, _, start, length, _ = self._control(fcntl.F_OFD_GETLK, span)
            if kind != fcntl.F_UNLCK:
                stop = start + length if length else _END
                found.append(range(max(start, span.start), min(stop, span.stop)))
                unexplored += [range(span.start, start), range(stop, span.stop)]
        return found

    def _control(
        self, command: int, span: range, kind: int = fcntl.F_WRLCK
    ) -> tuple[int, ...]:
        request = _FLOCK.pack(kind, os.SEEK_SET, span.start, len(span), 0)
        return _FLOCK.unpack(fcntl.fcntl(self._file, command, request))

    def is_current(self) -> bool:
        """Whether the path still leads here. A lock on a deleted file is no bar."""
        try:
            return os.path.samestat(self.path.lstat(), os.fstat(self._file.fileno()))
        except OSError:
            return False

    def touch(self) -> None:
        """Keep cleaners of old temporary files away."""
        with suppress(OSError):
            os.utime(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def deleted_while_locked(files: Iterable[LockFile]) -> bool:
    """Whether someone still holds a lock on an earlier file of one of these paths."""
    try:
        rows = [line.split() for line in Path("/proc/locks").read_text().splitlines()]
    except OSError:
        return False
    present = {file._mark().start for file in files}
    paths = {mark >> _INODE_BITS for mark in present}
    marks = {int(row[-2]) for row in rows if "OFDLCK" in row} - present
    return any(mark >> _INODE_BITS in paths for mark in marks)


def _open_directory(directory: Path) -> int:
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    try:
        directory.mkdir(parents=True)
    except FileExistsError:
        return os.open(directory, flags)
    folder = os.open(directory, flags)
    os.fchmod(folder, 0o1777)
    return folder


def _open_or_create(folder: int, name: str) -> int:
    # Without O_CREAT, which Linux refuses for another user's file in a sticky
    # directory. O_NONBLOCK, in case it is a pipe.
    flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
    with suppress(FileNotFoundError):
        return os.open(name, flags, dir_fd=folder)
    # Made under another name, so that nobody meets it before it is theirs to open.
    draft = f".{uuid.uuid4().hex}"
    created = os.open(draft, flags | os.O_CREAT | os.O_EXCL, dir_fd=folder)
    try:
        os.fchmod(created, 0o666)
        with suppress(FileExistsError):
            os.link(
                draft, name, src_dir_fd=folder, dst_dir_fd=folder, follow_symlinks=False
            )
    finally:
        os.close(created)
        os.unlink(draft, dir_fd=folder)
    return os.open(name, flags, dir_fd=folder)


def _close_in_child() -> None:
    # A forked child shares the locks, and would hold them after its parent's death.
    for file in list(_open_files):
        file.close()


_open_files: weakref.WeakSet[LockFile] = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_in_child)
