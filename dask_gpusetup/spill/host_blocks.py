"""Blocks of host memory that can be page-locked, and that other processes can read."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import secrets
import threading
import weakref
from collections.abc import Callable
from typing import Any, Literal

from dask_gpusetup.hardware.cuda import copies, driver

#: What a block is for: spilled or received bytes ("data"), bytes that other processes
#: read ("shared"), or staging copies of pageable memory ("chunk").
Use = Literal["data", "shared", "chunk"]
#: The prefix of each `SharedFile`'s name, as ``/proc/PID/fd`` shows it.
FILE_PREFIX = "gpusetup-"
_MFD_CLOEXEC = 1
#: Open shared files, ours and our peers'. A forked child would keep their memory alive.
closed_in_children: weakref.WeakSet[Any] = weakref.WeakSet()


class SharedFile:
    """A ``memfd`` file. It has no path, so it cannot be left behind by a crash.

    Only the same user can open it, through ``/proc``. It is sparse: each block gets
    a new range, whose pages go back to the kernel with the block.
    """

    def __init__(self) -> None:
        self.name = FILE_PREFIX + secrets.token_hex(16)
        self.fd = _checked(_libc().memfd_create(self.name.encode(), _MFD_CLOEXEC))
        self.close = weakref.finalize(self, os.close, self.fd)
        closed_in_children.add(self)
        os.fchmod(self.fd, 0o600)
        self._size = 0
        self._lock = threading.Lock()

    def extend(self, nbytes: int) -> int:
        """Return the offset of a new range."""
        with self._lock:
            start = self._size
            self._size += -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
            os.ftruncate(self.fd, self._size)
        return start


class Block:
    """An anonymous mapping, or a mapped range of ``file``. Freed with this object."""

    def __init__(self, capacity: int, use: Use, file: SharedFile | None = None) -> None:
        libc = _libc()
        self.capacity = capacity
        self.use = use
        self.file = file
        self.is_pinned = False
        self.offset = file.extend(capacity) if file else 0
        flags = mmap.MAP_SHARED if file else mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        access, fd = mmap.PROT_READ | mmap.PROT_WRITE, file.fd if file else -1
        # Python's own `mmap` would keep a descriptor open for each block.
        mapped = libc.mmap(None, capacity, access, flags, fd, self.offset)
        self.address = _checked(mapped)
        self._undo: list[Callable[[], object]] = []
        weakref.finalize(self, _free, os.getpid(), self._undo).atexit = False
        span = ctypes.c_void_p(self.address), ctypes.c_size_t(capacity)
        self._undo.append(functools.partial(libc.munmap, *span))
        libc.madvise(*span, mmap.MADV_HUGEPAGE)
        # On older kernels a fork would leave the GPU writing to the child's pages.
        libc.madvise(*span, mmap.MADV_DONTFORK)
        if file:
            self._undo.append(functools.partial(libc.madvise, *span, mmap.MADV_REMOVE))

    def pin(self, on_unpinned: Callable[[], object]) -> None:
        """Page-lock the block, which is slow. Freeing it may then wait for the GPU."""
        copies.pin(self.address, self.capacity)
        unpin = functools.partial(copies.unpin, driver.own_ordinal(), self.address)
        self._undo += [on_unpinned, unpin]
        self.is_pinned = True


def _free(pid: int, undo: list[Callable[[], object]]) -> None:
    while undo and pid == os.getpid():  # a forked child has no such mapping
        undo.pop()()


@functools.cache
def _libc() -> Any:
    libc, number = ctypes.CDLL(None, use_errno=True), ctypes.c_int
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[number] * 3, ctypes.c_long
    return libc


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


def _close_in_child() -> None:
    for file in list(closed_in_children):
        file.close()


os.register_at_fork(after_in_child=_close_in_child)
