"""Libraries that grow at the same time stay within one share."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from dask_gpusetup import GPUSetup, MemoryShare, SpillPolicy
from dask_gpusetup.hardware.cuda import driver
from tests.harness import MiB
from tests.share.test_frameworks import jax_options, tensorflow_options
from tests.share.work import drop, fill, keep, on_worker, room
from tests.simulator.calls import require

pytestmark = [pytest.mark.torch, pytest.mark.cupy]


def held():
    return 1024 - driver.free_memory() // MiB


def in_turn(first, second):
    keep(first, 30)
    return fill(second)[0], fill(first)[0], held()


def at_once():
    barrier = threading.Barrier(4)

    def grow(library):
        barrier.wait()
        fill(library)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(grow, ["torch", "cupy"] * 2))
    return held()


def one_after_the_other():
    return [room(library) for library in ("torch", "cupy", "torch", "cupy")]


def after_torch_has_let_go():
    keep("torch", 50)
    keep("cupy", 10)
    drop("torch")
    return room("cupy")


@pytest.mark.parametrize("others", [(), (SpillPolicy(),)], ids=["alone", "spilling"])
def test_pytorch_and_cupy_grow_within_one_task(simulator, others):
    async def scenario(client, worker):
        async def afresh(*task):
            drop()
            gc.collect()
            return await client.task(*task)

        for order in [("torch", "cupy"), ("cupy", "torch")] * 2:
            assert await afresh(in_turn, *order) == (30, 0, 60)
        for _ in range(3):
            assert await afresh(at_once) <= 64
        # What one has freed is the other's, with no task between.
        assert await afresh(one_after_the_other) == [60] * 4
        assert await afresh(after_torch_has_let_go) == 50

    on_worker(simulator, scenario, GPUSetup(MemoryShare("64MiB"), *others))


def test_cupy_is_left_as_it_was(simulator):
    async def scenario(client, worker):
        import cupy

        before = cupy.cuda.get_allocator()
        await client.register_plugin(SpillPolicy(), name="spill")
        await client.register_plugin(MemoryShare("64MiB"), name="share")
        await client.unregister_worker_plugin("spill")
        assert await client.task(in_turn, "torch", "cupy") == (30, 0, 60)
        await client.unregister_worker_plugin("share")
        assert cupy.cuda.get_allocator() == before
        assert await client.task(room, "cupy") == 960

    on_worker(simulator, scenario)


def test_jax_starts_with_what_is_left_and_pytorch_gives_it_up(simulator):
    require("jax")

    def task():
        import jax  # noqa: F401

        keep("torch", 128)
        room("torch")  # an idle cache, which must not count
        return jax_options()[0], room("torch")

    async def scenario(client, worker):
        return await client.task(task)

    assert on_worker(simulator, scenario, MemoryShare("256MiB")) == (0.125, 0)


def test_tensorflow_starts_with_what_is_left_and_pytorch_gives_it_up(simulator):
    require("tensorflow")

    def task():
        import tensorflow as tf
        from tensorflow.python.eager import context

        # The CPU build finds no GPU, so it is told of one.
        found = [b"/physical_device:CPU:0", b"/physical_device:GPU:0"]
        context.pywrap_tfe.TF_ListPhysicalDevices = lambda: found
        context.context()._initialize_physical_devices(reinitialize=True)
        keep("torch", 128)
        tensorflow_options()  # to read its settings is not to start it
        before = room("torch")
        tf.constant(1)
        return before, tensorflow_options()[0], room("torch")

    async def scenario(client, worker):
        return await client.task(task)

    assert on_worker(simulator, scenario, MemoryShare("256MiB")) == (120, 0.125, 0)
