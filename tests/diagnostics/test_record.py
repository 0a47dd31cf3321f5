"""The record of a job: each name's tasks, memory and waits, and each GPU's time."""

import asyncio
import re
import threading
import time
from unittest import mock

import pynvml
import pytest
from distributed import Scheduler, wait

from dask_gpusetup import (
    CUDAContext,
    DeviceAssignment,
    GPUSetup,
    RMMPool,
    SpillPolicy,
    report,
)
from dask_gpusetup.diagnostics.dashboard_cards import record_as_html
from dask_gpusetup.diagnostics.record import recorder, totals
from dask_gpusetup.testing import SimulatedGPU
from tests.diagnostics.commands import AWKWARD, gpusetup
from tests.harness import PRELOAD, MiB, in_process, wait_until
from tests.on_worker import UPSTREAM, allocate, driver_backed, free
from tests.pieces.test_spill_policy import until
from tests.share import work
from tests.share.work import on_worker
from tests.simulator.calls import require
from tests.store.arrays import Pooled

PATIENT = 120
LIBRARIES = ["numba", "cupy", pytest.param("torch", marks=pytest.mark.torch)]


def empty(library, mib):
    if library == "numba":
        from numba import cuda

        return cuda.device_array(mib * MiB, dtype="u1")
    return work.empty(library, mib * MiB)


def with_temporaries(library, mib, *inputs):
    """Need three times ``mib`` at once, and five in all."""
    for _ in range(2):
        pair = [empty(library, mib), empty(library, mib)]
        result = None if _ == 0 else empty(library, mib)
        del pair
    return result


def by_name(found):
    return {task["name"]: task for task in found.record["tasks"]}


async def peaks(client):
    tasks = by_name(await report(client, PATIENT))
    return {name: task["peak"] / MiB for name, task in tasks.items()}


def need(library):
    require("numba_cuda" if library == "numba" else library)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_peak_has_inputs_and_temporaries_and_no_other_data(simulate_gpus, library):
    async def scenario(client, worker):
        # The first task is the one that imports the library.
        large = client.submit(with_temporaries, library, 40, key="large")
        await wait(large)
        small = client.submit(with_temporaries, library, 10, key="small")
        await wait(client.submit(with_temporaries, library, 20, small, key="next"))
        await client.submit(abs, -1, key="host")
        assert await peaks(client) == {"large": 120, "small": 30, "next": 70, "host": 0}

        await wait(client.submit(with_temporaries, library, 10, key="large-2"))
        large = by_name(await report(client, PATIENT))["large"]
        assert (large["count"], large["spill-wait"]) == (2, 0)
        assert (large["peak"], large["latest-peak"]) == (120 * MiB, 30 * MiB)

    need(library)
    on_worker(simulate_gpus(1), scenario, SpillPolicy())


_BOTH = threading.Barrier(2)


def beside_another(library, mib):
    from tests.diagnostics.test_record import _BOTH

    _BOTH.wait(PATIENT)
    held = empty(library, mib)
    _BOTH.wait(PATIENT)
    return len(held)


@pytest.mark.parametrize("library", LIBRARIES)
def test_tasks_that_overlap(simulate_gpus, library):
    async def main():
        async with in_process(nthreads=2, plugins=[CUDAContext()]) as (client, _):
            await client.submit(lambda: len(empty(library, 1)), key="start")
            sizes = {"one": 10, "other": 20}
            await client.gather(
                [client.submit(beside_another, library, sizes[k], key=k) for k in sizes]
            )
            return await peaks(client)

    need(library)
    found = simulate_gpus(1).run(lambda: asyncio.run(main()))
    expected = (30, 30) if library == "torch" else (10, 20)
    assert (found["one"], found["other"]) == expected


@pytest.mark.torch
def test_pytorchs_own_peaks_stay_the_users(simulate_gpus):
    def users_peaks():
        import torch

        found = {torch.cuda.max_memory_allocated()}
        if hasattr(getattr(torch, "accelerator", None), "max_memory_allocated"):
            found.add(torch.accelerator.max_memory_allocated())
        return found

    def resets():
        import torch

        empty("torch", 50)
        torch.cuda.reset_peak_memory_stats()
        empty("torch", 10)

    async def scenario(client, worker):
        for mib in (40, 20):
            await client.submit(lambda n: len(empty("torch", n)), mib, key=f"n-{mib}")
        assert await client.task(users_peaks) == {40 * MiB}
        await client.submit(resets, key="resets")
        assert await client.task(users_peaks) == {10 * MiB}
        assert (await peaks(client))["resets"] == 50

    require("torch")
    on_worker(simulate_gpus(1), scenario, CUDAContext())


def through_rmm(mib):
    for pointer in [allocate(mib * MiB), allocate(mib * MiB)]:
        free(pointer, mib * MiB)


@pytest.mark.parametrize("has_pool", [True, False])
def test_rmm_is_measured_beneath_the_users_statistics(simulate_gpus, has_pool):
    def own_resource():
        from rmm import mr

        mr.set_per_device_resource(0, driver_backed())

    def with_statistics():
        from rmm import mr

        top = mr.StatisticsResourceAdaptor(mr.get_per_device_resource(0))
        mr.set_per_device_resource(0, top)
        through_rmm(3)
        return top.allocation_counts.peak_bytes

    async def scenario(client, worker):
        if not has_pool:
            await client.submit(own_resource, key="own")
        await client.submit(allocate, 30 * MiB, key="resident")
        await client.submit(through_rmm, 8, key="large")
        assert await client.submit(with_statistics, key="small") == 6 * MiB
        found = await peaks(client)
        assert [found[name] for name in ("resident", "large", "small")] == [30, 16, 6]

    require("rmm")
    pool = RMMPool("64MiB", upstream=UPSTREAM, libraries=[])
    on_worker(simulate_gpus(1), scenario, pool if has_pool else SpillPolicy())


def test_spills_that_make_room_do_not_hide_a_tasks_memory(simulate_gpus):
    def make(_):
        return Pooled.empty(16 * MiB)

    async def scenario(client, worker):
        stored = client.map(make, range(4), key="stored")
        await wait(stored)
        await client.submit(through_rmm, 10, key="late")
        late = by_name(await report(client, PATIENT))["late"]
        assert worker.data.statistics().spill_count
        assert (late["peak"], late["spill-wait"] > 0) == (20 * MiB, True)

    require("rmm")
    pool = RMMPool("64MiB", maximum="64MiB", upstream=UPSTREAM, libraries=[])
    on_worker(simulate_gpus(1), scenario, pool, SpillPolicy(device_limit=None))


def test_waits_go_to_the_names_that_waited(simulate_gpus):
    async def scenario(client, worker):
        made = client.map(lambda _: empty("numba", 4), range(2), key="make")
        await wait(made)
        await client.gather([client.submit(len, a, key=f"read-{a.key}") for a in made])
        await client.submit(abs, -1, key="host")
        waits = {
            name.partition("-")[0]: task["spill-wait"]
            for name, task in by_name(await report(client, PATIENT)).items()
        }
        # A copy takes a quarter of a second.
        assert waits["make"] > 0.1
        assert waits["read"] > 0.2
        assert waits["host"] == 0

    need("numba")
    machine = simulate_gpus([SimulatedGPU(copy_rate="16MiB")])
    on_worker(machine, scenario, SpillPolicy(device_limit="5MiB"))


def test_it_outlives_workers_that_retire_or_are_killed(simulate_gpus, cluster):
    sim, client = simulate_gpus(2), cluster.client
    commands = {name: cluster.worker(*PRELOAD, "--name", name) for name in "ab"}
    cluster.wait_for(2)
    work = client.submit(with_temporaries, "numba", 2, key="work-1", workers=["a"])
    wait([work, client.submit(divmod, 1, 0, key=(AWKWARD, 0), workers=["a"])])
    assert by_name(report(client, PATIENT))["work"]["count"] == 1
    del work
    state = cluster.scheduler.workers[cluster.scheduler.aliases["a"]]
    beat = wait_until(lambda: state.metrics.get("gpusetup"))["beat"]
    wait_until(lambda: state.metrics["gpusetup"]["beat"] > beat + 2)
    commands["a"].kill()
    [address] = cluster.wait_for(1)

    # So that no heartbeat carries the last tasks.
    client.run(lambda dask_worker: dask_worker.periodic_callbacks["heartbeat"].stop())
    client.gather(client.map(lambda _: len(empty("numba", 1)), range(5), key="work"))
    wait_until(lambda: not cluster.scheduler.tasks)
    client.retire_workers([address])
    cluster.wait_for(0)
    wait_until(lambda: by_name(report(client))["work"]["count"] == 6)

    found = report(client)
    assert [task["count"] for task in found.record["tasks"]] == [6, 1]
    assert [gpu["uuid"] for gpu in found.record["gpus"]] == sim.uuids
    assert all(0 < gpu["with-task"] < 1 for gpu in found.record["gpus"])
    printed = gpusetup("status", cluster.address, "--timeout", PATIENT).stdout
    assert re.search(r"\nwork +6 +6.00 MiB +-", printed)
    assert "Running a task" in printed
    assert "\x1b" not in printed
    assert "<img" not in record_as_html(found) + found._repr_html_()


def test_counts_are_exact_at_any_point_of_a_heartbeat(simulate_gpus):
    async def scenario(client, worker):
        beats = 0

        async def slow_metric(_):
            nonlocal beats
            await asyncio.sleep(0.1)
            beats += 1

        # Dask takes its counters first, and then awaits each metric in turn.
        worker.metrics = {"before": slow_metric, **worker.metrics, "after": slow_metric}
        count = 0
        while beats < 10:
            await client.submit(abs, count := count + 1)
            assert by_name(await report(client, PATIENT))["abs"]["count"] == count

    on_worker(simulate_gpus(1), scenario, CUDAContext())


def test_each_gpu_has_its_own_time_with_kernels(simulate_gpus):
    def utilisation(handle):
        # The simulator runs no kernel, so its GPUs all say 0.
        return pynvml.c_nvmlUtilization_t(
            gpu=[80, 20][pynvml.nvmlDeviceGetIndex(handle)]
        )

    async def scenario(client, worker):
        async def gpus():
            beat = state.metrics["gpusetup"]["beat"]
            await until(lambda: state.metrics["gpusetup"]["beat"] > beat + 1)
            return (await report(client, PATIENT)).record["gpus"]

        (scheduler,) = Scheduler._instances
        state = scheduler.workers[worker.address]
        await until(lambda: "gpusetup" in state.metrics)
        await until(lambda: worker.monitor.quantities["gpu_utilization"][-1] == 50)
        idle = await gpus()
        assert [gpu["with-task"] for gpu in idle] == [0, 0]
        assert [gpu["with-kernel"] for gpu in idle] == pytest.approx([0.8, 0.2])
        await client.submit(time.sleep, 0.5, resources={"GPU": 1})
        first, second = await gpus()
        assert 0.5 <= first["seconds"] * first["with-task"] < first["seconds"]
        await client.submit(time.sleep, 0.1)
        assert (await gpus())[1]["with-task"] == second["with-task"] == 0

    def main():
        with mock.patch.object(pynvml, "nvmlDeviceGetUtilizationRates", utilisation):
            pair = GPUSetup.from_profile() | DeviceAssignment(gpus_per_worker=2)
            on_worker(lambda run: run(), scenario, pair)

    simulate_gpus(2).run(main)


def test_it_is_bounded_and_keeps_room_for_names_that_use_the_gpu(simulate_gpus):
    async def scenario(client, worker):
        with mock.patch.object(recorder, "_MOST_NAMES", 8):
            await wait([client.submit(abs, n, key=f"name{n}") for n in range(30)])
            await client.submit(lambda: len(empty("numba", 1)), key="device")
        tasks = by_name(await report(client, PATIENT))
        assert len(tasks) == 6
        assert (tasks["(others)"]["count"], tasks["device"]["peak"]) == (26, MiB)

    need("numba")
    on_worker(simulate_gpus(1), scenario, CUDAContext())

    counters = [(totals.counter("count", f"a|{n}"), 2) for n in range(1000)]
    counters += [(totals.counter(f"peak-{n}", "a|999"), 1) for n in (7, 9, 8)]
    rows = totals.summary(counters)["tasks"]
    assert (len(rows), sum(row["count"] for row in rows)) == (201, 2000)
    assert (rows[0]["name"], rows[0]["peak"]) == ("a|999", 9)


@pytest.mark.parametrize(("flood_seconds", "count"), [(60, 180), (0, 121)])
def test_a_name_that_begins_to_use_the_gpu_late_is_measured_again(
    simulate_gpus, flood_seconds, count
):
    def task(n):
        return n >= 120 and len(empty("numba", 1 + (n == count - 1)))

    async def scenario(client, worker):
        with mock.patch.object(recorder, "_FLOOD_SECONDS", flood_seconds):
            for n in range(count):
                await client.submit(task, n)
        assert await peaks(client) == {"task": 2}

    need("numba")
    on_worker(simulate_gpus(1), scenario, CUDAContext())


def test_a_piece_that_leaves_the_gpu_alone_records_nothing(simulate_gpus):
    async def scenario(client, worker):
        await client.submit(abs, -1)
        assert (await report(client, PATIENT)).record == {"tasks": [], "gpus": []}

    on_worker(simulate_gpus(1), scenario, DeviceAssignment())
