"""Find out whether a worker's GPUs still work, without holding up its event loop."""

from __future__ import annotations

import asyncio
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

from distributed import Worker

from dask_gpusetup.compat.patch import patched
from dask_gpusetup.errors import SetupError, logger
from dask_gpusetup.hardware import inventory
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.hardware.cuda.nvml import REPAIR_DRIVER, TIMEOUT_SECONDS
from dask_gpusetup.hardware.device import Device
from dask_gpusetup.hardware.faults import Fault

T = TypeVar("T")

_INTERVAL_SECONDS = 1
DEAD_CONTEXT = "dead-context"
FAULTY_GPU = "faulty-gpu"
#: The topic of the events from which a report knows the cards that workers have left.
FAULTY_CARDS = "gpusetup-faulty-cards"


def lost(device: Device) -> Fault:
    return Fault(FAULTY_GPU, f"{device} is lost", REPAIR_DRIVER)


def examine_context(devices: Sequence[Device], *, wait: bool = False) -> Fault | None:
    """Return what keeps the process from using its GPUs. Call it with `in_thread`."""
    dead = {
        device: status
        for device, ordinal in zip(devices, driver.own_ordinals(), strict=False)
        if (status := driver.context_fault([ordinal], wait=wait))
    }
    if not dead:
        return None
    first, status = next(iter(dead.items()))
    try:
        present = {device.uuid for device in inventory.list_devices()}
    except SetupError:
        return lost(first)
    for device in devices:
        if device.uuid not in present:
            return lost(device)
    # A driver may let one context's error kill all of the process's.
    alike = [str(device) for device in dead if dead[device] == status]
    what = "has been reset" if status == driver.RESET else f"has died of {status}"
    return Fault(
        DEAD_CONTEXT,
        f"the CUDA context on {' and on '.join(alike)} {what}, so no task can use "
        f"{'those GPUs' if alike[1:] else 'that GPU'} here",
        "Restart the worker. With HealthCheck and a nanny, that happens by itself",
    )


def log_faulty_card(worker: Worker, devices: Sequence[Device], fault: Fault) -> None:
    """Leave word with the scheduler of the card for which the worker is leaving."""
    for device in devices:
        if fault.kind == FAULTY_GPU and device.uuid in fault.cause:
            gpu = {"index": device.index, "uuid": device.uuid, "model": device.name}
            place = {"host": socket.gethostname(), "name": str(worker.name), "gpu": gpu}
            worker.log_event(FAULTY_CARDS, place | fault._asdict())


def in_thread(function: Callable[[], T]) -> asyncio.Future[T]:
    """Start ``function`` in a thread that can be left behind if the driver hangs."""
    answer: Future[T] = Future()
    answer.set_running_or_notify_cancel()

    def run() -> None:
        try:
            answer.set_result(function())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=run, name="gpusetup-health", daemon=True).start()
    return asyncio.wrap_future(answer)


async def unless_slow(function: Callable[[], T]) -> T | None:
    """Like `in_thread`, but give ``None`` if the driver does not answer."""
    done, _ = await asyncio.wait([in_thread(function)], timeout=TIMEOUT_SECONDS)
    return done.pop().result() if done else None


@contextmanager
def watching(
    worker: Worker, execute: Callable[..., Any], *looks: Callable[[], Awaitable[None]]
) -> Iterator[None]:
    """Within a block, run tasks through ``execute``, and repeat each of ``looks``."""

    async def repeat(look: Callable[[], Awaitable[None]]) -> None:
        has_failed = False
        while True:
            await asyncio.sleep(_INTERVAL_SECONDS)
            try:
                await look()
            except Exception:
                if not has_failed:
                    logger.exception("A check of the GPU has failed")
                has_failed = True

    with ExitStack() as undo:
        undo.enter_context(patched(worker, "execute", execute, expects="key"))
        for look in looks:
            undo.callback(asyncio.create_task(repeat(look)).cancel)
        yield


class Watches:
    """Runs one watch on a worker's GPU: of those offered, the one of highest rank."""

    def __init__(self) -> None:
        self._offered: dict[int, Callable[[], AbstractContextManager[object]]] = {}
        self._running: int | None = None
        self._stop = ExitStack()

    @contextmanager
    def offering(
        self, rank: int, watch: Callable[[], AbstractContextManager[object]]
    ) -> Iterator[None]:
        self._offered[rank] = watch
        try:
            self._choose()
            yield
        finally:
            del self._offered[rank]
            self._choose()

    def _choose(self) -> None:
        best = max(self._offered, default=None)
        if best != self._running:
            self._stop.close()
            self._running = None
            if best is not None:
                self._stop.enter_context(self._offered[best]())
                self._running = best
