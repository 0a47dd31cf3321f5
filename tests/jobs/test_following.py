"""Where the scheduler puts a step whose input is device data, as the cluster changes.

The workers are threads, and a result only claims to be on a GPU.
"""

import dask
import dask.array as da
import distributed.scheduler
import numpy as np
import pytest
from distributed import Event, get_worker, wait

from dask_gpusetup import WorkerGroup, reserve_workers, worker_groups
from dask_gpusetup.compat.on_scheduler import ON_DEVICE
from dask_gpusetup.scheduling.plugin import NAME
from dask_gpusetup.scheduling.plugin.following import Following
from tests.groups.conftest import client, threads  # noqa: F401
from tests.groups.work import GPU, group_name
from tests.harness import wait_until

# ruff: noqa: F811


def on_device(value=0):
    worker = get_worker()
    worker.state.tasks[worker.get_current_task()].metadata[ON_DEVICE] = True
    return value


def where(*inputs, data=None):
    return group_name()


def after(event, *inputs, data=None):
    assert Event(event).wait(60)
    return group_name()


@pytest.fixture
def add(threads):
    def add(name, count=1, **options):
        group = worker_groups(threads).add(WorkerGroup(name, count=count, **options))
        wait_until(lambda: len(running(name)) == count, f"the workers of {name}")
        return group

    def running(name):
        return [w for w in list(threads.scheduler.running) if name in str(w.name)]

    return add


def test_it_costs_nothing_unless_it_is_needed(threads, client, add):
    scheduler = threads.scheduler
    add("gpu", resources=GPU)
    data = client.submit(on_device)
    assert client.submit(where, data).result() == "gpu"
    assert Following.name not in scheduler.plugins
    assert "_task_to_msg" not in vars(scheduler)

    cpu = add("cpu")
    assert set(client.gather(client.map(where, range(20)))) == {"gpu", "cpu"}
    steps = client.map(where, range(20), data=data)
    assert set(client.gather(steps)) == {"gpu"}

    cpu.scale(0)
    wait_until(lambda: Following.name not in scheduler.plugins)
    wait_until(lambda: "_task_to_msg" not in vars(scheduler))
    assert not any(scheduler.tasks[step.key].resource_restrictions for step in steps)


def test_it_goes_with_the_scheduler_plugin(threads, client):
    scheduler, read = threads.scheduler, distributed.scheduler.deserialize
    threads.scale(1)
    threads.new_spec = {**threads.new_spec}
    threads.new_spec["options"] = {**threads.new_spec["options"], "resources": GPU}
    threads.scale(2)
    client.wait_for_workers(2)
    reserve_workers(client, [])
    step = client.submit(where, client.submit(on_device, resources=GPU))
    wait(step)
    assert scheduler.tasks[step.key].resource_restrictions

    client.unregister_scheduler_plugin(NAME)
    wait_until(lambda: distributed.scheduler.deserialize is read)
    assert Following.name not in scheduler.plugins
    assert "_task_to_msg" not in vars(scheduler)
    assert not scheduler.tasks[step.key].resource_restrictions


def test_queued_steps_do_not_go_to_a_cpu_worker_that_joins(threads, client, add):
    add("gpu", resources=GPU)
    steps = client.map(after, ["go"] * 20, range(20), data=client.submit(on_device))
    wait_until(lambda: len(threads.scheduler.queued) > 10)
    add("cpu")
    Event("go").set()
    assert set(client.gather(steps)) == {"gpu"}


def test_a_step_starts_a_gpu_worker_or_else_does_without(threads, client, add):
    add("cpu")
    gpu = add("gpu", resources=GPU)
    data = client.submit(on_device, resources=GPU)
    wait(data)
    gpu.adapt(maximum=1, interval=0.05, wait_count=1)
    wait_until(lambda: len(threads.scheduler.workers) == 1)
    assert client.submit(where, 1, data).result() == "gpu"

    gpu.scale(0)
    wait_until(lambda: len(threads.scheduler.workers) == 1)
    assert client.submit(where, 2, data).result() == "cpu"


def test_a_step_keeps_off_reserved_gpu_workers(client, add):
    add("cpu")
    add("gpu", resources=GPU)
    add("large", resources={**GPU, "LARGE": 1})
    data = client.submit(on_device, resources={"LARGE": 1})
    reserve_workers(client, "LARGE")
    assert set(client.gather(client.map(where, range(9), data=data))) == {"gpu"}
    reserve_workers(client, "GPU")
    assert set(client.gather(client.map(where, range(9, 18), data=data))) == {"cpu"}


def test_a_step_does_not_wait_behind_tasks_that_wait_for_the_gpu(client, add):
    add("cpu")
    add("gpu", resources=GPU, options={"nthreads": 2})
    wait(data := client.submit(on_device, resources=GPU))
    whole = client.map(after, ["go"] * 2, range(2), resources=GPU, priority=1)
    assert client.submit(where, data).result(30) == "gpu"
    Event("go").set()
    assert client.gather(whole) == ["gpu"] * 2


def test_a_shuffle_that_has_begun_keeps_its_outputs_on_cpu_workers(
    threads, client, add
):
    add("cpu")
    add("gpu", resources=GPU, options={"nthreads": 2})
    x = da.ones((8, 8), chunks=(1, 8)).rechunk((8, 1), method="p2p")
    (name,) = {key[0] for key in dask.core.flatten(x.__dask_keys__())}
    graph = dict(x.__dask_graph__())
    late = client.submit(lambda: (Event("go").wait(60), on_device()), resources=GPU)
    for i in range(8):  # as if each output were fused with a step that reads `late`
        output = graph[name, 0, i]
        graph[output.key] = type(output)(output.key, lambda a, _: a, output, late)
    result = client.compute(da.Array(graph, name, x.chunks, x.dtype).sum())
    wait_until(lambda: threads.scheduler.plugins["shuffle"].active_shuffles)
    Event("go").set()
    assert result.result(60) == np.ones((8, 8)).sum()
