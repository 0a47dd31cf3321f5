"""The set-up that live tests send, and what they then ask of the workers."""

import os

from dask_gpusetup import CUDAContext, DeviceAssignment, GPUSetup, ResourceTags
from dask_gpusetup.hardware.cuda.survey import devices_in_use
from tests.harness import wait_until
from tests.on_worker import driver_uuid

AWKWARD = 'it\'s "$HOME" `id` $(id); \\ #\n%s{{x}} größe 🚀'
SETUP = GPUSetup(DeviceAssignment(), CUDAContext(), ResourceTags({AWKWARD: 3}))


def _describe(dask_worker):
    return {
        "uuid": driver_uuid(),
        "uuids": [f"GPU-{gpu['uuid']}" for gpu in devices_in_use()],
        "name": dask_worker.name,
        "resources": dict(dask_worker.state.total_resources),
        "threads": dask_worker.state.nthreads,
        "memory": dask_worker.memory_manager.memory_limit,
        "env": dict(os.environ),
    }


def gather(client, count, *commands):
    """Wait for ``count`` workers, run a GPU task, and describe each worker."""

    def joined():
        for command in commands:
            assert command.process.poll() is None, command.output
        return len(client.nthreads()) >= count

    wait_until(joined, f"{count} workers", timeout=150)
    task = client.submit(driver_uuid, resources={"GPU": 1, AWKWARD: 3}, pure=False)
    return {"task": task.result(60), "workers": list(client.run(_describe).values())}


def check(found, uuids, cpu_workers=0):
    """Each of the GPUs has one worker that has `SETUP`. Returns those workers."""
    on_gpus = [worker for worker in found["workers"] if worker["uuid"]]
    assert sorted(worker["uuid"] for worker in on_gpus) == sorted(uuids)
    assert len(found["workers"]) == len(uuids) + cpu_workers
    for worker in found["workers"]:
        assert worker["resources"][AWKWARD] == 3
        assert ("GPU" in worker["resources"]) == (worker in on_gpus)
    assert found["task"] in uuids
    return on_gpus
