"""An actor's replies, while the GPU still writes what they hold."""

import asyncio

import numpy as np
import pytest

from dask_gpusetup import SpillPolicy
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.spill.array_interface import extent
from dask_gpusetup.testing import queue_kernel
from tests.pieces.test_spill_policy import worker_with
from tests.simulator.calls import side_stream
from tests.store.arrays import MiB, checksum, expected, numba_array, pattern
from tests.store.arrays import synchronize as wait_for_gpu
from tests.store.simulated import gpu_process, on_gpu
from tests.transfer.blocked import answers, blocked

__all__ = ["gpu_process"]


class Box:
    """Arrives on the host: Dask's own deserializer needs more than the simulator."""

    def __init__(self, array):
        self.array = array

    def __reduce__(self):
        return Box, (self.array.copy_to_host(),)


def records(array, padding=0):
    """The array is in one of many records, where no sample looks."""
    rows = [{"x": Box(array) if i == 501 else np.empty(padding)} for i in range(1000)]
    return rows[::-1]


#: How a reply holds an array, and how to get it back.
REPLIES = {
    "array": (Box, lambda reply: reply.array),
    "records": (records, lambda reply: reply[498]["x"].array),
    "large": (lambda array: records(array, 2048), lambda reply: reply[498]["x"].array),
    "error": (lambda array: ValueError(Box(array)), lambda e: e.args[0].array),
}


class Writer:
    reply = None  # Dask looks for an attribute on the class

    def __init__(self, kind):
        self.array = numba_array(0)
        self.reply = REPLIES[kind][0](self.array)
        wait_for_gpu()

    def write(self, stream):
        with driver.current_context():
            queue_kernel(0, {extent(self.array)[0]: pattern(1)}, stream=stream)

    def read(self):
        if isinstance(self.reply, Exception):
            raise self.reply
        return self.reply

    async def read_on_loop(self):
        return self.read()

    def echo(self, value):
        return value


async def outcome(awaitable):
    try:
        return await awaitable
    except ValueError as error:
        return error


def new_stream():
    with driver.current_context():
        return int(side_stream())


@pytest.mark.parametrize("kind", REPLIES)
@pytest.mark.parametrize("how", ["read", "read_on_loop", "attribute"])
@on_gpu
async def test_a_reply_has_the_written_bytes_and_the_loop_answers(how, kind):
    async with worker_with(SpillPolicy(8 * MiB)) as (client, _):
        actor = await client.submit(Writer, kind, actor=True)
        with blocked(stream := new_stream()) as release:
            await actor.write(stream)
            asked = actor.reply if how == "attribute" else getattr(actor, how)()
            reply = asyncio.ensure_future(outcome(asked))
            await answers(client)
            assert release()
        assert checksum(REPLIES[kind][1](await reply)) == expected(1)


@on_gpu
async def test_a_reply_without_device_data_does_not_wait_for_the_gpu():
    async with worker_with(SpillPolicy(8 * MiB)) as (client, _):
        actor = await client.submit(Writer, "array", actor=True)
        with blocked(new_stream()) as release:
            for value in ([1], [{"x": i} for i in range(999)], [b"x" * MiB] * 40):
                assert len(await actor.echo(value)) == len(value)
            assert release()
