"""The order in which the workers of a host get the slots that they wait for."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dask_gpusetup.compat.remote import run_remotely
from dask_gpusetup.hardware.device import Device, bare_uuid
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.model.slot_request import SlotRequest, SlotsFull
from dask_gpusetup.runtime.slot_lease import PREVIOUS_GPU, SlotLease

if TYPE_CHECKING:
    from dask_gpusetup.hardware.lock_file import LockFile

# For how long a GPU is kept for the replacement of its worker, at most.
_KEPT_NS = 120 * 10**9
# For how long a slot stays idle for the sake of a worker that came earlier, at most.
_HOLD_BACK_NS = 60 * 10**9


async def keep_for_replacement(
    run_on_nanny: Callable[..., Any], devices: Sequence[Device], seconds: float = 30
) -> None:
    """Keep waiting workers off ``devices`` until the nanny's next worker has started.

    The nanny locks a byte in each GPU's queue file, whose offset is the deadline.
    """
    from dask_gpusetup.compat.restart_locks import lock_until_restarted  # Linux only

    paths = [str(_queue_path(device.uuid)) for device in devices]
    deadline = time.monotonic_ns() + _KEPT_NS
    variables = {PREVIOUS_GPU: ",".join(device.uuid for device in devices)}
    with suppress(OSError, ValueError):  # a nanny that is closing, or a blocked handler
        async with asyncio.timeout(seconds):
            await run_remotely(
                run_on_nanny, lock_until_restarted, paths, deadline, variables
            )


def has_waiters(devices: Iterable[Device]) -> bool:
    return any(_queue_path(d.uuid).exists() and _arrivals(d) for d in devices)


def must_hold_back(others: Iterable[int], arrival: int, held: int) -> bool:
    """Return whether to leave a free slot to workers that arrived earlier.

    ``others`` and ``arrival`` are times of arrival. ``held`` is how long this worker
    has left the slot alone since the GPU's claims last changed. It does so for as long
    as the first worker had waited when this one arrived, so that small free slots can
    add up to a large one. `_HOLD_BACK_NS` caps that, in case the earlier worker can
    never be served, or is suspended.
    """
    return held < min(arrival - min(others, default=arrival), _HOLD_BACK_NS)


class QueuePlace:
    """A worker's place among those that wait for the same GPUs.

    For each GPU that it could take, it locks one byte of a file. The byte's offset is
    its time of arrival, by a clock that all of the host's processes share. A time in
    the future comes from `keep_for_replacement`. The queue only sets an order: the
    claims alone keep a GPU from being given twice.
    """

    def __init__(self) -> None:
        self._arrival: int | None = None
        self._files: list[LockFile] = []
        #: Each GPU's claims when they were last seen to change, and when that was.
        self._changes: dict[Device, tuple[list[float], int]] = {}

    def acquire(self, lease: SlotLease, request: SlotRequest) -> Slot:
        """Acquire a slot, after earlier workers. On `SlotsFull`, join the queue."""
        if request.when_full != "wait" or lease.request is not None:
            return lease.acquire(request)
        has_waited = self._arrival is not None
        arrival = self._arrival = self._arrival or time.monotonic_ns()
        try:
            slot = lease.acquire(request, partial(self._may_take, arrival), has_waited)
        except SlotsFull:
            self._enter(partial(lease.wanted, request), arrival)
            raise
        self.leave()
        return slot

    def leave(self) -> None:
        self._unlock()
        self._arrival = None
        self._changes.clear()

    def _unlock(self) -> None:
        while self._files:
            self._files.pop().close()

    def _may_take(self, arrival: int, device: Device) -> bool:
        from dask_gpusetup.hardware.claims import claimed_shares, claims_directory

        if not (others := _arrivals(device)):
            return True
        now = time.monotonic_ns()
        if now < max(others):  # The GPU is kept for the replacement of its last worker.
            return device.uuid in os.environ.get(PREVIOUS_GPU, "").split(",")
        claims = sorted(claimed_shares(device, claims_directory()))
        known, since = self._changes.get(device, (claims, now))
        since = since if claims == known else now
        self._changes[device] = claims, since
        return not must_hold_back(others, arrival, now - since)

    def _enter(self, wanted: Callable[[], list[Device]], arrival: int) -> None:
        if self._files and all(file.is_current() for file in self._files):
            return
        self._unlock()
        for device in wanted():
            with suppress(OSError):
                self._files.append(_queue_file(device.uuid))
                self._files[-1].try_lock(range(arrival, arrival + 1))


def _arrivals(device: Device) -> list[int]:
    with suppress(OSError), closing(_queue_file(device.uuid)) as file:
        return [span.start for span in file.locked_by_others()]
    return []


def _queue_path(uuid: str) -> Path:
    # Not at the top: it is for Linux, and a CPU worker may be elsewhere.
    from dask_gpusetup.hardware.claims import claims_directory

    return claims_directory() / f"{bare_uuid(uuid).replace('/', '-')}.queue"


def _queue_file(uuid: str) -> LockFile:
    from dask_gpusetup.hardware.lock_file import LockFile

    path = _queue_path(uuid)
    return LockFile(path.parent, path.name)
