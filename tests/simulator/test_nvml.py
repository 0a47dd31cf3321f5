import os

import pynvml as nv
import pytest

from dask_gpusetup.testing import SimulatedGPU


def test_gpus_are_described_in_pci_order(simulate_gpus):
    sim = simulate_gpus(
        [
            SimulatedGPU("256MiB", name="Tesla T4", uuid="GPU-aa1", cpus=[1, 65]),
            SimulatedGPU(speed=2, nvlink=True),
            SimulatedGPU(unified_memory=True),
        ]
    )

    def check(uuids):
        with pytest.raises(nv.NVMLError_Uninitialized):
            nv.nvmlDeviceGetCount()
        nv.nvmlInit()
        handles = list(
            map(nv.nvmlDeviceGetHandleByIndex, range(nv.nvmlDeviceGetCount()))
        )
        assert list(map(nv.nvmlDeviceGetUUID, handles)) == uuids
        small, linked, unified = handles
        assert nv.nvmlDeviceGetName(small) == "Tesla T4"
        assert nv.nvmlDeviceGetMemoryInfo(small, nv.nvmlMemory_v2).total == 2**28
        assert list(nv.nvmlDeviceGetCpuAffinity(small, 3)) == [2, 2, 0]
        every = nv.nvmlDeviceGetCpuAffinity(linked, 128)
        assert sum(word.bit_count() for word in every) == os.cpu_count()
        assert nv.nvmlDeviceGetNvLinkState(linked, 0) == nv.NVML_FEATURE_ENABLED
        assert nv.nvmlSystemGetCudaDriverVersion() // 1000 >= 12
        with pytest.raises(nv.NVMLError_NotSupported):
            nv.nvmlDeviceGetNvLinkState(small, 0)
        with pytest.raises(nv.NVMLError_NotSupported):
            nv.nvmlDeviceGetMemoryInfo(unified)
        with pytest.raises(nv.NVMLError_NotSupported):
            nv.nvmlDeviceGetFanSpeed(small)
        with pytest.raises(nv.NVMLError_NotFound):
            nv.nvmlDeviceGetHandleByUUID("GPU-aa1")

    assert sim.uuids[0].startswith("GPU-aa1")
    sim.run(check, sim.uuids, env={"CUDA_VISIBLE_DEVICES": "1"})


def test_mig_instances(simulate_gpus):
    name = "NVIDIA A100-SXM4-40GB"
    sim = simulate_gpus([SimulatedGPU("40GiB", name, mig=["4864MiB", "20GiB"])])

    def describe():
        nv.nvmlInit()
        card = nv.nvmlDeviceGetHandleByIndex(0)
        assert nv.nvmlDeviceGetMigMode(card) == [1, 1]
        assert nv.nvmlDeviceGetMaxMigDeviceCount(card) == 7
        with pytest.raises(nv.NVMLError_NotFound):
            nv.nvmlDeviceGetMigDeviceHandleByIndex(card, 2)
        instances = [nv.nvmlDeviceGetMigDeviceHandleByIndex(card, i) for i in (0, 1)]
        parent = nv.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(instances[1])
        assert not nv.nvmlDeviceIsMigDeviceHandle(parent)
        return [
            (
                nv.nvmlDeviceGetUUID(instance),
                nv.nvmlDeviceGetName(instance),
                nv.nvmlDeviceGetMemoryInfo(instance).total // 2**20,
                nv.nvmlDeviceGetGpuInstanceId(instance),
            )
            for instance in instances
        ]

    first, second = sim.mig_uuids(0)
    assert sim.run(describe) == [
        (first, f"{name} MIG 1g.5gb", 4864, 7),
        (second, f"{name} MIG 3g.20gb", 20480, 8),
    ]


def test_a_card_whose_instances_alone_were_granted_refuses_queries(simulate_gpus):
    sim = simulate_gpus([SimulatedGPU(mig=["256MiB"], instances_only=True)])

    def check():
        nv.nvmlInit()
        card = nv.nvmlDeviceGetHandleByIndex(0)
        assert nv.nvmlDeviceGetName(card)
        instance = nv.nvmlDeviceGetMigDeviceHandleByIndex(card, 0)
        for query in (
            nv.nvmlDeviceGetMemoryInfo,
            nv.nvmlDeviceGetBAR1MemoryInfo,
            nv.nvmlDeviceGetComputeRunningProcesses,
            nv.nvmlDeviceGetGraphicsRunningProcesses,
        ):
            query(instance)
            with pytest.raises(nv.NVMLError_NoPermission):
                query(card)
        return nv.nvmlErrorString(nv.NVML_ERROR_NO_PERMISSION)

    assert sim.run(check) == "Insufficient Permissions"


def test_a_display_and_damaged_memory(simulate_gpus):
    sim = simulate_gpus([SimulatedGPU(display=True), SimulatedGPU(), SimulatedGPU()])

    def describe():
        nv.nvmlInit()
        kind = nv.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
        return [
            (
                nv.nvmlDeviceGetDisplayActive(handle),
                nv.nvmlDeviceGetTotalEccErrors(handle, kind, nv.NVML_VOLATILE_ECC),
                nv.nvmlDeviceGetTotalEccErrors(handle, kind, nv.NVML_AGGREGATE_ECC),
                nv.nvmlDeviceGetRemappedRows(handle)[2:],
            )
            for handle in map(nv.nvmlDeviceGetHandleByIndex, range(3))
        ]

    sim.damage_memory(1)
    sim.damage_memory(2, remap_fails=True)
    sim.reset_gpu(2)
    assert sim.run(describe) == [
        (1, 0, 0, (0, 0)),
        (0, 1, 1, (1, 0)),
        (0, 0, 1, (0, 1)),
    ]
