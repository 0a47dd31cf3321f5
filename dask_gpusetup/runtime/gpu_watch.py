"""Find out whether a worker's GPU still works, without holding up its event loop."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

from distributed import Worker

from dask_gpusetup.compat.patch import patched
from dask_gpusetup.errors import SetupError, logger
from dask_gpusetup.hardware import inventory
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.hardware.cuda.nvml import REPAIR_DRIVER, TIMEOUT_SECONDS
from dask_gpusetup.hardware.device import Device

T = TypeVar("T")

_INTERVAL_SECONDS = 1
DEAD_CONTEXT = "dead-context"
FAULTY_GPU = "faulty-gpu"


class Problem(NamedTuple):
    """An entry of ``"problems"`` in a piece's status."""

    kind: str
    #: A sentence without its full stop.
    cause: str
    fix: str

    def error(self) -> SetupError:
        return SetupError(self.cause, self.fix)


def lost(device: Device) -> Problem:
    return Problem(FAULTY_GPU, f"{device} is lost", REPAIR_DRIVER)


def examine_context(device: Device, *, wait: bool = False) -> Problem | None:
    """Return what keeps the process from using its GPU. Call it through `in_thread`."""
    status = driver.context_fault(wait=wait)
    if status is None:
        return None
    try:
        if all(other.uuid != device.uuid for other in inventory.list_devices()):
            return lost(device)
    except SetupError:
        return lost(device)
    what = "has been reset" if status == driver.RESET else f"has died of {status}"
    return Problem(
        DEAD_CONTEXT,
        f"the CUDA context on {device} {what}, so no task can use that GPU here",
        "Restart the worker. With HealthCheck and a nanny, that happens by itself",
    )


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
