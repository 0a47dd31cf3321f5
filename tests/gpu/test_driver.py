"""The same checks on the simulator and on hardware, so that a difference is seen."""

import os
import warnings

import pytest

from dask_gpusetup import visible_devices
from dask_gpusetup.hardware.device import bare_uuid
from dask_gpusetup.hardware.inventory import read_host
from dask_gpusetup.testing import SimulatedGPU, Simulator
from dask_gpusetup.testing._machine import MACHINE_VARIABLE
from tests.gpu import capture_facts, model_facts, pool_facts, stream_facts  # noqa: F401
from tests.gpu.driver_facts import FACTS, NotHere, try_all
from tests.simulator.calls import cu, enumerate_with, in_fork
from tests.simulator.test_visibility import TABLE

# The table is for four GPUs. These rows show each of its rules with one.
ONE_GPU = ["0", " 0", "0,", "0,-1", "0,99", "99,0", "0,0", "GPU-aa1", "GPU-aa1,0"]
ONE_GPU += ["0,GPU-aa1", "GPU-aa1,GPU-aa1", "GPU-dd,GPU-aa1"]
ROWS = [*TABLE, *ONE_GPU]


@pytest.fixture(scope="module")
def outcomes(machine):
    return machine(try_all, FACTS)


def judge(outcome, machine):
    if isinstance(outcome, NotHere) and not machine.simulator:
        pytest.skip(str(outcome))
    if isinstance(outcome, Exception):
        raise outcome
    assert outcome is None, f"the process ended with status {outcome}"


@pytest.mark.parametrize("name", FACTS)
def test_fact(machine, outcomes, name):
    judge(outcomes[name], machine)


@pytest.mark.parametrize("fact", model_facts.GPUS)
def test_fact_of_a_described_gpu(machine, simulate_gpus, fact):
    # The host is simulated too when gpu-ci is rehearsed.
    is_simulated = machine.simulator or MACHINE_VARIABLE in os.environ
    run = simulate_gpus([model_facts.GPUS[fact]]).run if is_simulated else machine
    judge(run(try_all, {fact: fact})[fact], machine)


def spelt_for(uuids, row):
    """Put the starts of these GPUs' UUIDs in place of the table's."""
    if row is None:
        return None
    absent = "GPU-00000000-0000"
    first, second, third, fourth = [*(u[:12] for u in uuids), *[absent] * 3][:4]
    names = {"GPU-aa1": first, "GPU-bb3": third, "GPU-bb": third[:-1]}
    names |= {"GPU-cc": fourth, "GPU-dd": absent}
    shared = next(first[:n] for n in range(12, 0, -1) if second.startswith(first[:n]))
    names["GPU-aa"] = shared if uuids[1:] else absent
    return ",".join(names.get(entry, entry) for entry in row.split(","))


def ask_driver_and_package(environments):
    def ask(variables):
        os.environ.pop("SLURM_JOB_ID", None)
        by_driver = enumerate_with(variables)
        warnings.simplefilter("ignore")
        return by_driver, [bare_uuid(device.uuid) for device in visible_devices()]

    cu.cuDriverGetVersion()  # loads the bindings once, and starts nothing
    return [in_fork(ask, variables) for variables in environments]


@pytest.fixture(scope="module")
def answers(machine):
    """By row: from the driver, the package, and a simulator with the same UUIDs."""
    host = machine(read_host)
    if host.has_gaps or any(card.in_mig_mode for card in host.cards):
        pytest.skip("the table is for hosts without MIG or unreachable GPUs")
    uuids = [card.uuid for card in host.cards]
    environments = [
        {"CUDA_VISIBLE_DEVICES": spelt_for(uuids, r), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        for r in ROWS
    ]
    found = machine(ask_driver_and_package, environments)
    with Simulator([SimulatedGPU(uuid=uuid) for uuid in uuids]) as twin:
        simulated = twin.run(ask_driver_and_package, environments)
    return {
        row: (by_driver, by_package, by_twin)
        for row, (by_driver, by_package), (by_twin, _) in zip(
            ROWS, found, simulated, strict=True
        )
    }


@pytest.mark.parametrize("row", ROWS, ids=repr)
def test_visibility(answers, row):
    by_driver, by_package, by_twin = answers[row]
    # Text is the error of cuInit.
    assert by_package == ([] if isinstance(by_driver, str) else by_driver)
    assert by_twin == by_driver
