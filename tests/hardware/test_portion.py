"""A Pod that has a part of a GPU takes that part as its slot."""

import mmap
import os
import socket

import pytest

from dask_gpusetup import (
    Device,
    DeviceAssignment,
    GPUSetup,
    MemoryShare,
    ResourceTags,
    SetupError,
    SpillPolicy,
)
from dask_gpusetup.hardware.grants import portion_of
from dask_gpusetup.runtime.slot_lease import SlotLease
from tests.harness import MiB
from tests.share.work import on_worker, status

CARD = Device(0, "GPU-0", "H100", 1024 * MiB)
HAMI = "CUDA_DEVICE_MEMORY_LIMIT"


@pytest.mark.parametrize(
    ("environ", "portion"),
    [
        ({}, 1),
        ({"GPU_PORTION": "0.30"}, 0.3),
        ({"GPU_PORTION": "1.00"}, 1),
        ({"GPU_PORTION": "0.25", "RUNAI_NUM_OF_GPUS": "0.5"}, 0.25),
        ({"GPU_PORTION": "", "RUNAI_NUM_OF_GPUS": "0.5"}, 0.5),
        ({"RUNAI_NUM_OF_GPUS": "8"}, 1),
        ({"RUNAI_NUM_OF_GPUS": "0"}, 1),
        # The card is as small as HAMi's limit, so it is the Pod's part already.
        ({"GPU_PORTION": "0.25", HAMI: "1024m"}, 1),
        ({"GPU_PORTION": "0.25", f"{HAMI}_0": "1G"}, 1),
        ({"GPU_PORTION": "0.25", HAMI: "256m"}, 0.25),
        ({"GPU_PORTION": "0.25", HAMI: "some"}, 0.25),
    ],
)
def test_the_portion(environ, portion):
    assert portion_of(CARD, environ) == portion


@pytest.mark.parametrize("name", ["GPU_PORTION", "RUNAI_NUM_OF_GPUS"])
@pytest.mark.parametrize("text", ["half", "25%", "-1", "1.5", "nan", "inf"])
def test_a_bad_portion_is_refused(name, text):
    with pytest.raises(SetupError, match=f"{name}='{text}' is not a part.*like 0.25"):
        portion_of(CARD, {name: text})


def test_under_runais_library_the_card_is_the_part_already(tmp_path):
    (library := tmp_path / "runai/shared/memory/preloader.so").parent.mkdir(
        parents=True
    )
    library.write_bytes(b"\0")
    with library.open("r+b") as file, mmap.mmap(file.fileno(), 0):
        assert portion_of(CARD, {"RUNAI_NUM_OF_GPUS": "0.5"}) == 1


def test_a_pods_workers_divide_its_part(simulate_gpus, monkeypatch):
    async def scenario(client, worker):
        return (
            [slot.memory for slot in setup.slots()],
            worker.state.total_resources["GPU-MEMORY"],
            status(worker)["share"],
            status(worker, "spill-policy")["limit"],
        )

    halves = DeviceAssignment(workers_per_gpu=2)
    setup = GPUSetup(halves, MemoryShare(), SpillPolicy(0.5), ResourceTags())
    monkeypatch.setenv("GPU_PORTION", "0.25")
    found = on_worker(simulate_gpus(1), scenario, setup)
    assert found == ([128 * MiB] * 2, 128 * MiB, 124 * MiB, 64 * MiB)


def test_pods_claim_apart_and_a_pods_workers_do_not(simulate_gpus):
    def main():
        def worker_in(pod):
            socket.gethostname = lambda: pod
            (lease := SlotLease()).acquire(DeviceAssignment(when_full="error"))
            return lease

        os.environ["GPU_PORTION"] = "0.25"
        leases = [worker_in(pod) for pod in "abcd"]
        with pytest.raises(SetupError, match="every slot is claimed"):
            worker_in("a")
        return [lease.slot.memory for lease in leases]

    assert simulate_gpus(1).run(main) == [256 * MiB] * 4


def test_a_bad_portion_leaves_the_worker_as_it_was(simulator):
    async def scenario(client, worker):
        os.environ["GPU_PORTION"] = "0"
        with pytest.raises(SetupError, match="GPU_PORTION='0'"):
            await client.register_plugin(DeviceAssignment(), name="gpu")
        assert "CUDA_VISIBLE_DEVICES" not in os.environ
        del os.environ["GPU_PORTION"]
        await client.register_plugin(DeviceAssignment(when_full="error"), name="gpu")

    on_worker(simulator, scenario)
