"""A stream that stays busy until a test lets it go, for a worker in its process."""

import asyncio
import threading
from contextlib import contextmanager

from dask_gpusetup.hardware.cuda import driver
from tests.simulator.calls import host_function


@contextmanager
def blocked(stream):
    """Yield a function that ends the wait, and says whether it was still going on."""
    go, ended = threading.Event(), threading.Event()

    def hold():
        go.wait(30)  # only a stalled event loop lets this run out
        ended.set()

    def release():
        was_blocked = not ended.is_set()
        go.set()
        return was_blocked

    with driver.current_context():
        host_function(stream, hold)
    try:
        yield release
    finally:
        go.set()


async def answers(client):
    """Make several round trips through the worker's event loop."""
    for _ in range(10):
        assert list((await client.run(abs, -1)).values()) == [1]
        await asyncio.sleep(0.02)
