"""Device values between processes with and without a GPU, and without this package."""

import asyncio
import threading

import numpy as np
import pytest
from distributed import Client, wait

from dask_gpusetup import DeviceAssignment, GPUSetup, SpillPolicy
from dask_gpusetup.transfer.handlers import has_gpu
from tests.harness import LOOPBACK, Cluster, MiB, wait_until
from tests.simulator.calls import require
from tests.store.arrays import Labelled, Opaque, checksum, expected, numba_array
from tests.store.simulated import gpu_process, on_gpu

__all__ = ["gpu_process"]

# The receivers' tasks are lambdas and builtins, as they cannot import the tests either.
WITHOUT_PACKAGE = "import sys; sys.modules['dask_gpusetup'] = None"


class Workers:
    """Workers by name: `gpu`, `cpu` with the piece; `bare-gpu`, `bare-cpu` without."""

    def __init__(self, cluster, simulator):
        self.cluster, self.client, self.simulator = cluster, cluster.client, simulator
        self.pids = {}
        spill = SpillPolicy(2 * MiB)
        for name, setup in {
            "gpu": GPUSetup(DeviceAssignment(), spill),
            "cpu": GPUSetup(DeviceAssignment(devices=[]), spill),
        }.items():
            env = setup.worker_options()["env"]
            self.start(name, "dask_gpusetup", env)
        self.start("bare-gpu", WITHOUT_PACKAGE, {})
        self.start("bare-cpu", WITHOUT_PACKAGE, {"CUDA_VISIBLE_DEVICES": ""})
        cluster.wait_for(4)
        self.addresses = dict(cluster.scheduler.aliases)

    def start(self, name, preload, env):
        flags = ("--name", name, "--preload", preload)
        command = self.cluster.worker(*flags, env={**self.simulator.env, **env})
        self.pids[name] = command.process.pid

    def submit(self, name, function, *args):
        return self.client.submit(function, *args, workers=[name], pure=False)

    def result(self, name, function, *args):
        return self.submit(name, function, *args).result(120)

    def spilled(self, function, *args):
        """A future on `gpu` whose value has left the device."""
        future = self.submit("gpu", function, *args)
        wait(future)
        self.client.run(
            lambda dask_worker: dask_worker.data.spill_on_demand(2**30),
            workers=[self.addresses["gpu"]],
        )
        return future

    def move(self, future, name):
        """Leave the only copy of a value on one worker."""
        scheduler, address = self.cluster.scheduler, self.addresses[name]
        holders = self.client.who_has([future])[future.key]
        self.client.sync(scheduler.gather_on_worker, address, {future.key: holders})
        for holder in set(holders) - {address}:
            self.client.sync(scheduler.delete_worker_data, holder, [future.key], "test")
        assert self.client.who_has([future])[future.key] == (address,)


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    from dask_gpusetup.testing import Simulator
    from tests.conftest import ROOT

    directory = tmp_path_factory.mktemp("transfers")
    with (
        pytest.MonkeyPatch.context() as patch,
        Simulator(1) as simulator,
        Cluster(directory) as cluster,
    ):
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.setenv("DASK_TEMPORARY_DIRECTORY", str(directory))
        yield Workers(cluster, simulator)


def describer():
    def describe(array):
        import zlib

        host = array.copy_to_host() if hasattr(array, "copy_to_host") else array
        return type(array).__name__, zlib.crc32(host.tobytes())

    return describe


@pytest.mark.parametrize(
    ("receiver", "arrives_as"),
    [("bare-gpu", "DeviceNDArray"), ("cpu", "ndarray"), ("bare-cpu", "ndarray")],
)
def test_arrays_arrive_and_spilled_ones_cost_the_sender_no_copy(
    workers, receiver, arrives_as
):
    futures = [workers.spilled(numba_array, i) for i in range(8)]
    workers.simulator.reset_copies()
    found = [workers.result(receiver, describer(), future) for future in futures]
    assert found == [(arrives_as, expected(i)) for i in range(8)]
    made = workers.simulator.copies(workers.pids["gpu"])
    assert (made.to_host, made.to_device) == (0, 0)

    on_device = workers.submit("gpu", numba_array, 9)
    assert workers.result(receiver, describer(), on_device) == (arrives_as, expected(9))


def assorted():
    from numba import cuda

    square = cuda.to_device(np.arange(64.0).reshape(8, 8))
    fortran = cuda.to_device(np.asfortranarray(np.arange(6).reshape(2, 3)))
    return {"count": 3, "views": (square[1:, ::2], square[:0]), "twice": [fortran] * 2}


def test_containers_and_layouts(workers):
    def to_lists(value):
        arrays = [*value["views"], *value["twice"]]
        assert arrays[2] is arrays[3]
        return [
            (a.copy_to_host() if hasattr(a, "copy_to_host") else a).tolist()
            for a in arrays[:3]
        ]

    wanted = [
        np.arange(64.0).reshape(8, 8)[1:, ::2].tolist(),
        [],
        [[0, 1, 2], [3, 4, 5]],
    ]
    for future in (workers.spilled(assorted), workers.submit("gpu", assorted)):
        assert to_lists(future.result(120)) == wanted
        for name in ("cpu", "bare-gpu"):
            assert workers.result(name, to_lists, future) == wanted


@pytest.mark.parametrize("direct", [False, True])
def test_a_client_without_a_gpu(workers, direct):
    from dask_gpusetup.transfer import arrival

    if arrival.has_gpu():
        pytest.skip("this process has a GPU")
    array = workers.spilled(numba_array, 1)
    other = workers.submit("gpu", lambda: [Labelled("a", numba_array(2))])
    with pytest.raises(TypeError, match=r"tests\.store\.arrays\.Labelled"):
        workers.client.gather(other, direct=direct)
    found = workers.client.gather(array, direct=direct)
    assert (type(found), checksum(found)) == (np.ndarray, expected(1))


@pytest.mark.parametrize("receiver", ["cpu", "bare-cpu"])
@pytest.mark.parametrize("kind", ["Labelled", "Opaque"])
def test_anything_else_fails_its_task_alone_and_is_not_lost(workers, receiver, kind):
    make = {"Labelled": lambda array: Labelled("a", array), "Opaque": Opaque}[kind]
    value = workers.submit("gpu", lambda: make(numba_array(1)))
    array = workers.submit("gpu", numba_array, 2)
    with pytest.raises(TypeError, match=rf"arrays\.{kind} cannot be rebuilt.*no GPU"):
        workers.result(receiver, lambda x: x.array, value)
    assert workers.result(receiver, describer(), array) == ("ndarray", expected(2))

    workers.move(value, receiver)
    assert workers.result("gpu", lambda x: checksum(x.array), value) == expected(1)


def test_the_lack_of_a_gpu_is_not_blamed_for_what_cannot_be_pickled(workers):
    lock = workers.submit("gpu", lambda: threading.Lock())
    with pytest.raises(TypeError, match=r"^Could not serialize object of type lock"):
        workers.result("cpu", lambda x: None, lock)


def test_an_array_that_a_glance_misses_is_delivered_too(workers):
    value = workers.submit("gpu", lambda: [0, numba_array(1), *range(10_000)])
    assert checksum(value.result(120)[1]) == expected(1)


@pytest.mark.parametrize("moved", [False, True], ids=["fetched", "rebalanced"])
def test_a_cpu_worker_copes_with_a_sender_that_has_no_set_up(workers, moved):
    def make(in_object):
        from numba import cuda

        class NeedsGPU:
            def __reduce__(self):
                return cuda.to_device, (array.copy_to_host(),)

        array = cuda.to_device(np.arange(6).reshape(2, 3))
        return {"a": [NeedsGPU() if in_object else array, 1]}

    def look(value):
        array, one = value["a"]
        host = array.copy_to_host() if hasattr(array, "copy_to_host") else array
        return type(array).__name__, host.tolist(), one

    rows = [[0, 1, 2], [3, 4, 5]]
    nested, other = (workers.submit("bare-gpu", make, flag) for flag in (False, True))
    wait([nested, other])
    if moved:
        workers.move(nested, "cpu")
        workers.move(other, "cpu")
    with pytest.raises(TypeError, match=r"cannot be rebuilt.*no GPU"):
        workers.result("cpu", lambda x: None, other)
    assert workers.result("cpu", look, nested) == ("ndarray", rows, 1)

    for value in (nested, other):
        workers.move(value, "cpu")
        assert workers.result("gpu", look, value) == ("DeviceNDArray", rows, 1)


def test_a_peer_is_asked_whether_it_has_a_gpu(workers):
    async def ask(peers, dask_worker):
        return {name: await has_gpu(dask_worker, peers[name]) for name in peers}

    (answers,) = workers.client.run(
        ask, workers.addresses, workers=[workers.addresses["gpu"]]
    ).values()
    assert answers == {"gpu": True, "bare-gpu": True, "cpu": False, "bare-cpu": False}


def test_values_parked_on_a_cpu_worker_by_retirement_return_to_a_gpu(workers):
    client, scheduler = workers.client, workers.cluster.scheduler
    values = [
        workers.spilled(numba_array, 0),
        workers.submit("gpu", numba_array, 1),
        workers.submit("gpu", lambda: Labelled("a", numba_array(2))),
        workers.submit("gpu", lambda: Opaque(numba_array(3))),
    ]
    wait(values)
    runs = [scheduler.tasks[value.key].run_id for value in values]

    def set_status(names, status):
        def change(dask_worker):
            dask_worker.status = type(dask_worker.status)[status]

        client.run(change, workers=[workers.addresses[name] for name in names])

    set_status(["bare-gpu", "bare-cpu"], "paused")  # so that they take no replica
    try:
        wait_until(lambda: len(scheduler.running) == 2)
        gpu, cpu = workers.addresses["gpu"], workers.addresses["cpu"]
        assert client.retire_workers([gpu], close_workers=False, remove=False)
        keys = [value.key for value in values]
        client.sync(scheduler.delete_worker_data, gpu, keys, "test")
        assert set(client.who_has(values).values()) == {(cpu,)}
    finally:
        set_status(["gpu", "bare-gpu", "bare-cpu"], "running")
        workers.cluster.wait_for(4)

    assert workers.result("cpu", describer(), values[0]) == ("ndarray", expected(0))
    describe = describer()
    found = workers.result(
        "gpu", lambda xs: [describe(getattr(x, "array", x)) for x in xs], values
    )
    assert found == [("DeviceNDArray", expected(i)) for i in range(4)]
    assert [scheduler.tasks[key].run_id for key in keys] == runs


@on_gpu
async def test_a_value_that_arrives_at_a_full_gpu_waits_on_the_host():
    from distributed import Scheduler, Worker

    from dask_gpusetup.hardware.cuda import copies, driver
    from dask_gpusetup.spill.registry import release_caches

    options = {"nthreads": 1, "dashboard": False, "memory_limit": 0, **LOOPBACK}
    async with (
        Scheduler(dashboard=False, **LOOPBACK) as scheduler,
        Worker(scheduler.address, name="a", **options),
        Worker(scheduler.address, name="b", **options),
        Client(scheduler.address, asynchronous=True) as client,
    ):
        await client.register_plugin(SpillPolicy(None))
        array = client.submit(numba_array, 1, 4 * MiB, workers=["a"])
        await wait(array)
        release_caches()
        neighbour = copies.allocate_device(driver.free_memory() - MiB)
        with pytest.raises(Exception, match=r"(?i)out.of.memory"):
            await client.submit(checksum, array, workers=["b"], pure=False)
        del neighbour
        found = await client.submit(checksum, array, workers=["b"], pure=False)
        assert found == expected(1, 4 * MiB)


@on_gpu
async def test_within_a_process_values_pass_as_they_are():
    from distributed import Scheduler, Worker

    options = {
        "protocol": "inproc",
        "dashboard": False,
        "dashboard_address": "127.0.0.1:0",
    }
    async with (
        Scheduler(**options) as scheduler,
        Worker(scheduler.address, nthreads=1, **options),
        Client(scheduler.address, asynchronous=True) as client,
    ):
        await client.register_plugin(SpillPolicy(MiB))
        arrays = await client.gather(client.map(numba_array, range(3)))
        assert list(map(checksum, arrays)) == list(map(expected, range(3)))


def _over_ucx():
    from distributed import Nanny, Scheduler

    async def run():
        options = {"protocol": "ucx", "dashboard": False, **LOOPBACK}

        def nanny(name, devices):
            setup = GPUSetup(DeviceAssignment(devices), SpillPolicy(MiB))
            own = setup.worker_options(name=name, nthreads=1, memory_limit=0, **options)
            return Nanny(scheduler.address, **own)

        async with (
            Scheduler(**options) as scheduler,
            nanny("gpu", None),
            nanny("cpu", []),
            Client(scheduler.address, asynchronous=True) as client,
        ):
            arrays = client.map(numba_array, range(2), workers=["gpu"])
            await wait(arrays)  # one is spilled, and one on the device
            return await client.gather(client.map(describer(), arrays, workers=["cpu"]))

    return asyncio.run(run())


@pytest.mark.slow
def test_over_ucx_a_cpu_worker_is_sent_no_device_frames(simulate_gpus):
    from tests.simulator.netns import run_loopback_only

    require("distributed_ucxx")
    found = run_loopback_only(simulate_gpus(1), _over_ucx)
    assert found == [("ndarray", expected(i)) for i in range(2)]
