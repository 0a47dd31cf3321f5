"""Several processes on one machine."""

import contextlib
import os
import subprocess
import sys

import pynvml
import pytest

from dask_gpusetup.testing import SimulatedGPU
from tests.simulator.calls import MiB, cu, error, in_fork, ok, use_gpu

# Its forked child lives until stdin closes, and must not keep the memory.
HOLDER = """
import ctypes, os, sys
cuda = ctypes.CDLL("libcuda.so.1")
context, pointer = ctypes.c_void_p(), ctypes.c_uint64()
assert cuda.cuInit(0) == 0
assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
assert cuda.cuCtxSetCurrent(context) == 0
assert cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(int(sys.argv[1]))) == 0
if os.fork() == 0:
    print("ready", flush=True)
for line in sys.stdin:
    pass
"""


@contextlib.contextmanager
def holder(device, size):
    command = ["env", f"CUDA_VISIBLE_DEVICES={device}", sys.executable, "-Sc", HOLDER]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*command, str(size)], **pipes) as process:
        assert process.stdout.readline() == b"ready\n"
        yield process


def test_memory_is_shared_and_freed_by_sigkill(simulator):
    def check():
        use_gpu(1)
        with holder(1, 600 * MiB) as neighbour:
            assert ok(cu.cuMemGetInfo())[0] == 424 * MiB
            assert error(cu.cuMemAlloc(500 * MiB)) == "OUT_OF_MEMORY"
            neighbour.kill()
            neighbour.wait()
            ok(cu.cuMemAlloc(500 * MiB))

    simulator.run(check)
    with holder(2, 5), holder(2, 7):
        assert [simulator.used_memory(i) for i in range(4)] == [0, 0, 12, 0]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_other_users_are_let_in_only_on_request(simulate_gpus):
    def as_nobody():
        os.setuid(65534)
        try:
            use_gpu()
        except Exception:
            return None
        os.mkdir(os.environ["DASK_GPUSETUP__CLAIMS_DIRECTORY"] + "/mine")
        return ok(cu.cuMemGetInfo())[0]

    def free_memory_for_nobody():
        with holder(0, 600 * MiB):
            return in_fork(as_nobody)

    assert simulate_gpus().run(free_memory_for_nobody) is None
    assert simulate_gpus(all_users=True).run(free_memory_for_nobody) == 424 * MiB


def test_compute_modes_are_enforced(simulate_gpus):
    modes = ["exclusive-process", "prohibited"]
    sim = simulate_gpus([SimulatedGPU(compute_mode=mode) for mode in modes])

    def check():
        ok(cu.cuInit(0))
        assert error(cu.cuDevicePrimaryCtxRetain(1)) == "DEVICE_UNAVAILABLE"
        with holder(0, 1):
            assert error(cu.cuDevicePrimaryCtxRetain(0)) == "DEVICE_UNAVAILABLE"
        use_gpu(0)
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(2))
        return list(map(pynvml.nvmlDeviceGetComputeMode, handles))

    assert sim.run(check) == [
        pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        pynvml.NVML_COMPUTEMODE_PROHIBITED,
    ]


def test_nvml_lists_processes_by_gpu_and_by_instance(simulate_gpus):
    sim = simulate_gpus([SimulatedGPU(), SimulatedGPU(mig=["128MiB", "256MiB"])])

    def usage(uuids):
        pynvml.nvmlInit()
        return [
            (
                pynvml.nvmlDeviceGetMemoryInfo(handle).used,
                {
                    process.pid: process.usedGpuMemory
                    for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
                },
            )
            for handle in map(pynvml.nvmlDeviceGetHandleByUUID, uuids)
        ]

    instances = sim.mig_uuids(1)
    with holder(0, 3) as a, holder(0, 4) as b, holder(instances[1], 5) as c:
        assert sim.run(usage, sim.uuids + instances) == [
            (7, {a.pid: 3, b.pid: 4}),
            (5, {c.pid: 5}),
            (0, {}),
            (5, {c.pid: 5}),
        ]
        assert sim.used_memory(1) == 5
