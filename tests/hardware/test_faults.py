import os
import re
from pathlib import Path

import pytest

from dask_gpusetup import ConfigError, visible_devices
from dask_gpusetup.hardware import faults
from dask_gpusetup.hardware.cuda import health, nvml
from dask_gpusetup.testing import SimulatedGPU


def kinds():
    devices = visible_devices()
    found = faults.find_faults(devices)
    return [found[device].kind if device in found else None for device in devices]


def record(position, xid, is_of_card=True):
    device = visible_devices()[position]
    nvml.ask(lambda: faults.record_xid(device, health.Xid(xid, is_of_card)))
    return faults.find_faults([device])[device]


def test_each_fault_lasts_until_its_own_repair(simulate_gpus):
    sim = simulate_gpus(6)
    sim.damage_memory(0)
    sim.damage_memory(1, remap_fails=True)
    sim.raise_xid(2, 119, needs_reset=True)
    sim.raise_xid(3, 119, needs_reset=True)

    def before():
        record(3, 119)
        fix = record(4, 74).fix
        found = kinds()
        os.environ["DASK_GPUSETUP__IGNORE_FAULTS"] = "ecc,74"
        return fix, found, kinds()

    fix, found, not_ignored = sim.run(before)
    assert found == ["ecc", "row-remap", "reset", "119", "74", None]
    assert not_ignored == [None, "row-remap", "reset", "119", None, None]

    for index in range(6):
        sim.reset_gpu(index)

    def after():
        found = kinds()
        path = Path(re.search(r"delete (\S+)\. ", fix)[1])
        path.rename(path.with_name(re.sub(r"boot-\w+", "boot-earlier", path.name)))
        return found, kinds()

    assert sim.run(after) == (
        [None, "row-remap", None, None, "74", None],
        [None, "row-remap", None, None, None, None],
    )


def test_an_xid_condemns_one_mig_instance_or_the_whole_card(simulate_gpus):
    sim = simulate_gpus([SimulatedGPU(mig=["256MiB"] * 2)] * 2)

    def check():
        record(0, 95, is_of_card=False)
        record(2, 74)
        return kinds()

    assert sim.run(check) == ["95", None, "74", "74"]


def test_ignored_faults_are_read_from_any_spelling():
    for value in ([63, "ecc"], (63, "ecc"), "63,ecc", "[63, 'ecc']"):
        assert faults.parse_ignored(value) == {"63", "ecc"}
    assert faults.parse_ignored(63) == {"63"}
    with pytest.raises(ConfigError, match="'True', which is no kind of fault"):
        faults.parse_ignored(True)
