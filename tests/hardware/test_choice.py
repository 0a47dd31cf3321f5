"""Which GPU a worker takes on a host that others use too, and what it is told."""

import json
import os
import pwd

import pytest
from click.testing import CliRunner

from dask_gpusetup import DeviceAssignment, GPUSetup, SetupError
from dask_gpusetup.cli import gpusetup
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.hardware.cuda.occupancy import Occupancy
from dask_gpusetup.runtime.slot_lease import SlotLease
from dask_gpusetup.testing import SimulatedGPU
from tests.hardware.other_program import other_program
from tests.harness import MiB
from tests.simulator.calls import in_fork


def order_taken(count, **arguments):
    leases = [SlotLease() for _ in range(count)]
    slots = [lease.acquire(DeviceAssignment(**arguments)) for lease in leases]
    for lease in leases:
        lease.release()
    return [slot.device.index for slot in slots]


def test_the_freest_gpu_comes_first_and_a_display_last(simulate_gpus):
    def check():
        idle = order_taken(5)
        with other_program(0, 900 * MiB), other_program(2, 200 * MiB):
            with other_program(3, 10 * MiB):
                used = order_taken(10, workers_per_gpu=2)
            # CUDA has started on GPU 0, and only some workers can leave that.
            driver.call("cuInit", 0)
            leases = [SlotLease(can_rebind=can) for can in (True, False)]
            late = [each.acquire(DeviceAssignment()).device.index for each in leases]
        return idle, used, late

    gpus = [SimulatedGPU(), SimulatedGPU(display=True), SimulatedGPU()]
    sim = simulate_gpus([*gpus, SimulatedGPU(), SimulatedGPU("8GiB")])
    assert sim.run(check) == ([0, 2, 3, 4, 1], [3, 4, 2, 1, 0] * 2, [3, 0])


def test_a_gpu_that_admits_no_worker_comes_after_a_full_one():
    held = Occupancy(is_exclusive=True, processes=("any",))
    for closed in (held, Occupancy(is_prohibited=True)):
        assert closed.rank > Occupancy(held=1, drives_display=True).rank
    assert Occupancy(is_exclusive=True).rank == Occupancy().rank


def test_excluded_and_faulty_gpus_are_neither_taken_nor_seen(simulator):
    def seen(lease=None, **arguments):
        lease, assignment = lease or SlotLease(), DeviceAssignment(**arguments)
        visible = lease.acquire(assignment).visible
        lease.release()
        assert GPUSetup(assignment).slots()[0].visible == visible
        return [device.index for device in visible]

    def check(uuids):
        assert seen() == [1, 2, 3]
        assert seen(exclude=1) == [2, 3]
        assert seen(exclude=[uuids[2][:12], 1, "GPU-ffffffff-f", 9]) == [3]
        assert seen(devices="3,2,0", exclude="2") == [3]
        assert seen(exclude=range(4)) == []
        assert seen(SlotLease([*uuids[1:], uuids[0]])) == [1, 2, 3]
        with pytest.raises(SetupError, match=r"exclude=\(0, 1, 2, 3\) leaves none"):
            seen(exclude=range(4), require_gpu=True, when_full="cpu")
        beyond_the_slots = DeviceAssignment(require_gpu=True, when_full="cpu")
        assert SlotLease([]).acquire(beyond_the_slots).device is None
        only_faulty = DeviceAssignment(exclude="1,2,3")
        for refused in (
            lambda: SlotLease(uuids).acquire(DeviceAssignment()),
            lambda: SlotLease().acquire(only_faulty),
            GPUSetup(only_faulty).slots,
        ):
            with pytest.raises(SetupError, match=r"GPU 0 .* ECC errors"):
                refused()
        given = SlotLease(uuids[1:])
        given.acquire(DeviceAssignment())
        with pytest.raises(SetupError, match="cannot change GPUs"):
            given.acquire(DeviceAssignment(exclude=1))

    simulator.damage_memory(0)
    simulator.run(check, simulator.uuids)


def test_the_devices_command_shows_use_and_what_to_type(simulate_gpus):
    def run(*flags):
        return CliRunner().invoke(gpusetup, ["devices", *flags]).output

    def check():
        lease = SlotLease()
        lease.acquire(DeviceAssignment(devices=0, workers_per_gpu=2))
        with other_program(0, 256 * MiB) as pid:
            table, listed = run(), json.loads(run("--json"))
        for gpu in listed:
            if not gpu["fault"]:
                (slot,) = GPUSetup(DeviceAssignment(gpu["selector"])).slots()
                assert slot.device.uuid == gpu["uuid"]
        return pid, table, listed, run("--count"), run("--count", "--all")

    slow = SimulatedGPU(name="Tesla T4", display=True)
    sim = simulate_gpus([slow, SimulatedGPU(speed=3), SimulatedGPU(speed=2), slow])
    sim.damage_memory(3)
    pid, table, listed, *counts = sim.run(check)
    assert [(gpu["selector"], gpu["index"]) for gpu in listed] == [
        ("0", 1),
        ("1", 2),
        ("2", 0),
        ("3", 3),
    ]
    assert (listed[0]["claims"], listed[2]["free_memory"]) == ([0.5], 768 * MiB)
    assert counts == ["3\n", "4\n"]
    _, fast, _, used, faulty, why = [" ".join(r.split()) for r in table.splitlines()]
    assert fast.startswith("0 NVIDIA H100 80GB HBM3 1.00 GiB 1.00 GiB none 1 (50%)")
    user = pwd.getpwuid(os.getuid()).pw_name
    assert used.startswith(f"2 Tesla T4 1.00 GiB 768.00 MiB {user} (pid {pid}) none")
    assert used.endswith("display, GPU 0 in nvidia-smi")
    assert faulty.endswith("faulty, display")
    assert "uncorrectable ECC" in why


def test_whoever_holds_an_exclusive_gpu_is_named(simulate_gpus):
    def refusal():
        def start():
            lease = SlotLease()
            lease.acquire(DeviceAssignment())
            with pytest.raises(SetupError) as caught:
                driver.primary_context()
            return str(caught.value)

        return in_fork(start)

    def check():
        with other_program(0, MiB) as pid:
            stranger = refusal()
            first = SlotLease()
            first.acquire(DeviceAssignment())
            return pid, stranger, refusal()

    sim = simulate_gpus([SimulatedGPU(compute_mode="exclusive-process")])
    pid, stranger, worker = sim.run(check)
    assert f"held by process {pid} (python" in stranger
    assert "one worker per GPU" not in stranger
    assert "Run one worker per GPU" in worker
