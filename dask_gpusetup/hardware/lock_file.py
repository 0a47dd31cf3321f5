"""Byte-range locks on a file in a directory that every user can write to.

They are open file description locks. The kernel drops them when their holder dies,
and unlike ``lockf`` they also exclude each other within one process.

One path may stand for several files: each job may have a /tmp of its own, and a file
may be deleted while it is locked. Their locks do not exclude each other, but the
kernel lists them all in ``/proc/locks``. That has no paths, so each holder also locks a
*mark*: a byte whose offset is a hash of the path, by which `locks_on_host` finds it.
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
from multiprocessing.reduction import DupFd
from pathlib import Path
from typing import Any, NamedTuple

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_DIRECTORY_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_END = 2**62
# A mark lies past `_END`. Its offset holds this much of the path's hash and the inode.
_PATH_BYTES, _INODE_BITS = 4, 28


class LockFile:
    """One opening of the file ``name``, which is created for all users if need be.

    Nothing is ever written to it, and no link is followed to reach it.
    """

    def __init__(self, directory: Path, name: str) -> None:
        self.path = directory / name
        self._file = os.fdopen(_open_in(directory, name), "rb", buffering=0)
        _open_files.add(self)
        if not stat.S_ISREG(os.fstat(self._file.fileno()).st_mode):
            self.close()
            raise OSError(errno.EINVAL, "Not a regular file", str(self.path))

    def __getstate__(self) -> tuple[Path, Any]:
        """For a process that is being started, which then shares the locks."""
        return self.path, DupFd(self._file.fileno())

    def __setstate__(self, state: tuple[Path, Any]) -> None:
        self.path, descriptor = state[0], state[1].detach()
        os.set_inheritable(descriptor, False)
        self._file = os.fdopen(descriptor, "rb", buffering=0)
        _open_files.add(self)

    def __del__(self) -> None:
        if "_file" in vars(self):
            self.close()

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
        inode = os.fstat(self._file.fileno()).st_ino % 2**_INODE_BITS
        offset = (_path_mark(self.path) << _INODE_BITS) + inode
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
        """Whether the path still names this file. If not, its locks exclude nobody."""
        try:
            return os.path.samestat(self.path.lstat(), os.fstat(self._file.fileno()))
        except (OSError, ValueError):  # The second is for a closed file.
            return False

    def touch(self) -> None:
        """Keep cleaners of old temporary files away."""
        with suppress(OSError):
            os.utime(self._file.fileno())

    def close(self) -> None:
        self._file.close()


class ListedLock(NamedTuple):
    #: Its device and inode.
    file: str
    span: range


def locks_on_host(paths: Iterable[Path]) -> dict[Path, set[ListedLock]]:
    """The locks, ours too, on every file that any process has opened by these paths.

    The kernel may take some milliseconds to list them. A sandbox may list none.
    """
    found: dict[Path, set[ListedLock]] = {path: set() for path in paths}
    try:
        rows = [line.split() for line in Path("/proc/locks").read_text().splitlines()]
    except OSError:
        return found
    locks = [
        ListedLock(row[-3], range(int(row[-2]), int(row[-1]) + 1))
        for row in rows
        if row[1:2] == ["OFDLCK"] and row[-1] != "EOF"
    ]
    marks = {_path_mark(path): path for path in found}
    path_of = {
        lock.file: marks[mark]
        for lock in locks
        if (mark := lock.span.start >> _INODE_BITS) in marks
    }
    for lock in locks:
        if lock.file in path_of and lock.span.start < _END:
            found[path_of[lock.file]].add(lock)
    return found


def _path_mark(path: Path) -> int:
    digest = hashlib.sha256(os.fsencode(path)).digest()[:_PATH_BYTES]
    return (_END >> _INODE_BITS) + int.from_bytes(digest)


def open_directory(directory: Path) -> int:
    """Open ``directory``. A missing one is made for all users, under any umask."""
    _make_directory(directory, 0o1777)
    return os.open(directory, _DIRECTORY_FLAGS)


def share_directory(directory: Path) -> None:
    """Let all users write to ``directory``, if it exists and is this user's."""
    with suppress(OSError):
        _set_mode(directory, 0o1777)


def _make_directory(directory: Path, mode: int) -> None:
    if os.path.lexists(directory):
        return
    _make_directory(directory.parent, 0o755)
    # Make it under a temporary name, so that nobody finds it with the wrong mode.
    draft = directory.with_name(f".{uuid.uuid4().hex}")
    draft.mkdir(0o700)
    try:
        _set_mode(draft, mode)
        draft.rename(directory)
    except OSError:
        draft.rmdir()
        if not os.path.lexists(directory):
            raise


def _set_mode(directory: Path, mode: int) -> None:
    folder = os.open(directory, _DIRECTORY_FLAGS)
    try:
        os.fchmod(folder, mode)
    finally:
        os.close(folder)


def _open_in(directory: Path, name: str) -> int:
    attempts = 5
    while True:
        try:
            folder = open_directory(directory)
            try:
                return _open_or_create(folder, name)
            finally:
                os.close(folder)
        except FileNotFoundError:
            # Another process's `_make_directory` has replaced the empty directory.
            if not (attempts := attempts - 1):
                raise


def _open_or_create(folder: int, name: str) -> int:
    # Without O_CREAT, which Linux refuses for another user's file in a sticky
    # directory. O_NONBLOCK, in case it is a pipe.
    flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
    with suppress(FileNotFoundError):
        return os.open(name, flags, dir_fd=folder)
    # Make it under a temporary name, so that nobody finds it before all may open it.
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
