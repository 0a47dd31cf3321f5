"""A worker may be closed, as by a signal, at any step of its own departure."""

import asyncio
from contextlib import nullcontext

import pytest
from distributed.core import Status

from dask_gpusetup import SetupError
from dask_gpusetup.runtime.departure import Departure
from dask_gpusetup.runtime.hook_list import HookList
from tests.harness import in_process


@pytest.mark.filterwarnings("ignore:Worker .*:UserWarning")
@pytest.mark.parametrize("step", [1, 2], ids=["announcing", "unregistering"])
def test_a_close_ends_the_departure_without_an_error(step):
    async def main():
        async with in_process() as (_, worker):
            stock, marks = worker.log_event, []

            def close_at_a_flush(topic, message):
                stock(topic, message)
                if topic.endswith("-marks"):
                    marks.append(message)
                if len(marks) == step:
                    worker.batched_stream.abort()  # or the flush could end first
                    worker.loop.add_callback(worker.close)

            worker.log_event = close_at_a_flush
            departure = Departure(worker, HookList(nullcontext))
            await departure.leave("a fault", SetupError("a fault", "Mend it"))
            await worker.finished()
            assert (len(marks), worker.status) == (step, Status.closed)

    asyncio.run(main())
