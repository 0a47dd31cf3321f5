"""Which registration counts, on running workers and on those that join later."""

import asyncio
import os
from contextlib import asynccontextmanager
from dataclasses import dataclass

import pytest
from distributed import Worker

from dask_gpusetup import Applied, DeviceAssignment, Piece, SetupError
from tests.harness import LOOPBACK, in_process


@dataclass(frozen=True)
class Label(Piece):
    """It cannot be undone on a worker that is `holding` its text."""

    text: str
    needs_gpu = False

    def apply(self, worker, slot):
        worker.label = self.text
        return Applied(
            obstacle=lambda: "it is held" if self.text in worker.holding else None
        )


@asynccontextmanager
async def one_worker():
    """Yields a client, its worker, and a function that makes further workers."""
    options = {"plugins": [DeviceAssignment(devices=[])], "nthreads": 1}
    async with in_process(**options) as (client, first):

        def another():
            address = client.scheduler.address
            worker = Worker(address, dashboard=False, **options, **LOOPBACK)
            worker.holding = ()
            return worker

        first.holding = ()
        yield client, first, another


def test_a_name_that_is_registered_again_is_the_newest_for_later_workers_too():
    async def main():
        async with one_worker() as (client, first, another):
            await client.register_plugin(Label("old"), name="a")
            await client.register_plugin(Label("between"), name="b")
            await client.register_plugin(Label("new"), name="a")
            async with another() as late:
                assert (first.label, late.label) == ("new", "new")

    asyncio.run(main())


def test_a_refusal_does_not_bring_a_superseded_piece_back():
    async def main():
        async with one_worker() as (client, first, another), another() as accepting:
            await client.register_plugin(Label("old"), name="a")
            await client.register_plugin(Label("in force"), name="b")
            first.holding = ["in force"]
            with pytest.raises(SetupError, match="it is held"):
                await client.register_plugin(Label("new"), name="a")
            async with another() as late:
                assert {w.label for w in (first, accepting, late)} == {"in force"}

            first.holding = ()
            await client.unregister_worker_plugin("b")
            assert {w.label for w in (first, accepting)} == {"old"}

    asyncio.run(main())


def test_workers_that_can_go_neither_forward_nor_back_still_answer():
    async def main():
        async with one_worker() as (client, first, another), another() as busy:
            await client.register_plugin(Label("old"), name="a")
            first.holding, busy.holding = ["old"], ["new"]
            with pytest.raises(SetupError, match="it is held"):
                await asyncio.wait_for(
                    client.register_plugin(Label("new"), name="a"), 30
                )
            async with another() as late:
                assert (first.label, busy.label, late.label) == ("old", "new", "old")

    before = dict(os.environ)
    asyncio.run(main())
    assert dict(os.environ) == before, "a closed worker left its variables"


def test_a_piece_that_is_held_outlasts_its_registration_and_says_so():
    async def main():
        async with one_worker() as (client, worker, _):
            await client.register_plugin(Label("held"), name="a")
            worker.holding = ["held"]
            with pytest.raises(SetupError, match=r"is unregistered.*held.*Restart"):
                await client.unregister_worker_plugin("a")
            worker.holding = ()
            await client.register_plugin(Label("next"))
            assert worker.label == "next"

    asyncio.run(main())
