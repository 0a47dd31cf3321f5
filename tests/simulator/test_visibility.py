import os

import pytest

from dask_gpusetup.testing import SimulatedGPU, Simulator
from tests.simulator.calls import MiB, cu, enumerate_with, error, in_fork, ok

# A list of PCI indices, or the error of cuInit.
TABLE = {
    None: [0, 1, 2, 3],
    **dict.fromkeys(["", "-1", "NoDevFiles", "none", "all", "[0,1]"], "NO_DEVICE"),
    "2,1": [2, 1],
    "1, 0": [1, 0],
    "0,1,": [0, 1],
    "0,2,-1,1": [0, 2],
    "1,7,0": [1],
    "0,1,2,1": "INVALID_DEVICE",
    "0-3": [0],
    "0;1": [0],
    "0 1": [0],
    "GPU-cc,GPU-aa1": [3, 0],
    "GPU-bb,GPU-aa,GPU-cc": [2],
    "GPU-bb,0": [2],
    "0,GPU-bb": [0],
    "GPU-dd": "NO_DEVICE",
    "GPU-bb,GPU-bb3": "INVALID_DEVICE",
}


def enumerate_each(environments):
    cu.cuDriverGetVersion()  # loads the bindings once, and starts nothing
    return [in_fork(enumerate_with, variables) for variables in environments]


def seen_on(sim, uuids, environments):
    digits = [text[4:] for text in uuids]
    return [
        outcome if isinstance(outcome, str) else [digits.index(u) for u in outcome]
        for outcome in sim.run(enumerate_each, environments)
    ]


@pytest.fixture(scope="module")
def outcomes():
    prefixes = ["GPU-aa1", "GPU-aa2", "GPU-bb3", "GPU-cc4"]
    with Simulator([SimulatedGPU(uuid=prefix) for prefix in prefixes]) as sim:
        seen = seen_on(sim, sim.uuids, [{"CUDA_VISIBLE_DEVICES": v} for v in TABLE])
    return dict(zip(TABLE, seen, strict=True))


@pytest.mark.parametrize("value", TABLE, ids=repr)
def test_visible_devices(outcomes, value):
    assert outcomes[value] == TABLE[value]


def test_indices_follow_the_device_order(simulate_gpus):
    sim = simulate_gpus([SimulatedGPU(speed=speed) for speed in (1, 3, 1, 3)])
    environments = [
        {},
        {"CUDA_DEVICE_ORDER": "FASTEST_FIRST", "CUDA_VISIBLE_DEVICES": "2,0"},
        {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"},
        {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": "2,0"},
    ]
    assert seen_on(sim, sim.uuids, environments) == [
        [1, 3, 0, 2],
        [0, 1],
        [0, 1, 2, 3],
        [2, 0],
    ]


def test_a_process_gets_one_mig_instance(simulate_gpus):
    sim = simulate_gpus([SimulatedGPU(), SimulatedGPU(mig=[128 * MiB, 256 * MiB])])
    whole, card = sim.uuids
    first, second = sim.mig_uuids(1)
    expected = {
        None: [1],
        "0": [0],
        "1": [1],
        card: [1],
        second: [2],
        f"{second},{first}": [2],
        f"MIG-{card}/8/0": [2],
        f"MIG-{card}/9/0": "NO_DEVICE",
    }
    environments = [{"CUDA_VISIBLE_DEVICES": value} for value in expected]
    seen = seen_on(sim, [whole, first, second], environments)
    assert dict(zip(expected, seen, strict=True)) == expected


def test_the_list_is_read_once(simulator):
    def check():
        assert error(cu.cuDeviceGetCount()) == "NOT_INITIALIZED"
        assert ok(cu.cuDriverGetVersion()) >= 12080
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
        ok(cu.cuInit(0))
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        ok(cu.cuInit(0))
        return ok(cu.cuDeviceGetCount())

    assert simulator.run(check) == 2
