"""A worker that leaks is flagged, and a healthy one is replaced without loss."""

import builtins
import os

import numpy as np
import pytest
from distributed import wait

from dask_gpusetup import ConfigError, HealthCheck, SetupError
from dask_gpusetup.runtime.departure import TOPIC
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.testing import SimulatedGPU
from tests.harness import PRELOAD, MiB, wait_until
from tests.health import work
from tests.on_worker import driver_uuid


def allocate(mebibytes):
    from numba import cuda

    return cuda.device_array(mebibytes * MiB, "u1")


def leak(mebibytes):
    vars(builtins).setdefault("leaked", []).append(allocate(mebibytes))


def problems(dask_worker):
    pieces = WorkerRuntime.of(dask_worker).describe()["pieces"]
    return pieces["health-check"]["status"]["problems"]


def test_growth_beyond_the_stored_results_is_flagged(simulate_gpus, cluster):
    simulate_gpus([SimulatedGPU("100MiB")])
    client = cluster.client
    cluster.worker(*PRELOAD)
    (worker,) = cluster.wait_for(1)
    with pytest.raises(SetupError, match="no nanny that could replace it"):
        client.register_plugin(HealthCheck(max_tasks=5))

    stored = client.submit(allocate, 10)
    stored.exception()
    client.gather(client.map(leak, [4] * 20, pure=False))
    (found,) = wait_until(lambda: client.run(problems)[worker], "the flag")
    assert found["kind"] == "leak"
    assert "its memory grows with its tasks" in found["cause"]
    wait_until(lambda: "holds 80.00 MiB" in client.run(problems)[worker][0]["cause"])

    client.run(delattr, builtins, "leaked")
    wait_until(lambda: not client.run(problems)[worker], "the flag to go")


class Model:
    def __init__(self, mebibytes):
        self.weights = allocate(mebibytes)


def test_models_results_and_actors_are_no_leak(simulate_gpus, cluster):
    simulate_gpus([SimulatedGPU("100MiB")])
    client = cluster.client
    env = {"DASK_GPUSETUP__HEALTH_CHECK__REPLACE_LEAKING": "true"}
    command = cluster.worker(*PRELOAD, nanny=True, env=env)
    (worker,) = cluster.wait_for(1)
    results = client.map(allocate, [4] * 18, pure=False)
    wait(results)
    del results
    client.gather(client.map(leak, [14] * 4, pure=False))
    actors = client.map(Model, [3] * 12, actor=True, pure=False)
    wait(actors)
    # With this option, no task starts before the one before it has been measured.
    assert all(client.gather(client.map(work.healthy, range(5))))
    assert client.run(problems) == {worker: []}
    assert not client.get_events(TOPIC)
    assert "leaks" not in command.output


@pytest.mark.slow
def test_a_leaking_worker_hands_its_results_to_a_peer(simulate_gpus, cluster, tmp_path):
    sim, client = simulate_gpus([SimulatedGPU("100MiB")] * 2), cluster.client
    env = {"DASK_GPUSETUP__HEALTH_CHECK__REPLACE_LEAKING": "true"}
    cluster.worker(*PRELOAD, nanny=True, env=env)
    (old,) = cluster.wait_for(1)
    result = client.submit(work.counted, tmp_path, 0, device=True)
    wait(result)
    cluster.worker(*PRELOAD)
    cluster.wait_for(2)

    client.gather(client.map(leak, [4] * 16, workers=[old], pure=False))
    wait_until(lambda: old not in cluster.scheduler.workers, "the replacement")
    cluster.wait_for(2)
    assert set(client.run(driver_uuid).values()) == set(sim.uuids)
    assert sim.used_memory(0) < 60 * MiB
    assert np.array_equal(client.submit(work.to_host, result).result(), work.on_host(0))
    assert (tmp_path / "calls-0").read_text() == "."


def test_a_worker_is_replaced_after_its_tasks(
    simulate_gpus, cluster, tmp_path, recwarn
):
    # The replacement takes longer to start than a task waits without a warning.
    (tmp_path / "slow_start.py").write_text(
        "import os, time\nif 'GPUSETUP_PREVIOUS_GPU' in os.environ: time.sleep(3.5)"
    )
    simulate_gpus(2)
    client, env = cluster.client, {"DASK_GPUSETUP__HEALTH_CHECK__MAX_TASKS": "3"}
    flags = "--resources", "A=1", "--preload", tmp_path / "slow_start.py"
    cluster.worker(*PRELOAD, *flags, nanny=True, env=env)
    cluster.worker(*PRELOAD)
    cluster.wait_for(2)
    tasks = [client.submit(os.getpid, resources={"A": 1}, pure=False) for _ in range(5)]
    pids = client.gather(tasks)
    assert sorted(map(pids.count, set(pids))) == [2, 3]
    assert not [w.message for w in recwarn if "waits for" in str(w.message)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"leak_threshold": 1.5}, "leak_threshold=1.5 is not a fraction"),
        ({"leak_threshold": "most"}, "not a fraction"),
        ({"max_tasks": 0}, "max_tasks=0 is not a whole number"),
        ({"max_restarts": -1}, "max_restarts=-1"),
        ({"replace_leaking": True, "leak_threshold": None}, "has no effect"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ConfigError, match=message):
        HealthCheck(**arguments)
