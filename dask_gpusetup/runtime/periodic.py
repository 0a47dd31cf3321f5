"""Work that a worker's event loop repeats."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from distributed import Worker
from tornado.ioloop import PeriodicCallback


@contextmanager
def periodically(
    worker: Worker,
    name: str,
    callback: Callable[[], Awaitable[None] | None],
    seconds: float,
) -> Iterator[None]:
    """Within a block, call ``callback`` at this interval, until the worker closes."""
    key = f"gpusetup-{name}"
    timer = worker.periodic_callbacks[key] = PeriodicCallback(callback, seconds * 1000)
    timer.start()
    try:
        yield
    finally:
        timer.stop()
        del worker.periodic_callbacks[key]
