"""A worker with several GPUs is watched on each, and the right card is named."""

import pytest
from distributed import wait

from dask_gpusetup import SpillPolicy, report
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.hardware.cuda.survey import devices_in_use
from dask_gpusetup.runtime.departure import TOPIC
from dask_gpusetup.testing import SimulatedGPU
from tests.diagnostics.test_states import profile
from tests.gpu.kernels import ILLEGAL_ADDRESS, queue_kernel
from tests.harness import PRELOAD, MiB, wait_until
from tests.health import work
from tests.health.test_leaks import problems
from tests.simulator.calls import allocate, cu, ok

PAIR = ("--gpus-per-worker", "2")
NO_SPILL = {"DASK_GPUSETUP__PROFILE": "no-spill"}


def uuids():
    return [f"GPU-{gpu['uuid']}" for gpu in devices_in_use()]


def hold_on(ordinal, mebibytes):
    with driver.current_context(ordinal):
        return int(allocate(mebibytes * MiB))


def leak_on(client, ordinal, mebibytes):
    steps = mebibytes // 4
    client.gather(client.map(hold_on, [ordinal] * steps, [4] * steps, pure=False))


def poison(ordinal):
    with driver.current_context(ordinal):
        queue_kernel(error=ILLEGAL_ADDRESS)
        cu.cuCtxSynchronize()


def test_a_leak_a_dead_context_and_a_fault_of_the_second_gpu(simulate_gpus, cluster):
    sim, client = simulate_gpus([SimulatedGPU("100MiB")] * 4), cluster.client
    # While the worker starts, the first pair is the worse choice.
    busy = cluster.worker(*PRELOAD, "--devices", "0")
    cluster.wait_for(1)
    command = cluster.worker(*PRELOAD, *PAIR, nanny=True)
    cluster.wait_for(2)
    busy.kill()
    [old] = cluster.wait_for(1)
    first, second = own = client.run(uuids)[old]
    assert sim.uuids[0] not in own

    # The threshold is for each GPU: together these two are above it already.
    leak_on(client, 0, 40)
    leak_on(client, 1, 72)
    [leak] = wait_until(lambda: client.run(problems)[old], "the flag")
    assert "its memory grows" in leak["cause"]
    assert second in leak["cause"]

    client.run(poison, 1)
    wait_until(lambda: old not in cluster.scheduler.workers, "the worker to leave")
    [new] = cluster.wait_for(1)
    [(_, event)] = client.get_events(TOPIC)
    assert f"{second}) has died of CUDA_ERROR_ILLEGAL_ADDRESS" in event["reason"]
    assert first not in event["reason"]
    assert client.run(uuids)[new] == own

    assert [p.topic for p in report(client, 120).problems] == ["replaced worker"]
    sim.damage_memory(sim.uuids.index(second))
    assert f"{second}) has had uncorrectable ECC errors" in command.failure()
    cluster.wait_for(0)
    found = report(client, 120)
    problem, _ = found.problems
    assert (problem.topic, second in problem.message) == ("faulty GPU", True)
    assert [gpu["uuid"] for gpu in found.gpus] == [second]


def contexts():
    count = ok(cu.cuDeviceGetCount())
    active = [cu.cuDevicePrimaryCtxGetState(at)[2] for at in range(count)]
    return active, int(ok(cu.cuCtxGetCurrent()))


@pytest.mark.slow
def test_leaks_are_found_after_spilling_is_removed(simulate_gpus, cluster, tmp_path):
    pytest.importorskip("numba_cuda")
    simulate_gpus([SimulatedGPU("100MiB")] * 2)
    client = cluster.client
    command = cluster.worker(*PRELOAD, *PAIR, env=NO_SPILL)
    [address] = cluster.wait_for(1)
    client.register_plugin(SpillPolicy("1kB"), name="spill")
    spilled = client.submit(work.counted, tmp_path, 0, device=True)
    wait(spilled)
    key = spilled.key
    wait_until(
        lambda: client.run(lambda dask_worker: dask_worker.data.is_spilled(key))[
            address
        ]
    )
    client.unregister_worker_plugin("spill")

    leak_on(client, 1, 72)
    [leak] = wait_until(lambda: client.run(problems)[address], "the flag")
    assert "MiB on GPU 1" in leak["cause"]
    assert "KeyError" not in command.output


@pytest.mark.slow
def test_without_health_check_a_lost_second_gpu_ends_the_worker(simulator, cluster):
    command = cluster.worker(*profile("device-assignment", "cuda-context"), *PAIR)
    [address] = cluster.wait_for(1)
    # No context is left current, so libraries start on device 0.
    assert cluster.client.submit(contexts).result() == ([1, 1, 0, 0], 0)
    second = cluster.client.run(uuids)[address][1]
    simulator.lose_gpu(simulator.uuids.index(second))
    assert f"{second}) is lost" in command.failure()
    assert second in report(cluster.client, 120).problems[0].message
