"""Values that graphs, collectives and other code use, on a real worker."""

import asyncio
import threading

import pytest
from distributed import wait
from distributed.worker import get_data_from_worker

from dask_gpusetup import CUDAContext, HealthCheck, MemoryShare, SpillPolicy, report
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.model.stage import Stage
from dask_gpusetup.runtime.gate import TaskHooks
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.testing import queue_kernel
from tests.harness import MiB
from tests.pieces.test_spill_overlap import go, pause, reached
from tests.pieces.test_spill_policy import fill, status, until, worker_with
from tests.simulator.calls import host_function, side_stream
from tests.store.arrays import checksum, expected, numba_array, pattern, synchronize
from tests.store.simulated import GPU_MEMORY, gpu_process, logged, on_gpu

__all__ = ["gpu_process"]

KEPT = {}


async def spill_all(worker):
    await asyncio.to_thread(worker.data.spill_on_demand, GPU_MEMORY)


async def fetched(worker, future):
    """The checksum of a value, as a peer gets it."""
    address = worker.address
    async with asyncio.timeout(100):
        reply = await get_data_from_worker(
            worker.rpc, [future.key], address, who=address
        )
    return checksum(reply["data"][future.key].decode())


def buffer(value):
    import cupy

    return cupy.asarray(pattern(value))


def graph_of_a_copy(source, target):
    import cupy

    stream = cupy.cuda.Stream(non_blocking=True)
    stream.begin_capture()
    target.data.copy_from_device_async(source.data, source.nbytes, stream)
    return stream.end_capture()


def with_its_buffers():
    source, target = buffer(5), buffer(0)
    return graph_of_a_copy(source, target), source, target


def replay(graph, source, target):
    source.set(pattern(9))
    synchronize()
    graph.launch()
    synchronize()
    return checksum(target)


@pytest.mark.cupy
@pytest.mark.parametrize("layout", ["one value", "taken apart", "inputs"])
@on_gpu
async def test_the_buffers_of_a_graph_stay_for_as_long_as_it_lives(layout):
    async with worker_with(SpillPolicy()) as (client, worker):
        if layout == "inputs":
            buffers = client.map(buffer, [5, 0])
            parts = [client.submit(graph_of_a_copy, *buffers), *buffers]
        else:
            whole = client.submit(with_its_buffers)
            parts = [client.submit(lambda v, i: v[i], whole, i) for i in range(3)]
        await wait(parts)
        if layout == "taken apart":
            whole.release()
            await until(lambda: whole.key not in worker.data)
        with logged():
            await spill_all(worker)
        others = client.map(buffer, [1, 2])
        await wait(others)
        assert await client.submit(replay, *parts) == expected(9)
        assert await client.gather(client.map(checksum, others)) == [
            expected(1),
            expected(2),
        ]
        assert status(worker)["staying-bytes"] == 2 * MiB
        assert "graph" in status(worker)["problems"][0]["cause"]

        if layout != "one value":
            graph = parts.pop(0)
            graph.release()
            await until(lambda: graph.key not in worker.data)
            await spill_all(worker)
            assert status(worker)["device-bytes"] == 0


def join_a_collective(name, array):
    """Read an array, and queue work that ends only once another rank has it too."""
    with driver.current_context():
        KEPT[name] = host_function(side_stream(), lambda *_: pause(name))


@pytest.mark.parametrize("nthreads", [1, 2])
@on_gpu
async def test_a_peer_can_fetch_what_a_collective_only_reads(nthreads):
    name = f"collective {nthreads}"
    async with worker_with(SpillPolicy(), nthreads=nthreads) as (client, worker):
        (array,) = await fill(client, 1)
        await client.submit(join_a_collective, name, array)
        await reached(name)
        try:
            await client.submit(len, array)  # a later reader's fence covers it too
            assert await fetched(worker, array) == expected(0)
        finally:
            go(name)


def write(seed, array=None):
    target = KEPT["array"] if array is None else array
    driver.bind_thread()
    queue_kernel(0.3, {target.__cuda_array_interface__["data"][0]: pattern(seed)})


def make_and_keep():
    return KEPT.setdefault("array", numba_array(1))


@on_gpu
async def test_a_peer_gets_what_the_default_stream_writes_by_whatever_name():
    async with worker_with(SpillPolicy()) as (client, worker):
        (own,), kept = await fill(client, 1), client.submit(make_and_keep)
        await client.submit(write, 2, own)
        assert await fetched(worker, own) == expected(2)
        for seed in (3, 4):
            await wait(kept)
            await client.submit(write, seed)
            assert await fetched(worker, kept) == expected(seed)
            await spill_all(worker)
        KEPT.clear()


def cached_model():
    KEPT["model"] = {"weights": numba_array(1, 70 * MiB)}
    return KEPT["model"]


@on_gpu
async def test_a_cached_model_that_is_also_a_result_works_and_is_reported():
    async with worker_with(SpillPolicy()) as (client, worker):
        await wait(model := client.submit(cached_model))
        arrays = await fill(client, 12, nbytes=8 * MiB)
        for _ in range(2):
            use = client.submit(lambda m: checksum(m["weights"]), model, pure=False)
            assert await use == expected(1, 70 * MiB)
        text = " ".join(str(await report(client)).split())
        assert "70.00 MiB cannot be spilled, since other code also holds a dict" in text
        assert status(worker)["spill-count"] >= len(arrays) - 4
        KEPT.clear()


def hidden_among_records(seed):
    records = [{"id": n, "inputs": {"x": None}} for n in range(5000)]
    records[1234]["inputs"]["x"] = numba_array(seed)
    return records


@on_gpu
async def test_a_lone_array_in_a_large_result_is_counted_at_once():
    async with worker_with(SpillPolicy()) as (client, worker):
        await wait(results := client.map(hidden_among_records, range(3)))
        assert status(worker)["device-bytes"] == len(results) * MiB


@on_gpu
async def test_hooks_keep_their_order_and_leave_nothing_however_often_pieces_change():
    def noting(name):
        def on_thread(call, ticket):
            order.append((name, threading.get_ident() != loop_thread))
            return call()

        return TaskHooks(on_thread=on_thread)

    order, loop_thread = [], threading.get_ident()
    pieces = CUDAContext(), HealthCheck(), MemoryShare(), SpillPolicy()
    async with worker_with(*pieces) as (client, worker):
        patches = worker.execute, worker.executor.submit
        for limit in range(1, 4):
            await client.register_plugin(SpillPolicy(limit * MiB), name="spill-policy")
        assert patches == (worker.execute, worker.executor.submit)
        gate = WorkerRuntime.of(worker).gate
        with (
            gate.hooked(Stage.DEFAULT, noting("late")),
            gate.hooked(Stage.DEVICE, noting("early")),
        ):
            assert await client.submit(abs, -1) == 1
        assert order == [("early", True), ("late", True)]
        for piece in reversed(pieces):
            await client.unregister_worker_plugin(piece.section)
        assert "execute" not in vars(worker)
        assert "submit" not in vars(worker.executor)
        assert worker.handlers["get_data"] == worker.get_data
