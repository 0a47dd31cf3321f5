"""A real worker is put into each bad state, and a report must say so, with a fix."""

import json
import sys

from distributed import Client, Event, LocalCluster, wait

from dask_gpusetup import report
from dask_gpusetup.testing import SimulatedGPU, queue_kernel
from tests.diagnostics.commands import gpusetup
from tests.diagnostics.test_metrics import device_array, scrape
from tests.harness import LOOPBACK, PRELOAD, MiB, wait_until
from tests.on_worker import UPSTREAM, driver_backed
from tests.simulator.calls import allocate, cu, error, ok, side_stream, use_gpu

PATIENT = 120
POOL = {"rmm-pool": {"size": "128MiB", "upstream": UPSTREAM, "libraries": []}}
HOG = """
import signal
from tests.simulator.calls import allocate, use_gpu
use_gpu(), allocate(700 * 2**20), print("holding", flush=True), signal.pause()
"""


def profile(*sections, **settings):
    """The flags of a worker with just these pieces."""
    pieces = dict.fromkeys(sections, True) | settings
    return *PRELOAD, "--gpu-profile", json.dumps({"extends": False, **pieces})


def problems(cluster):
    found = report(cluster.client, PATIENT).problems
    assert all(problem.fix for problem in found)
    return {problem.topic: problem for problem in found}


def only(cluster, topic):
    """Wait for a problem, which must then be the only one."""
    found = wait_until(lambda: topic in (now := problems(cluster)) and now, topic)
    assert list(found) == [topic]
    return found[topic]


def becomes_healthy(cluster):
    wait_until(lambda: not problems(cluster), "a healthy cluster")


def run(cluster, function, *args):
    [result] = cluster.client.run(function, *args).values()
    return result


def hold(nbytes):
    use_gpu()
    return allocate(nbytes)


def release(pointer):
    ok(cu.cuMemFree(pointer))


def poison():
    queue_kernel(error=700)
    return cu.cuCtxSynchronize()[0].name


def set_pause(fraction, dask_worker):
    dask_worker.memory_manager.memory_pause_fraction = fraction


def test_a_worker_among_neighbours(simulate_gpus, cluster):
    sim = simulate_gpus(1)
    cluster.worker(
        *profile("device-assignment", "cuda-context"),
        *("--workers-per-gpu", "2", "--memory-limit", "8GiB", "--name", "w"),
    )
    cluster.wait_for(1)
    assert problems(cluster) == {}

    run(cluster, set_pause, 0.001)
    paused = only(cluster, "paused")
    assert "worker w is paused" in paused.message
    assert "of its 8.00 GiB of RAM" in paused.message
    assert "--memory-limit" in paused.fix
    run(cluster, set_pause, 0.99)
    becomes_healthy(cluster)

    # A little more than the share is what a context beside a full pool takes.
    some = run(cluster, hold, 550 * MiB)
    assert problems(cluster) == {}
    more = run(cluster, hold, 250 * MiB)
    assert only(cluster, "over its share").message.startswith(
        "worker w holds 800.00 MiB of GPU 0"
    )
    run(cluster, release, some), run(cluster, release, more)

    hog = cluster.run(sys.executable, "-c", HOG)
    wait_until(lambda: "holding" in hog.output)
    held = only(cluster, "GPU held by others")
    assert "other processes hold 700.00 MiB of the 1.00 GiB of GPU 0" in held.message
    assert f"PID {hog.process.pid} has 700.00 MiB" in held.message
    hog.kill()
    becomes_healthy(cluster)

    options = {"scheduler_kwargs": {"dashboard": False}, **LOOPBACK}
    with LocalCluster(n_workers=0, **options) as other, Client(other) as its_client:
        # One is known by its claim alone, and the other by its process alone.
        flags = (*profile("device-assignment"), "--workers-per-gpu", "2")
        claimant = cluster.worker(other.scheduler_address, *flags, address=False)
        stock = cluster.worker(other.scheduler_address, "--name", "s", address=False)
        its_client.wait_for_workers(2, timeout=PATIENT)
        assert only(cluster, "other cluster").message.endswith(
            "besides w, 1 worker(s) of another cluster, or still to join this one"
        )
        its_client.submit(hold, MiB, workers=["s"]).result()
        claimant.kill()
        assert f"PID {stock.process.pid} has" in only(cluster, "other cluster").message
        stock.kill()
    becomes_healthy(cluster)

    sim.damage_memory(0)
    assert "uncorrectable ECC errors" in only(cluster, "faulty GPU").message
    sim.reset_gpu(0)
    becomes_healthy(cluster)

    assert cluster.client.submit(poison).result() == "CUDA_ERROR_ILLEGAL_ADDRESS"
    dead = only(cluster, "dead context")
    assert "worker w is dead (CUDA_ERROR_ILLEGAL_ADDRESS)" in dead.message
    done = gpusetup("status", cluster.address, "--timeout", PATIENT)
    assert done.stdout.endswith(f"Fault: {dead.message}.\n  Fix: {dead.fix}.\n")


def test_a_stock_worker_is_sent_code_once_and_can_be_dead_too(simulator, cluster):
    command = cluster.worker()
    cluster.wait_for(1)
    assert list(problems(cluster)) == ["no set-up"]
    cluster.client.submit(hold, MiB).result()
    assert list(problems(cluster)) == ["no set-up"]
    cluster.client.submit(poison).result()
    assert list(problems(cluster)) == ["dead context", "no set-up"]
    assert command.output.count("Run out-of-band function") == 1


def capture_beside_a_long_kernel():
    """Return how the capture has ended, and whether the kernel still runs."""
    use_gpu()
    busy, captured = side_stream(), side_stream()
    queue_kernel(3600, stream=busy)
    ok(cu.cuStreamBeginCapture(captured, cu.CUstreamCaptureMode(0)))  # global
    Event("capturing").set()
    Event("read").wait()
    return error(cu.cuStreamEndCapture(captured)), error(cu.cuStreamQuery(busy))


def read_like_an_async_pool(dask_worker):
    """RMM's own async resource needs a real GPU, so lend the pool one of the driver."""
    use_gpu()
    pool = dask_worker.extensions["gpusetup"].memory.pool
    assert pool._driver_pool is None
    pool._driver_pool = ok(cu.cuDeviceGetDefaultMemPool(0))


def test_readers_neither_void_a_capture_nor_wait_for_the_gpu(simulator, cluster):
    cluster.worker(*PRELOAD, "--gpu-profile", json.dumps(POOL))
    [address] = cluster.wait_for(1)
    run(cluster, read_like_an_async_pool)
    task = cluster.client.submit(capture_beside_a_long_kernel)
    assert Event("capturing").wait(PATIENT)

    found = report(cluster.client, PATIENT)
    assert (found.problems, found.workers[0]["pool"]["reserved"]) == ([], 0)
    wait_until(lambda: report(cluster.client, PATIENT).workers[0]["context"] == "alive")
    assert "dask_gpusetup_pool_reserved_bytes" in scrape(cluster, address)
    cluster.client.run(heartbeat)
    assert {"gpusetup", "rmm"} <= cluster.scheduler.workers[address].metrics.keys()

    Event("read").set()
    assert task.result(PATIENT) == ("CUDA_SUCCESS", "NOT_READY")


async def heartbeat(dask_worker):
    await dask_worker.heartbeat()


def install_own_resource():
    from rmm import mr

    mr.set_per_device_resource(0, driver_backed())


def test_a_leak_and_a_displaced_pool(simulate_gpus, cluster):
    sim = simulate_gpus(1)
    cluster.worker(*PRELOAD, "--gpu-profile", json.dumps(POOL), "--name", "w")
    cluster.wait_for(1)
    assert problems(cluster) == {}

    pointers = cluster.client.gather(
        cluster.client.map(hold, [40 * MiB] * 18, pure=False)
    )
    leak = only(cluster, "leak")
    assert leak.message.startswith("on worker w, its memory grows with its tasks")
    cluster.client.gather(cluster.client.map(release, pointers))
    becomes_healthy(cluster)

    assert sim.used_memory(0) == 128 * MiB
    run(cluster, install_own_resource)
    displaced = only(cluster, "displaced pool")
    assert "of worker w with a CallbackMemoryResource" in displaced.message
    wait_until(lambda: sim.used_memory(0) == 0)


def test_spilling_that_takes_most_of_the_time(simulate_gpus, cluster):
    simulate_gpus([SimulatedGPU(copy_rate="2MiB")])
    cluster.worker(*PRELOAD, "--device-memory-limit", "5MiB", "--name", "w")
    cluster.wait_for(1)
    # Importing Numba in a task would count as work, for as long as this host takes.
    run(cluster, lambda: len(device_array(0)))
    arrays, last = cluster.client.map(device_array, range(2)), None
    for array in arrays * 100:
        last = cluster.client.submit(lambda a, _: len(a), array, last, pure=False)
    assert "worker w has lately spent" in only(cluster, "mostly spilling").message


def test_spilling_that_keeps_failing_and_a_reset_context(simulate_gpus, cluster):
    simulate_gpus(1)
    memory = "DASK_DISTRIBUTED__WORKER__MEMORY__"
    cluster.worker(
        *profile("device-assignment", "cuda-context", "spill-policy"),
        *("--device-memory-limit", "5MiB", "--memory-limit", "8GiB", "--name", "w"),
        env={f"{memory}TARGET": "0.001", f"{memory}MAX_SPILL": "1B"},
    )
    cluster.wait_for(1)
    arrays = cluster.client.map(device_array, range(8))
    wait(arrays)
    failing = only(cluster, "spilling fails")
    assert "on worker w, and still does" in failing.message
    assert "max-spill" in failing.message
    cluster.client.cancel(arrays)
    becomes_healthy(cluster)

    run(cluster, lambda: ok(cu.cuDevicePrimaryCtxReset(0)))
    assert "has been reset" in only(cluster, "dead context").message
    # A library makes a new context at its next call, but the data is gone all the same.
    run(cluster, hold, MiB)
    assert "reset" in only(cluster, "dead context").message
