"""Passing device data to a worker on the same host through memory, not the socket.

The sender *lends* the frames of a reply: it leaves them in its `SharedFile`, and sends
their offsets. The receiver reads them through ``/proc``, and then sends the "OK" that
Dask's ``get_data`` always waits for. That ends the loan.

A broken connection also ends a loan, and its memory may be reused in mid-read. So the
sender writes a random *stamp* to the file, and wipes it before any reuse. The receiver
checks the stamp after its last read.
"""

from __future__ import annotations

import functools
import os
import secrets
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from dask.typing import Key
from distributed.protocol.utils import host_array

from dask_gpusetup.spill import copy_engine, registry
from dask_gpusetup.spill.host_blocks import FILE_PREFIX, SharedFile, closed_in_children
from dask_gpusetup.spill.host_buffers import SMALL, HostBuffers
from dask_gpusetup.spill.undecoded import UndecodedValue
from dask_gpusetup.version import __version__

#: The field of a reply that describes its loan.
LOAN = "gpusetup-loan"
_STAMP_BYTES = 16


@functools.cache
def neighbourhood() -> str:
    """Text that is equal in processes which can read each other's shared memory.

    A receiver adds it to the keys that it asks for. That is safe with any sender: Dask
    ignores an unknown key, but would fail on an unknown field in the request.
    """
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            place = file.read().strip(), os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        place = secrets.token_hex(), 0
    return f"gpusetup-{__version__}-{place[0]}-{place[1]}-{os.geteuid()}"


class Lender:
    """Holds a worker's open loans to ``limit`` copied bytes between them.

    Bytes that come from the device land in the file. Any others, such as spilled ones,
    must be copied there for each reply, while a socket would need no more memory.
    """

    def __init__(self, buffers: HostBuffers, limit: int) -> None:
        self.buffers = buffers
        self._room = limit
        self._lock = threading.Lock()

    def reserve(self, nbytes: int) -> bool:
        with self._lock:
            if fits := nbytes <= self._room:
                self._room -= nbytes
        return fits

    def give_back(self, nbytes: int) -> None:
        with self._lock:
            self._room += nbytes


class Loan:
    """The values of one reply. Call `end` once it is confirmed, or has failed."""

    def __init__(self, lender: Lender) -> None:
        self._lender, self._buffers = lender, lender.buffers
        #: The first of these starts with the stamp.
        self._lent: list[memoryview] = []
        self._reserved = ExitStack()

    def lend(self, values: dict[Key, UndecodedValue]) -> dict[str, Any] | None:
        """Return what `read` takes, or None. Values that it lacks go by socket."""
        values = {k: value for k, value in values.items() if self._reserve(value)}
        if not values:
            return None
        frames = [memoryview(f) for value in values.values() for f in value.frames]
        try:
            # The stamp's buffer holds the small frames too, one after another.
            size = _STAMP_BYTES + sum(f.nbytes for f in frames if f.nbytes < SMALL)
            first, file, start = self._take(max(SMALL, size))
            first[:_STAMP_BYTES] = token = secrets.token_bytes(_STAMP_BYTES)
            places, used = [], _STAMP_BYTES
            for frame in frames:
                if frame.nbytes >= SMALL:
                    places.append((self._share(frame), frame.nbytes))
                    continue
                places.append((start + used, frame.nbytes))
                first[used : used + frame.nbytes] = frame.tobytes()
                used += frame.nbytes
        except OSError:
            return None
        rest = iter(places)
        lent = [
            (k, v.header, [next(rest) for _ in v.frames]) for k, v in values.items()
        ]
        where = os.getpid(), file.fd, file.name
        return {"file": where, "stamp": (start, token), "values": lent}

    def _reserve(self, value: UndecodedValue) -> bool:
        """Reserve room to copy a value into the file. Return False if there is none."""
        frames = (memoryview(frame) for frame in value.frames)
        nbytes = sum(frame.nbytes for frame in frames if self._offset(frame) is None)
        if fits := self._lender.reserve(nbytes):
            self._reserved.callback(self._lender.give_back, nbytes)
        return fits

    def _offset(self, frame: memoryview) -> int | None:
        """Where the frame is in the file, if it is there."""
        block = self._buffers.block_of(frame)
        return block.offset if block and block.file else None

    def _take(self, nbytes: int) -> tuple[memoryview, SharedFile, int]:
        """Return a new buffer that is lent, with its file and its offset there."""
        view = self._buffers.take(nbytes, shared=True).view
        if not ((block := self._buffers.block_of(view)) and block.file):
            raise OSError("there is no shared memory")
        self._lent.append(view)
        return view, block.file, block.offset

    def _share(self, frame: memoryview) -> int:
        """Return where the frame is in the file, copying it there if need be."""
        if (offset := self._offset(frame)) is not None:
            self._lent.append(frame)
            return offset
        view, _, offset = self._take(frame.nbytes)
        copy_engine.on_host(view, frame)
        return offset

    def end(self) -> None:
        if self._lent:
            self._lent[0][:_STAMP_BYTES] = bytes(_STAMP_BYTES)
        self._lent = []
        self._reserved.close()


def read(
    loan: dict[str, Any], buffers: HostBuffers, has_gpu: bool
) -> dict[Key, UndecodedValue]:
    """Copy the values of a loan into this process. This blocks, or raises `OSError`."""
    pid, number, name = loan["file"]
    path = f"/proc/{pid:d}/fd/{number:d}"
    # If the sender has died, another program may have its pid: do not open that.
    if not name.startswith(FILE_PREFIX) or name not in os.readlink(path):
        raise OSError(f"{path} is no longer the sender's memory")
    with open(path, "rb", buffering=0) as file:
        closed_in_children.add(file)

        def copy(frame: Any, allocate: Callable[[int], memoryview]) -> memoryview:
            offset, nbytes = frame
            rest = target = allocate(nbytes)
            file.seek(offset)
            while rest:  # one call reads 2 GiB at most
                if not (count := file.readinto(rest)):
                    raise OSError(f"{path} is too short")
                rest = rest[count:]
            return target

        def pinned(nbytes: int) -> memoryview:
            return buffers.take(nbytes).view

        values = {}
        for key, header, frames in loan["values"]:
            value = values[key] = UndecodedValue(header, [])
            # Only frames bound for the GPU use the pool. A task gets the others as they
            # are, and may fork, and a child does not inherit the pool's memory.
            bound = {
                frame.number
                for frame in (value.device_frames() if has_gpu else ())
                if registry.frame_type_in(frame.module)
            }
            for n, frame in enumerate(frames):
                value.frames.append(copy(frame, pinned if n in bound else host_array))
        offset, token = loan["stamp"]
        if os.pread(file.fileno(), _STAMP_BYTES, offset) != token:
            raise OSError("the sender has taken its memory back")
    return values
