"""The main job, with the commands that a user types and the arrays that users hold."""

import sys

import numpy as np
from distributed import Client, wait

from dask_gpusetup import visible_devices
from tests.gpu.ramps import (
    MAKE,
    NBYTES,
    elements,
    is_ramp,
    libraries,
    library_of,
    on_device,
)
from tests.harness import PRELOAD, Command, MiB, wait_until
from tests.on_worker import driver_uuid
from tests.simulator.calls import ok, pointer_attribute

DASK = (sys.executable, "-m", "dask")
LOOPBACK = ("--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0")
COUNT = 8
# Dask's disk tier takes what exceeds 20 MiB. The process's own size decides nothing.
MEMORY = {
    f"DASK_DISTRIBUTED__WORKER__MEMORY__{key}": "False"
    for key in ("SPILL", "PAUSE", "TERMINATE")
} | {"DASK_DISTRIBUTED__WORKER__MEMORY__TARGET": str(20 / 1024)}
CUBE = np.arange(24.0).reshape(2, 3, 4)


def _tiers(dask_worker):
    now = dask_worker.data.statistics()
    return now.device_bytes, now.host_bytes, now.disk_bytes


def _look(value, seed):
    """The value's library, its GPU, and whether every element is right."""
    pointer = value.__cuda_array_interface__["data"][0]
    gpu = driver_uuid(ok(pointer_attribute("DEVICE_ORDINAL", pointer)))
    return library_of(value), gpu, is_ramp(value, seed)


def _permuted(library):
    module = __import__(library)
    if library == "torch":
        return module.from_numpy(CUBE).cuda().permute(1, 0, 2)
    return module.asarray(CUBE).transpose(1, 0, 2)


@libraries("cupy", "torch")
def test_workers_spill_and_exchange_every_element(machine, library, tmp_path, request):
    def start(name, *arguments):
        address = ("--scheduler-file", tmp_path / "scheduler.json")
        argv = [*DASK, name, *address, *LOOPBACK, "--no-dashboard", *arguments]
        command = Command(argv, tmp_path / f"{name}.log", MEMORY, cwd=tmp_path)
        request.addfinalizer(command.kill)
        return command

    several = len(machine(visible_devices)) > 1
    start("scheduler", "--port", "0")
    workers = start(
        "worker",
        *("--nworkers", "2", "--nthreads", "1", "--memory-limit", "1GiB", *PRELOAD),
        f"--device-memory-limit={2 * NBYTES + MiB}",
        f"--workers-per-gpu={1 if several else 2}",
    )
    with Client(scheduler_file=str(tmp_path / "scheduler.json"), timeout=120) as client:

        def both_joined():
            assert workers.process.poll() is None, workers.output
            return len(client.nthreads()) == 2

        wait_until(both_joined, "two workers")
        gpus = client.run(driver_uuid)
        assert len(set(gpus.values())) == 1 + several
        maker, peer = gpus

        values = client.map(MAKE[library], range(COUNT), workers=[maker])
        wait(values)
        assert [value.exception() for value in values] == [None] * COUNT
        wait_until(lambda: all(client.run(_tiers)[maker]), "values in all three tiers")
        for worker in (peer, maker):
            found = client.map(
                _look, values, range(COUNT), workers=[worker], pure=False
            )
            assert client.gather(found) == [(library, gpus[worker], True)] * COUNT

        view = client.submit(_permuted, library, workers=[maker])
        seen = client.submit(
            lambda v: (on_device(v), elements(v)), view, workers=[peer]
        )
        assert seen.result()[0]
        np.testing.assert_array_equal(seen.result()[1], CUBE.transpose(1, 0, 2))

        if machine.simulator:  # on hardware, this would start CUDA in pytest's process
            assert all(map(is_ramp, client.gather(values), range(COUNT)))
