import ctypes
import faulthandler
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dask_gpusetup.testing import SimulatedGPU
from tests.simulator.calls import (
    MiB,
    allocate,
    cu,
    error,
    in_fork,
    ok,
    pointer_attribute,
    read,
    use_gpu,
)


def test_a_gpu_fills_up_to_the_byte(simulate_gpus):
    sim = simulate_gpus([SimulatedGPU("80GiB")])

    def check():
        use_gpu()
        pool = allocate(80 * 2**30 - 100)
        assert error(cu.cuMemAlloc(101)) == "OUT_OF_MEMORY"
        assert error(cu.cuMemAlloc(2**64 - 1)) == "OUT_OF_MEMORY"
        assert allocate(100) % 256 == 0
        ok(cu.cuMemAllocManaged(MiB, 1))
        ok(cu.cuMemFree(pool))
        assert ok(cu.cuMemGetInfo()) == [80 * 2**30 - 100, 80 * 2**30]

    sim.run(check)
    assert sim.used_memory(0) == 0


def test_only_the_driver_can_follow_a_device_pointer(simulator):
    def check():
        use_gpu(1)
        pointer = allocate(1000)
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        assert in_fork(ctypes.string_at, pointer, 1) == -signal.SIGSEGV
        start, size = ok(cu.cuMemGetAddressRange(pointer + 999))
        assert (int(start), size) == (pointer, 1000)
        assert error(cu.cuMemGetAddressRange(pointer + 1000)) == "NOT_FOUND"
        assert ok(pointer_attribute("DEVICE_ORDINAL", pointer + 5)) == 1
        assert ok(pointer_attribute("MEMORY_TYPE", pointer)) == 2
        assert error(pointer_attribute("MEMORY_TYPE", id(start))) == "INVALID_VALUE"
        assert error(cu.cuMemcpyHtoD(pointer + 1, bytes(1000), 1000)) == "INVALID_VALUE"
        assert error(cu.cuMemFree(pointer + 256)) == "INVALID_VALUE"
        ok(cu.cuMemFree(pointer))
        assert error(cu.cuMemcpyDtoH(bytearray(1), pointer, 1)) == "INVALID_VALUE"

        managed = int(ok(cu.cuMemAllocManaged(4, 1)))
        ok(cu.cuMemsetD8(managed, ord("m"), 4))
        assert ctypes.string_at(managed, 4) == b"mmmm"
        assert ok(pointer_attribute("IS_MANAGED", managed))

    simulator.run(check)


def test_copies_move_bytes_and_are_counted(simulator):
    def work():
        use_gpu()
        stream, one, other = ok(cu.cuStreamCreate(0)), allocate(12), allocate(12)
        ok(cu.cuMemcpyHtoDAsync(one, b"abcdefghijkl", 12, stream))
        ok(cu.cuMemcpy(other, one, 12))
        ok(cu.cuMemsetD16(other + 2, 0x2D2B, 3))
        ok(cu.cuMemsetD2D8(one, 4, ord("."), 1, 3))
        assert read(other, 12) == b"ab+-+-+-ijkl"

        job, host = cu.CUDA_MEMCPY2D(), ok(cu.cuMemAllocHost(6))
        job.srcMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE
        job.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_HOST
        job.srcDevice, job.srcPitch, job.srcY = one, 4, 1
        job.dstHost, job.dstPitch, job.WidthInBytes, job.Height = host, 3, 3, 2
        ok(cu.cuMemcpy2D(job))
        assert ctypes.string_at(host, 6) == b".fg.jk"
        return os.getpid()

    pid = simulator.run(work)
    simulator.run(work)
    assert vars(simulator.copies(pid)) == {
        "to_host": 2,
        "to_device": 1,
        "on_device": 1,
        "bytes_to_host": 18,
        "bytes_to_device": 12,
    }
    assert simulator.copies().bytes_to_host == 36
    simulator.reset_copies()
    assert not any(vars(simulator.copies()).values())


def test_pinned_memory_has_a_limit(simulate_gpus):
    def check():
        use_gpu()
        pinned, own = ok(cu.cuMemHostAlloc(6 * MiB, 0)), bytearray(3 * MiB)
        assert ok(pointer_attribute("MEMORY_TYPE", pinned)) == 1
        assert error(cu.cuMemHostAlloc(3 * MiB, 0)) == "OUT_OF_MEMORY"
        assert error(cu.cuMemHostRegister(own, len(own), 0)) == "OUT_OF_MEMORY"
        ok(cu.cuMemFreeHost(pinned))
        ok(cu.cuMemHostRegister(own, len(own), 0))
        again = cu.cuMemHostRegister(own, 1, 0)
        assert error(again) == "HOST_MEMORY_ALREADY_REGISTERED"
        ok(cu.cuMemHostUnregister(own))
        ok(cu.cuMemHostAlloc(8 * MiB, 0))

    simulate_gpus(pinned_limit="8MiB").run(check)


def test_threads_hold_more_allocations_than_a_process_has_mappings(simulator):
    def churn(value):
        use_gpu()
        pointers = [allocate(64) for _ in range(20_000)]
        for pointer in pointers:
            ok(cu.cuMemsetD8(pointer, value, 64))
        for pointer in pointers[::2]:
            ok(cu.cuMemFree(pointer))
        return {read(pointer, 64) for pointer in pointers[1::2]}

    def check():
        use_gpu()
        with ThreadPoolExecutor(4) as threads:
            found = list(threads.map(churn, range(4)))
        assert found == [{bytes([value]) * 64} for value in range(4)]
        assert len(Path("/proc/self/maps").read_text().splitlines()) < 5000
        free, total = ok(cu.cuMemGetInfo())
        return total - free

    assert simulator.run(check) == 40_000 * 64
    assert simulator.copies().to_host == 40_000
