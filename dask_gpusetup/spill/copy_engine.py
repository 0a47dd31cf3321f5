"""Copying between device and host, through pinned chunks if the host is pageable."""

from __future__ import annotations

import ctypes

from dask_gpusetup.hardware.cuda import copies
from dask_gpusetup.spill.host_buffers import HostBuffers, HostBytes


def to_host(
    address: int, nbytes: int, buffers: HostBuffers, shared: bool = False
) -> HostBytes:
    """Copy device memory, whose kernels must have ended, to the host. Hold no lock."""
    with copies.worker_context, copies.on_gpu(copies.ordinal_of(address)):
        target = buffers.take(nbytes, shared)
        chunks = [] if buffers.is_pinned(target.view) else buffers.take_chunks(nbytes)
        if not chunks:
            with copies.Stream() as stream:
                stream.to_host(target.view, address)
            return target
        # While one chunk is filled from the device, the other is emptied.
        size = chunks[0].nbytes
        with copies.Stream() as even, copies.Stream() as odd:
            streams = even, odd
            even.to_host(chunks[0], address)
            for n, start in enumerate(range(0, nbytes, size)):
                if (left := nbytes - start - size) > 0:
                    streams[1 - n % 2].to_host(
                        chunks[1 - n % 2][:left], address + start + size
                    )
                streams[n % 2].wait()
                on_host(target.view[start : start + size], chunks[n % 2])
        return target


def to_device(
    address: int, source: memoryview, is_pinned: bool, buffers: HostBuffers
) -> None:
    """Copy to the current GPU. On return the bytes are there for every stream."""
    with copies.worker_context:
        chunks = [] if is_pinned else buffers.take_chunks(source.nbytes)
        if not chunks:
            with copies.Stream() as stream:
                stream.to_device(address, source)
            return
        size = chunks[0].nbytes
        with copies.Stream() as even, copies.Stream() as odd:
            for n, start in enumerate(range(0, source.nbytes, size)):
                stream, part = (even, odd)[n % 2], source[start : start + size]
                chunk = chunks[n % 2][: part.nbytes]
                stream.wait()
                on_host(chunk, part)
                stream.to_device(address + start, chunk)


def on_host(target: memoryview, source: memoryview) -> None:
    """Copy host bytes. Unless ``source`` is read-only, this releases the GIL."""
    if source.readonly:
        target[:] = source
        return
    to, start = (ctypes.byref(ctypes.c_char.from_buffer(v)) for v in (target, source))
    ctypes.memmove(to, start, target.nbytes)
