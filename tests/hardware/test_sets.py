"""Which GPUs a worker with several takes, and when it is refused."""

import logging
import os
from contextlib import closing

import pytest

from dask_gpusetup import ConfigError, DeviceAssignment, GPUSetup, SetupError
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.model.slot_request import SlotsFull
from dask_gpusetup.runtime.slot_lease import PREVIOUS_GPU, SlotLease
from dask_gpusetup.testing import SimulatedGPU
from tests.hardware.other_program import other_program
from tests.harness import MiB

TWO_ISLANDS = [SimulatedGPU(island=index % 2) for index in range(8)]


class Leases(list):
    def take(self, count=1, given=None, **arguments):
        self.append(lease := SlotLease(given))
        slot = lease.acquire(DeviceAssignment(gpus_per_worker=count, **arguments))
        return [device.index for device in slot.devices]

    def close(self):
        while self:
            self.pop().release()


def listed(count, **arguments):
    slots = GPUSetup(DeviceAssignment(gpus_per_worker=count, **arguments)).slots()
    return [[device.index for device in slot.devices] for slot in slots]


def test_sets_stay_in_their_islands_and_are_never_shared(simulate_gpus):
    def check(uuids):
        assert listed(2) == [[0, 2], [1, 3], [4, 6], [5, 7]]
        assert listed(4, exclude=0) == [[1, 3, 5, 7]]
        assert listed(2, devices="1,0") == [[1, 0]]
        with closing(Leases()) as held:
            assert [held.take(n) for n in (2, 2, 4)] == [[0, 2], [4, 6], [1, 3, 5, 7]]
            with pytest.raises(SetupError, match=r"no set of 2 is free.*--when-full"):
                held.take(2)
            with pytest.raises(SetupError, match="belongs to a worker with several"):
                held.take(1)
            assert held.take(2, when_full="cpu") == held.take(when_full="cpu") == []
            held[0].release()
            assert [held.take(1) for _ in range(4)] == [[0], [2], [0], [2]]
        with closing(Leases()) as held:
            held.take(devices=4, workers_per_gpu=8)
            assert held.take(4) == [1, 3, 5, 7]
            assert held.take(2) == [0, 2]
            held[1].release()
            held.take(3)
            with pytest.raises(SetupError, match="NVLink island"):
                held.take(2)
            assert held.take(2, devices="6,7") == [6, 7]
        with closing(Leases()) as held, other_program(0, 900 * MiB):
            assert held.take(4) == [1, 3, 5, 7]
            assert held.take(2) == [2, 4]
        with closing(Leases()) as held:
            assert held.take(2, uuids[::-1]) == [7, 6]
            with pytest.raises(SetupError, match="among GPUs 6, 5 "):
                held.take(2, uuids[6::-1])
            os.environ[PREVIOUS_GPU] = f"{uuids[3]},{uuids[1]}"
            assert [held.take(2), held.take(2)] == [[3, 1], [0, 2]]

    sim = simulate_gpus(TWO_ISLANDS)
    sim.run(check, sim.uuids)


def test_a_waiting_worker_holds_and_logs_nothing_and_fractions_pack(simulator):
    def check():
        logged, handler = [], logging.Handler()
        handler.emit = logged.append
        with closing(Leases()) as held:
            half = {"workers_per_gpu": 2, "when_full": "wait"}
            assert [held.take(**half) for _ in range(3)] == [[0], [0], [1]]
            logging.getLogger("distributed.worker.gpusetup").addHandler(handler)
            with pytest.raises(SlotsFull):
                held.take(2, when_full="wait")
            assert not logged
            assert held.take(when_full="wait") == [2]
            assert "faulty" in logged[0].getMessage()
            with pytest.raises(SlotsFull):
                held.take(when_full="wait")
            assert held.take(**half) == [1]

    simulator.damage_memory(3)
    simulator.run(check)


def test_a_set_cannot_change_and_must_come_before_cuda(simulator):
    def check():
        with closing(Leases()) as held:
            held.take(2)
            for other in (
                {},
                {"gpus_per_worker": 3},
                {"gpus_per_worker": 2, "exclude": 1},
            ):
                with pytest.raises(
                    SetupError, match=r"GPU 0 .* and GPU 1 .* cannot ch"
                ):
                    held[0].acquire(DeviceAssignment(**other))
            hidden = held[0].acquire(
                DeviceAssignment(gpus_per_worker=2, hide_peers=True)
            )
            assert hidden.visible == hidden.devices
        os.environ["CUDA_VISIBLE_DEVICES"] = "3,0,1,2"
        driver.call("cuInit", 0)
        with closing(Leases()) as held:
            assert [held.take(2), held.take(2)] == [[3, 0], [1, 2]]
            held[0].check_in_time(is_new=True)
            with pytest.raises(SetupError, match=r"devices 0 to 1.*nanny_plugin"):
                held[1].check_in_time(is_new=True)

    simulator.run(check)


def test_too_few_whole_gpus_are_one_error_and_mig_is_left_out(simulate_gpus):
    def check():
        assert listed(2) == [[1, 2]]
        for attempt in (listed, Leases().take):
            with pytest.raises(SetupError, match=r"=3 needs whole GPUs.* 2 are MIG"):
                attempt(3)
            with pytest.raises(SetupError, match=r"=3 is more than the 2 .*GPU 1, 2"):
                attempt(3, exclude=0, when_full="wait")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        assert listed(2) == [[]]

    divided = SimulatedGPU(mig=["256MiB"] * 2)
    simulate_gpus([divided, SimulatedGPU(), SimulatedGPU()]).run(check)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"workers_per_gpu": 2}, "Leave one of the two at 1"),
        ({"devices": "MIG-aa,MIG-bb"}, "names MIG instances"),
        ({"devices": 3}, "devices names only 1"),
    ],
)
def test_a_set_that_no_host_could_give_is_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        DeviceAssignment(gpus_per_worker=2, **arguments)


def test_a_worker_with_one_gpu_asks_nothing_of_the_topology(simulate_gpus):
    names = ["NvLinkState", "P2PStatus", "TopologyCommonAncestor"]
    sim = simulate_gpus(2, hanging=[f"nvmlDeviceGet{name}" for name in names])
    assert sim.run(lambda: (listed(1), Leases().take())) == ([[0], [1]], [0])
