"""Tasks that would wait in silence, and tags that arrive late."""

import dask.array as da
from distributed import Client, Event, LocalCluster, fire_and_forget

from dask_gpusetup import (
    GPUSetup,
    ResourceTags,
    WorkerGroup,
    reserve_workers,
    restrict,
    worker_groups,
)
from tests.groups.work import BIG, GPU, QUICKLY, group_name, hold
from tests.harness import LOOPBACK, wait_until


def _after_all_checks(client, warned):
    """The warnings so far. They come in order, so a later one shows none is due."""
    marker = client.submit(abs, 0, resources={"LAST": 1}, pure=False)
    wait_until(lambda: any("'LAST'" in message for message in warned()), "the marker")
    marker.cancel()
    return [message for message in warned() if "'LAST'" not in message]


def test_one_warning_for_each_cause(threads, client, warned):
    groups = worker_groups(threads)
    groups.add(WorkerGroup("gpu", resources=GPU)).adapt(maximum=1, **QUICKLY)
    groups.add(WorkerGroup("big", resources=BIG))
    misspelt = client.submit(sum, client.map(abs, range(100), resources={"gpu": 1}))
    waiting = [
        misspelt,
        *(client.submit(abs, n, resources={"GPU": n}, key=f"n-{n}") for n in (2, 3)),
        client.submit(abs, -1, resources=GPU | BIG),
        client.submit(abs, -2, resources=BIG),
    ]
    assert client.submit(group_name, resources=GPU).result() == "gpu"
    found = _after_all_checks(client, warned)
    assert len(found) == 4
    for cause in [
        "there is no 'gpu' (did you mean 'GPU'?)",
        "the most 'GPU' on one worker is 1",
        "no single worker has them all",
        "'big' could supply, but it is scaled to 0",
    ]:
        assert sum(cause in message for message in found) == 1, found
    assert {future.status for future in waiting} == {"pending"}


def test_only_the_client_that_waits_is_warned(threads, client, warned):
    worker_groups(threads).add(WorkerGroup("cpu", count=1))
    with Client(threads, set_as_default=False) as other:
        waiting = other.submit(abs, 1, resources={"MINE": 1})
        assert len(_after_all_checks(other, warned)) == 1
        waiting.cancel()
        fire_and_forget(other.submit(abs, 2, resources={"ANYONE": 1}))
        wait_until(lambda: sum("ANYONE" in message for message in warned()) == 2)


def test_a_supply_that_ends_and_work_that_is_kept_out(threads, client, warned):
    gpu = worker_groups(threads).add(WorkerGroup("gpu", count=1, resources=GPU))
    reserve_workers(client)
    waiting = [client.submit(abs, 1)]
    (message,) = _after_all_checks(client, warned)
    assert "asks for no resource, and those with GPU are reserved" in message

    gpu.scale(0)
    wait_until(lambda: not gpu.workers)
    waiting.append(client.submit(abs, 2, resources=GPU))
    wait_until(lambda: "scaled to 0" in warned()[-1])


def test_queued_work_that_is_kept_out(threads, client, warned):
    worker_groups(threads).add(WorkerGroup("gpu", count=1, resources=GPU))
    reserve_workers(client)
    waiting = client.map(abs, range(30))
    wait_until(lambda: len(threads.scheduler.queued) == len(waiting))
    wait_until(warned, "the warning")
    (message,) = _after_all_checks(client, warned)
    assert "those with GPU are reserved" in message


def test_the_last_worker_leaves_after_tasks_have_begun_to_wait(threads, client, warned):
    groups = worker_groups(threads)
    groups.add(WorkerGroup("cpu", count=1))
    gpu = groups.add(WorkerGroup("gpu", count=1, resources=GPU))
    waiting = [client.submit(hold, resources=GPU)]
    wait_until(lambda: any(w.executing for w in threads.scheduler.workers.values()))
    gpu.scale(0)
    wait_until(lambda: len(threads.scheduler.running) == 1)
    waiting.append(client.submit(abs, 1, resources=GPU))
    assert not _after_all_checks(client, warned)
    Event("go").set()
    wait_until(lambda: "scaled to 0" in warned()[-1])


def test_functions_that_dask_has_fused(threads, client, warned):
    groups = worker_groups(threads)
    groups.add(WorkerGroup("gpu", resources=GPU))
    groups.add(WorkerGroup("big", resources=BIG))
    fused = da.ones(2).map_blocks(restrict(abs)).map_blocks(restrict(abs, BIG))
    waiting = client.compute(fused)
    (message,) = _after_all_checks(client, warned)
    assert "Restrict each step's collection" in message
    waiting.cancel()


def test_late_tags_wake_tasks_and_keep_the_count(cluster):
    cluster.worker("--nthreads", "4", "--resources", "SEAT=1")
    (address,) = cluster.wait_for(1)
    client, state = cluster.client, cluster.scheduler.workers[address]

    def available():
        return client.run(lambda dask_worker: dask_worker.state.available_resources)[
            address
        ]

    seated = client.submit(hold, resources={"SEAT": 1})
    late = [client.submit(hold, n, resources={"LATE": 1}) for n in range(2)]
    wait_until(
        lambda: len(cluster.scheduler.unrunnable) == 2 and not available()["SEAT"]
    )

    cpu_only = {"device-assignment": {"devices": []}, "profile": False}
    client.register_plugin(GPUSetup.from_config(cpu_only) | ResourceTags({"LATE": 1}))
    wait_until(lambda: len(state.executing) == 2)
    assert state.used_resources == {"SEAT": 1, "LATE": 2}
    assert available() == {"SEAT": 0, "LATE": 0}

    # The second task is on the worker already, and only now fits beside the first.
    client.register_plugin(ResourceTags({"LATE": 3}))
    wait_until(lambda: len(state.executing) == 3)
    assert state.used_resources == {"SEAT": 1, "LATE": 2}
    assert available() == {"SEAT": 0, "LATE": 1}

    client.register_plugin(ResourceTags({"OTHER": 1}))
    assert state.resources == {"SEAT": 1, "OTHER": 1}
    Event("go", client).set()
    client.gather([seated, *late])
    assert not any(state.used_resources.values())
    assert available()["SEAT"] == 1


def test_the_schedulers_preload_warns_for_stock_workers(warned):
    with (
        LocalCluster(
            n_workers=1,
            processes=False,
            protocol="tcp://",
            scheduler_kwargs={"preload": ["dask_gpusetup"], "dashboard": False},
            **LOOPBACK,
        ) as cluster,
        cluster.get_client() as client,
    ):
        waiting = client.submit(abs, 1, resources=GPU)
        (message,) = _after_all_checks(client, warned)
        assert f"Task {waiting.key!r} waits for the resources {GPU}" in message
