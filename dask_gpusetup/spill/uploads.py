"""Bringing values that peers have sent to the device, while earlier tasks run."""

from __future__ import annotations

import ctypes
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from dask.typing import Key

from dask_gpusetup.hardware.cuda import copies
from dask_gpusetup.spill import captures, copy_engine, fences, registry
from dask_gpusetup.spill.device_tier import DeviceTier
from dask_gpusetup.spill.evictor import Evictor
from dask_gpusetup.spill.ledger import Account, Allocation, Sizes, totals
from dask_gpusetup.spill.undecoded import DeviceFrame, UndecodedValue


@dataclass
class _Upload:
    frames: list[DeviceFrame]
    #: For each frame: the library's array of bytes, its address and its allocation.
    targets: list[tuple[Any, int, Allocation]] = field(default_factory=list)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Uploads:
    """Prefetches values that are still serialized. Call it without the tier's lock.

    `allocate` runs before a task starts, so that the copy need not wait for that task's
    kernels. `finish` then copies and deserializes while the task runs.
    """

    def __init__(self, tier: DeviceTier, evictor: Evictor) -> None:
        self._tier = tier
        self._evictor = evictor
        self._pending: dict[Key, _Upload] = {}

    def missing_bytes(self, key: Key) -> Sizes:
        """The bytes that `allocate` would take; none if it has run, or cannot run."""
        frames = self._tier.undecoded.get(key, ())
        # With several GPUs, a value from a peer's first waits for its task's GPU.
        if self._tier.accounts[1:] and not any(frame.position for frame in frames):
            return {}
        if key in self._pending or not all(
            registry.frame_type_in(module) for module in {f.module for f in frames}
        ):
            return {}
        return totals((self._account(frame), frame.nbytes) for frame in frames)

    def allocate(self, key: Key) -> None:
        """Give memory to a value's frames. Unless this raises, `finish` must follow."""
        tier = self._tier
        upload = _Upload(tier.undecoded[key])
        try:
            for frame in upload.frames:
                account, owner = (
                    self._account(frame),
                    registry.frame_type_in(frame.module),
                )
                assert owner is not None
                with copies.on_gpu(account.ordinal):
                    array = owner.allocate(frame.nbytes)
                    address, span = owner.locate(array)[0], owner.allocation(array)
                with tier.lock:
                    # A caching allocator hands out memory that kernels may still use.
                    allocation = tier.ledger.add(span, account, fences.upcoming())
                    upload.targets.append((array, address, allocation))
                    tier.moves.filling.add(allocation)  # so that evictors wait for it
        except BaseException:
            self._release(upload)
            raise
        self._pending[key] = upload

    def finish(self, key: Key) -> None:
        """Upload and store a value, or wait for the thread that does. Never raises."""
        if (upload := self._pending.get(key)) is None:
            return
        with upload.lock:
            if self._pending.get(key) is not upload:
                return
            # The task that reads the value tries again, and meets any error itself.
            with self._evictor.evicting_nothing(), suppress(Exception):
                self.keep(key, upload.frames, self._decode(key, upload))
            self._release(upload)
            del self._pending[key]

    def keep(self, key: Key, frames: list[DeviceFrame], value: Any) -> bool:
        """Store a decoded value, unless ``key`` was deleted or replaced meanwhile."""
        tier = self._tier
        contents = tier.examine(key, value, whole=True)
        with tier.lock:
            if is_current := tier.undecoded.get(key) is frames:
                tier.delete(key)
                tier.put(key, value, contents)
        return is_current

    def _decode(self, key: Key, upload: _Upload) -> Any:
        tier = self._tier
        arrived = tier.host.peek(key)
        if tier.undecoded.get(key) is not upload.frames:
            raise KeyError(key)
        host_frames, buffers = list(arrived.frames), tier.host.buffers
        for frame, target in zip(upload.frames, upload.targets, strict=True):
            array, address, allocation = target
            source = memoryview(host_frames[frame.number])
            allocation.used.wait()
            with copies.on_gpu(allocation.account.ordinal):
                copy_engine.to_device(
                    address, source, buffers.is_pinned(source), buffers
                )
            host_frames[frame.number] = _with_copy(source, {frame.module: array})
        captures.wait()  # libraries may use the default stream
        with copies.worker_context:
            return UndecodedValue(arrived.header, host_frames).decode()

    def _release(self, upload: _Upload) -> None:
        tier = self._tier
        with tier.lock:
            held = [allocation for _, _, allocation in upload.targets]
            tier.moves.filling.difference_update(held)
            tier.ledger.release(held)
            tier.background.discard(upload.targets)
            upload.targets = []
            tier.moves.ended.notify_all()

    def _account(self, frame: DeviceFrame) -> Account:
        accounts = self._tier.accounts
        return accounts[frame.position if frame.position < len(accounts) else 0]


def _with_copy(frame: memoryview, on_device: dict[str, Any]) -> memoryview:
    """The same bytes, with their GPU copy attached for ``decoder.Block`` to use."""
    data = bytearray(frame) if frame.readonly else frame
    carrier: Any = (ctypes.c_ubyte * frame.nbytes).from_buffer(data)
    carrier.on_device = on_device
    return memoryview(carrier).cast("B")
