"""Workers leave a faulty card, and later ones do not take it."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from dask_gpusetup.runtime.departure import TOPIC
from dask_gpusetup.testing import SimulatedGPU
from tests.harness import PRELOAD, wait_until
from tests.health import work
from tests.on_worker import driver_uuid


def test_a_hardware_xid_ends_the_cards_workers_and_keeps_later_ones_off(
    simulate_gpus, cluster, tmp_path
):
    sim, client = simulate_gpus(2), cluster.client
    doomed = cluster.worker(*PRELOAD, nanny=True)
    cluster.wait_for(1)
    scattered = client.scatter(work.on_host(1))
    running = client.submit(work.wait_for_file, tmp_path / "go on")
    healthy = cluster.worker(*PRELOAD)
    cluster.wait_for(2)

    sim.raise_xid(1, 31)  # a neighbour's faulty kernel
    sim.raise_xid(0, 74)
    assert f"{sim.uuids[0]}) has reported the hardware error Xid 74" in doomed.failure()
    (tmp_path / "go on").touch()
    assert running.result() == healthy.process.pid
    assert np.array_equal(scattered.result(), work.on_host(1))
    assert [event["action"] for _, event in client.get_events(TOPIC)] == ["leave"]

    cluster.worker(*PRELOAD)
    cluster.wait_for(2)
    assert set(client.run(driver_uuid).values()) == {sim.uuids[1]}


def test_each_fault_is_heard_by_the_devices_that_it_concerns(simulate_gpus):
    whole = [SimulatedGPU()] * 4
    sim = simulate_gpus([*whole, *[SimulatedGPU(mig=["256MiB"] * 2)] * 2])
    directory = sim.env["DASK_GPUSETUP__CLAIMS_DIRECTORY"]

    def listen():
        import os

        from dask_gpusetup import visible_devices
        from dask_gpusetup.pieces.health_check.card import CardWatch

        os.environ["DASK_GPUSETUP__IGNORE_FAULTS"] = "109"
        watches = [CardWatch(device) for device in visible_devices()]
        assert not any(watch.examine() for watch in watches)
        open(f"{directory}/listening", "w").close()
        work.wait_for_file(f"{directory}/raised")
        found = [watch.examine(thorough=True) for watch in watches]
        return [problem and problem.cause for problem in found]

    with ThreadPoolExecutor(1) as thread:
        listening = thread.submit(sim.run, listen)
        wait_until(lambda: listening.done() or Path(directory, "listening").exists())
        sim.damage_memory(0)
        sim.damage_memory(1, remap_fails=True)
        sim.lose_gpu(2)
        for harmless in (13, 31, 32, 43, 63, 92, 94, 109):
            sim.raise_xid(3, harmless)
        sim.damage_memory(3, contained=True)
        sim.raise_xid(4, 95, instance=1)
        sim.raise_xid(5, 74)
        Path(directory, "raised").touch()
        causes = listening.result()
    expected = ["ECC", "remap", "lost", None, None, "Xid 95", "Xid 74", "Xid 74"]
    for cause, word in zip(causes, expected, strict=True):
        assert word in cause if word else cause is None
