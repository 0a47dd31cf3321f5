"""Within a host, device data passes through memory, and is uploaded ahead."""

import glob
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from distributed import Event, wait

from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.limits import Limit
from dask_gpusetup.testing import Simulator
from dask_gpusetup.transfer import sending, shared_memory
from dask_gpusetup.transfer.encoder import Recipient
from tests.harness import MiB, wait_until
from tests.store.arrays import checksum, expected, numba_array
from tests.store.in_flight import copies_in_flight
from tests.store.simulated import gpu_process, on_gpu, put
from tests.transfer.workers import started

__all__ = ["gpu_process"]
SIZE = MiB // 2


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    names = "gpu", "peer", "cpu", "bare-gpu"
    with Simulator(2) as simulator:
        env = {**simulator.env, "CUDA_VISIBLE_DEVICES": None}
        with started(names, tmp_path_factory.mktemp("shared"), env) as running:
            yield running


def part_by_socket(workers, value, receiver):
    """Have a receiver check a value of seed 1; return how much of it used a socket."""

    def check(array):
        import zlib

        host = array.copy_to_host() if hasattr(array, "copy_to_host") else array
        return zlib.crc32(host.tobytes())

    wait(value)
    before = workers.socket_bytes("gpu")
    if receiver == "client":
        assert check(value.result()) == expected(1, 4 * MiB)
    else:
        assert workers.result(receiver, check, value) == expected(1, 4 * MiB)
    return (workers.socket_bytes("gpu") - before) / (4 * MiB)


@pytest.mark.parametrize("receiver", ["peer", "cpu"])
@pytest.mark.parametrize("to_disk", [False, True])
def test_a_spilled_value_does_not_cross_the_socket(workers, receiver, to_disk):
    value = workers.spilled(numba_array, 1, 4 * MiB, to_disk=to_disk)
    assert part_by_socket(workers, value, receiver) < 0.01
    sent = workers.run(
        "gpu", lambda dask_worker: sending.sent_through_host(dask_worker)
    )
    assert sent[workers.addresses[receiver]] >= 4 * MiB


@pytest.mark.parametrize("receiver", ["bare-gpu", "client"])
def test_a_stock_worker_and_a_client_stay_on_the_socket(workers, receiver):
    value = workers.submit("gpu", numba_array, 1, 4 * MiB)
    assert part_by_socket(workers, value, receiver) > 1


def test_many_small_arrays_do_not_cross_the_socket(workers):
    arrays = workers.submit("gpu", lambda: [numba_array(i, 2**15) for i in range(32)])
    wait(arrays)
    before = workers.socket_bytes("gpu")
    found = workers.result("peer", lambda each: list(map(checksum, each)), arrays)
    assert found == [expected(i, 2**15) for i in range(32)]
    assert workers.socket_bytes("gpu") - before < 0.01 * MiB


def test_a_host_value_stays_on_the_socket(workers):
    from tests.store.arrays import pattern

    value = workers.submit("gpu", pattern, 1, 4 * MiB)
    assert part_by_socket(workers, value, "peer") > 1


def test_a_values_host_part_is_not_counted_or_shared_as_device_data(workers):
    def sent():
        found = workers.run(
            "gpu", lambda dask_worker: sending.sent_through_host(dask_worker)
        )
        return found.get(workers.addresses["peer"], 0), workers.socket_bytes("gpu")

    value = workers.submit("gpu", lambda: (numba_array(1, 16), np.ones(MiB, "u1")))
    wait(value)
    before = sent()
    assert workers.result("peer", lambda pair: pair[1].sum(), value) == MiB
    device, socket = np.subtract(sent(), before)
    assert (device, socket > MiB) == (16, True)


def test_a_worker_of_another_user_stays_on_the_socket(workers):
    def become(user):
        from dask_gpusetup.transfer import shared_memory

        real = os.geteuid
        os.geteuid = lambda: real() + user
        shared_memory.neighbourhood.cache_clear()
        shared_memory.neighbourhood()
        os.geteuid = real

    workers.run("cpu", become, 1)
    try:
        value = workers.submit("gpu", numba_array, 1, 4 * MiB)
        assert part_by_socket(workers, value, "cpu") > 1
    finally:
        workers.run("cpu", become, 0)


def test_another_container_is_another_neighbourhood():
    code = "from dask_gpusetup.transfer.shared_memory import *; print(neighbourhood())"
    command = [sys.executable, "-c", code]
    apart = ["unshare", "--pid", "--fork", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*apart, "true"]).returncode:
        pytest.skip("this user may not make a PID namespace")
    own = shared_memory.neighbourhood()
    assert subprocess.check_output(command, text=True).strip() == own
    assert subprocess.check_output(apart + command, text=True).strip() != own


def test_after_a_failed_read_the_value_and_the_connection_use_the_socket(workers):
    def fail_once():
        from dask_gpusetup.transfer import shared_memory

        def refuse(*args):
            shared_memory.read = read
            raise RuntimeError("no new thread can start")

        read, shared_memory.read = shared_memory.read, refuse

    async def reconnect(sender, dask_worker):
        for comm in list(dask_worker.rpc.available[sender]):
            await comm.close()

    def part():
        return part_by_socket(
            workers, workers.submit("gpu", numba_array, 1, 4 * MiB), "cpu"
        )

    workers.run("cpu", reconnect, workers.addresses["gpu"])
    workers.run("cpu", fail_once)
    assert min(part(), part()) > 1
    workers.run("cpu", reconnect, workers.addresses["gpu"])
    assert part() < 0.01


@pytest.mark.parametrize("sender", ["gpu", "bare-gpu"])
def test_the_next_inputs_are_uploaded_beside_a_running_kernel(workers, sender):
    def read(array, name):
        from tests.gpu.kernels import queue_kernel

        if name:
            queue_kernel(3)
            Event(f"{name}-runs").set()
            Event(name).wait()
        return checksum(array)

    def is_ahead_of_kernel(key, dask_worker):
        from dask_gpusetup.hardware.cuda import driver

        with driver.current_context():
            is_busy = bool(driver.api().cuStreamQuery(0)[0])
        return dask_worker.data.is_device_value(key) and (
            "beside" if is_busy else "after"
        )

    def make(seed):
        import numpy
        from numba import cuda

        return cuda.to_device(numpy.full(SIZE, seed, "u1"))

    client = workers.client
    arrays = [workers.submit(sender, make, seed) for seed in range(3)]
    wait(arrays)
    holders = {array.key: [workers.addresses[sender]] for array in arrays}
    scheduler, peer = workers.cluster.scheduler, workers.addresses["peer"]
    client.sync(scheduler.gather_on_worker, peer, holders)
    workers.result("peer", read, arrays[0], None)  # so that such tasks are known
    blocker = workers.submit("peer", lambda: Event(f"{sender}-queued").wait())
    reads = [
        client.submit(read, array, name, workers=["peer"], priority=priority)
        for array, name, priority in [(arrays[1], sender, -1), (arrays[2], None, -2)]
    ]
    wait_until(
        lambda: (
            workers.run("peer", lambda dask_worker: len(dask_worker.state.ready)) == 2
        )
    )
    Event(f"{sender}-queued").set()
    Event(f"{sender}-runs").wait(60)
    try:
        wait_until(lambda: workers.run("peer", is_ahead_of_kernel, arrays[2].key))
        assert workers.run("peer", is_ahead_of_kernel, arrays[2].key) == "beside"
    finally:
        Event(sender).set()
    wanted = [checksum(np.full(SIZE, seed, "u1")) for seed in (1, 2)]
    assert client.gather([blocker, *reads]) == [True, *wanted]


def lent(nbytes=MiB):
    """A store, its loan of an array that is on the device, and what describes that."""
    store = DeviceStore({}, Limit(None))
    put(store, "x", numba_array(1, nbytes))
    value = sending.outgoing(store, Recipient(is_neighbour=True), "x").encoded
    loan = shared_memory.Loan(shared_memory.Lender(store.buffers, MiB // 2))
    return store, loan, loan.lend({"x": value})


@on_gpu
def test_bytes_from_the_device_go_straight_into_shared_memory():
    store, loan, described = lent()
    (value,) = shared_memory.read(described, store.buffers, False).values()
    assert checksum(value.decode()) == expected(1)
    loan.end()
    assert store.buffers.idle_bytes < 2 * MiB


@on_gpu
def test_open_loans_copy_no_more_than_their_limit():
    store = DeviceStore({}, Limit(None))
    put(store, "spilled", numba_array(1))
    store.spill_on_demand(MiB)
    put(store, "resident", numba_array(2))
    lender = shared_memory.Lender(store.buffers, 3 * MiB // 2)
    first, second, third = (shared_memory.Loan(lender) for _ in range(3))

    def keys_lent(loan):
        to = Recipient(is_neighbour=True)
        values = {key: sending.outgoing(store, to, key).encoded for key in store}
        return set(shared_memory.read(loan.lend(values), store.buffers, False))

    assert keys_lent(first) == {"spilled", "resident"}
    assert keys_lent(second) == {"resident"}
    first.end()
    assert keys_lent(third) == {"spilled", "resident"}


@on_gpu
def test_a_child_that_is_forked_during_a_read_holds_no_shared_memory():
    store, _loan, described = lent()
    take, statuses = store.buffers.take, []

    def fork_and_take(nbytes):
        if not (pid := os.fork()):
            links = [os.path.realpath(p) for p in glob.glob("/proc/self/fd/*")]
            os._exit(described["file"][2] in str(links))
        statuses.append(os.waitpid(pid, 0)[1])
        return take(nbytes)

    store.buffers.take = fork_and_take
    shared_memory.read(described, store.buffers, True)
    assert statuses == [0]


@on_gpu
def test_a_loan_that_has_ended_cannot_be_read():
    store, loan, described = lent()
    loan.end()
    with pytest.raises(OSError, match="taken its memory back"):
        shared_memory.read(described, store.buffers, False)
    store.buffers.shrink(float("inf"))
    with pytest.raises(OSError, match=r"no longer the sender's|No such file"):
        shared_memory.read(described, store.buffers, False)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@on_gpu
def test_no_other_user_can_read_shared_memory():
    _, _loan, described = lent()
    pid, fd, _ = described["file"]
    command = ["head", "-c1", f"/proc/{pid}/fd/{fd}"]
    assert subprocess.run(command, capture_output=True).returncode == 0
    assert b"denied" in subprocess.run(command, capture_output=True, user=65534).stderr


@pytest.mark.parametrize("fate", ["deleted", "replaced", "copy fails"])
@on_gpu
def test_an_upload_that_is_overtaken_leaves_nothing_behind(fate):
    source, store = (DeviceStore({}, Limit(None)) for _ in range(2))

    def arrived(seed):
        put(source, seed, numba_array(seed))
        return sending.outgoing(source, Recipient(), seed).encoded

    store["x"], other = arrived(1), arrived(2)
    assert store.tasks.lookahead.prefetcher.allocate(["x"], {}) == ["x"]
    assert store.statistics().device_bytes == MiB
    with copies_in_flight() as flight:
        if fate == "deleted":
            del store["x"]
        elif fate == "replaced":
            store["x"] = other
        else:
            flight.fault = MemoryError("no")
        store.tasks.lookahead.prefetcher.fill(["x"])
    assert store.statistics().device_bytes == 0
    if fate != "deleted":
        assert checksum(store["x"]) == expected(2 if fate == "replaced" else 1)
