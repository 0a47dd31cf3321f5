"""What NVML says of the GPUs' connections, held against the driver."""

import itertools

import pynvml
import pytest

from dask_gpusetup import DeviceAssignment, GPUSetup, visible_devices
from dask_gpusetup.hardware.cuda import driver, nvml
from dask_gpusetup.hardware.cuda.links import read_topology


def test_nvlinks_agree_with_peer_access_and_sets_with_islands(machine):
    def check():
        gpus = visible_devices()
        if len(gpus) < 2 or any(gpu.is_mig for gpu in gpus):
            return False
        topology = read_topology(gpus)
        assert driver.started_on() is None
        driver.call("cuInit", 0)
        pynvml.nvmlInit()
        for (i, one), (j, other) in itertools.combinations(enumerate(gpus), 2):
            pair = frozenset((one.uuid, other.uuid))
            assert 1 <= topology.nearness.get(pair, 1) <= 6
            handles = [pynvml.nvmlDeviceGetHandleByUUID(g.uuid) for g in (one, other)]
            status = nvml.optional(
                pynvml.nvmlDeviceGetP2PStatus,
                *handles,
                pynvml.NVML_P2P_CAPS_INDEX_NVLINK,
            )
            if topology.nvlinks[pair]:
                assert status in (None, pynvml.NVML_P2P_STATUS_OK)
                assert driver.call("cuDeviceCanAccessPeer", i, j)
                assert nvml.has_active_link(one)
        for slot in GPUSetup(DeviceAssignment(gpus_per_worker=2)).slots():
            first, second = (
                next(island for island in topology.islands if gpu in island)
                for gpu in slot.devices
            )
            assert first == second or len(first) == len(second) == 1
        return True

    if not machine(check):
        pytest.skip("needs two whole GPUs")
