import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pynvml as nv
import pytest

from tests.simulator.calls import allocate, cu, error, ok, use_gpu


def start_both():
    try:
        nv.nvmlInit()
        nvml = nv.nvmlDeviceGetCount()
    except nv.NVMLError as failure:
        nvml = failure.value
    return nvml, error(cu.cuInit(0))


@pytest.mark.parametrize(
    ("options", "nvml", "cuda"),
    [
        ({"gpus": 0}, 0, "NO_DEVICE"),
        ({"nvml": False}, nv.NVML_ERROR_LIBRARY_NOT_FOUND, "CUDA_SUCCESS"),
        (
            {"broken": True},
            nv.NVML_ERROR_LIB_RM_VERSION_MISMATCH,
            "SYSTEM_DRIVER_MISMATCH",
        ),
    ],
    ids=["no-gpus", "no-nvml", "broken"],
)
def test_start_up(simulate_gpus, options, nvml, cuda):
    assert simulate_gpus(**options).run(start_both) == (nvml, cuda)


def test_single_queries_fail_or_hang(simulate_gpus):
    sim = simulate_gpus(
        unsupported=["nvmlDeviceGetComputeRunningProcesses"],
        hanging=["nvmlDeviceGetName"],
    )

    def check():
        nv.nvmlInit()
        handle = nv.nvmlDeviceGetHandleByIndex(0)
        stuck = threading.Thread(
            target=nv.nvmlDeviceGetName, args=[handle], daemon=True
        )
        stuck.start()
        with pytest.raises(nv.NVMLError_NotSupported):
            nv.nvmlDeviceGetComputeRunningProcesses(handle)
        assert nv.nvmlDeviceGetMemoryInfo(handle).total == 2**30
        stuck.join(0.2)
        return stuck.is_alive()

    assert sim.run(check)


def test_a_gpu_is_lost_under_a_running_process(simulator, tmp_path):
    ready, lost = tmp_path / "ready", tmp_path / "lost"
    os.mkfifo(ready), os.mkfifo(lost)

    def victim():
        nv.nvmlInit()
        handle = nv.nvmlDeviceGetHandleByIndex(1)
        use_gpu(1)
        pointer = allocate(8)
        ready.write_text(""), lost.read_text()
        assert error(cu.cuMemcpyDtoH(bytearray(8), pointer, 8)) == "UNKNOWN"
        assert error(cu.cuMemAlloc(8)) == "UNKNOWN"
        with pytest.raises(nv.NVMLError_GpuIsLost):
            nv.nvmlDeviceGetMemoryInfo(handle)
        use_gpu(0)
        allocate(8)

    def newcomer():
        use_gpu()
        nv.nvmlInit()
        with pytest.raises(nv.NVMLError_GpuIsLost):
            nv.nvmlDeviceGetHandleByIndex(1)
        return nv.nvmlDeviceGetCount(), ok(cu.cuDeviceGetCount())

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(simulator.run, victim)
        ready.read_text()
        simulator.lose_gpu(1)
        lost.write_text("")
        running.result()
    assert simulator.run(newcomer) == (4, 3)
