"""Device values between processes with and without a GPU, and without this package."""

import asyncio
import sys
import threading

import numpy as np
import pytest
from distributed import Client, wait

from dask_gpusetup import DeviceAssignment, GPUSetup, SpillPolicy
from dask_gpusetup.compat.remote import run_remotely
from dask_gpusetup.testing import Simulator
from dask_gpusetup.transfer import decoder, sending
from tests.harness import LOOPBACK, MiB, wait_until
from tests.simulator.calls import require
from tests.store.arrays import Labelled, checksum, expected, numba_array, pattern
from tests.store.simulated import gpu_process, logged, on_gpu, spill
from tests.transfer import values
from tests.transfer.values import Opaque
from tests.transfer.workers import started

__all__ = ["gpu_process"]


@pytest.fixture(scope="module")
def simulator():
    with Simulator(1) as running:
        yield running


@pytest.fixture(scope="module")
def workers(simulator, tmp_path_factory):
    names = "gpu", "cpu", "bare-gpu", "bare-cpu"
    env = {**simulator.env, "CUDA_VISIBLE_DEVICES": None}
    with started(names, tmp_path_factory.mktemp("transfers"), env) as running:
        yield running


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
    workers, simulator, receiver, arrives_as
):
    futures = [workers.spilled(numba_array, i) for i in range(8)]
    simulator.reset_copies()
    found = [workers.result(receiver, describer(), future) for future in futures]
    assert found == [(arrives_as, expected(i)) for i in range(8)]
    made = simulator.copies(workers.pids["gpu"])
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
    if decoder.has_gpu():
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
    # An `Opaque` calls Numba as it is unpickled, and Numba's own error is the cause.
    cause = r"Labelled cannot be rebuilt.*no GPU|Error at driver init|NO_DEVICE"
    with pytest.raises(Exception, match=cause):
        workers.result(receiver, lambda x: x.array, value)
    assert workers.result(receiver, describer(), array) == ("ndarray", expected(2))

    workers.move(value, receiver)
    with pytest.raises(Exception, match=cause):
        workers.result(receiver, lambda x: x.array, value)
    assert workers.result("gpu", lambda x: checksum(x.array), value) == expected(1)


def test_the_lack_of_a_gpu_is_not_blamed_for_what_cannot_be_pickled(workers):
    lock = workers.submit("gpu", lambda: threading.Lock())
    with pytest.raises(TypeError, match=r"^Could not serialize object of type lock"):
        workers.result("cpu", lambda x: None, lock)


def test_an_array_deep_in_a_long_list_is_delivered_too(workers):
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
    with pytest.raises(Exception, match=r"Error at driver init|NO_DEVICE"):
        workers.result("cpu", lambda x: None, other)
    assert workers.result("cpu", look, nested) == ("ndarray", rows, 1)

    for value in (nested, other):
        workers.move(value, "cpu")
        assert workers.result("gpu", look, value) == ("DeviceNDArray", rows, 1)


@pytest.mark.parametrize("sender", ["gpu", "bare-gpu"])
@pytest.mark.parametrize("receiver", ["cpu", "gpu"])
def test_a_host_value_that_cannot_be_rebuilt_fails_its_task_with_the_cause(
    workers, sender, receiver
):
    sender = "cpu" if sender == receiver else sender
    broken, sound = (workers.submit(sender, make) for make in (values.Lost, dict))
    wait([broken, sound])
    with pytest.raises(ModuleNotFoundError, match="not_installed_here"):
        workers.result(receiver, lambda *inputs: None, broken, sound)
    assert workers.result(receiver, len, sound) == 0


def test_a_client_that_lacks_a_module_is_told_just_that(workers):
    for make in (values.Lost, lambda: [numba_array(1), values.Lost()]):
        with pytest.raises(ModuleNotFoundError, match="not_installed_here"):
            workers.result("gpu", make)


def test_a_client_that_refuses_pickle_is_served_as_on_stock_dask(workers):
    with Client(workers.cluster.address, deserializers=["dask", "msgpack"]) as client:
        assert client.submit(abs, -1, workers=["gpu"]).result(120) == 1


def test_a_field_that_raises_when_read_holds_up_no_reader(workers):
    for make in (values.Detached, lambda: values.Detached(numba_array(1))):
        row = workers.submit("gpu", make)
        assert type(row.result(120)) is values.Detached
        assert workers.result("cpu", type, row) is values.Detached


def test_an_error_of_the_sender_reaches_the_fetching_worker_as_it_is(workers):
    async def fetch(sender, dask_worker):
        import distributed.worker

        try:
            await distributed.worker.get_data_from_worker(dask_worker.rpc, [{}], sender)
        except TypeError as error:
            return str(error)

    assert "unhashable" in workers.run("cpu", fetch, workers.addresses["bare-gpu"])


@pytest.mark.parametrize("name", ["gpu", "bare-gpu", "cpu", "bare-cpu"])
def test_any_peer_can_say_whether_it_has_a_gpu(workers, name):
    async def ask(peer, dask_worker):
        return await run_remotely(dask_worker.rpc(peer).run, decoder.has_gpu)

    assert workers.run("gpu", ask, workers.addresses[name]) is name.endswith("gpu")


@on_gpu
async def test_a_peer_that_does_not_answer_is_logged_and_asked_again():
    from distributed import Scheduler, Worker

    asked = []

    async def run(**message):
        asked.append(message)
        raise OSError("not now")

    options = {"nthreads": 1, "dashboard": False, "memory_limit": 0, **LOOPBACK}
    async with (
        Scheduler(dashboard=False, **LOOPBACK) as scheduler,
        Worker(scheduler.address, name="a", plugins=[SpillPolicy()], **options),
        Worker(scheduler.address, name="b", **options) as peer,
        Client(scheduler.address, asynchronous=True) as client,
    ):
        peer.handlers["run"] = run
        with pytest.MonkeyPatch.context() as patch, logged() as messages:
            patch.setitem(sys.modules, "cudf", None)  # the answer matters with cuDF
            patch.setattr(sending, "_ASK_AGAIN_AFTER", -1)
            for i, make in enumerate([pattern, numba_array, numba_array]):
                value = client.submit(make, i, workers=["a"])
                assert await client.submit(checksum, value, workers=["b"]) == expected(
                    i
                )
                assert len(asked) == i  # never for a host value
    assert len(messages) == 1
    assert "does not say whether it has a GPU" in messages[0]
    assert "not now" in messages[0]


def test_values_parked_on_a_cpu_worker_by_retirement_return_to_a_gpu(workers):
    client, scheduler = workers.client, workers.cluster.scheduler
    workers.release_all()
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
    from dask_gpusetup.runtime.allocators import release_caches

    options = {"nthreads": 1, "dashboard": False, "memory_limit": 0, **LOOPBACK}
    async with (
        Scheduler(dashboard=False, **LOOPBACK) as scheduler,
        Worker(scheduler.address, name="a", **options) as sender,
        Worker(scheduler.address, name="b", **options),
        Client(scheduler.address, asynchronous=True) as client,
    ):
        await client.register_plugin(SpillPolicy(None))
        array = client.submit(numba_array, 1, 4 * MiB, workers=["a"])
        await wait(array)
        await asyncio.to_thread(spill, sender.data, array.key)  # it shares the GPU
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


def _room_before_a_fetch_over_ucx():
    from distributed import Nanny, Scheduler

    async def run():
        options = {"protocol": "ucx", "dashboard": False, **LOOPBACK}

        def nanny(name, devices):
            setup = GPUSetup(DeviceAssignment(devices), SpillPolicy(2 * MiB))
            own = setup.worker_options(name=name, nthreads=1, memory_limit=0, **options)
            return Nanny(scheduler.address, **own)

        def stored(dask_worker):
            return dask_worker.data.statistics().device_bytes

        async with (
            Scheduler(**options) as scheduler,
            nanny("gpu", None) as gpu,
            nanny("cpu", []),
            Client(scheduler.address, asynchronous=True) as client,
        ):
            await wait(arrays := client.map(numba_array, range(2), workers=["gpu"]))
            before = (await client.run(stored))[gpu.worker_address]
            # The receiver cannot know beforehand that this is not on a GPU.
            coming = client.submit(bytes, MiB // 2, workers=["cpu"])
            await client.submit(len, coming, workers=["gpu"])
            return len(arrays), before, (await client.run(stored))[gpu.worker_address]

    return asyncio.run(run())


@pytest.mark.slow
def test_over_ucx_room_is_made_before_a_fetch(simulate_gpus):
    from tests.simulator.netns import run_loopback_only

    require("distributed_ucxx")
    found = run_loopback_only(simulate_gpus(1), _room_before_a_fetch_over_ucx)
    assert found == (2, 2 * MiB, MiB)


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
