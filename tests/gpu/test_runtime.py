"""The same checks on the simulated CUDA runtime and on NVIDIA's."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_size_t, c_void_p

import numpy as np
import pytest

from dask_gpusetup.testing._build import find_headers
from dask_gpusetup.testing._generate import cuda_version
from tests.gpu.kernels import ILLEGAL_ADDRESS, queue_kernel
from tests.simulator.calls import MiB, cu, device_uuid, ok, use_gpu

OUT_OF_MEMORY, INVALID_DEVICE = 2, 101
VALUES = np.arange(24.0).reshape(4, 6)


def load_runtime():
    try:
        return ctypes.CDLL(f"libcudart.so.{cuda_version(find_headers()) // 1000}")
    except OSError:  # NVIDIA's wheel is not on the loader's path
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib("cudart").abs_path)


def on_a_new_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def test_the_runtime_shares_the_drivers_contexts(machine):
    def check():
        cudart, device, count = load_runtime(), c_int(-1), c_int()

        def current():
            assert cudart.cudaGetDevice(byref(device)) == 0
            return device.value

        def is_active(ordinal):
            return bool(ok(cu.cuDevicePrimaryCtxGetState(ordinal))[1])

        assert cudart.cudaGetDeviceCount(byref(count)) == 0
        last = count.value - 1
        assert (current(), is_active(0), is_active(last)) == (0, False, False)
        assert cudart.cudaSetDevice(count) == INVALID_DEVICE
        assert cudart.cudaSetDevice(last) == 0
        assert (int(ok(cu.cuCtxGetDevice())), is_active(last)) == (last, True)
        assert on_a_new_thread(current) == 0
        assert on_a_new_thread(lambda: (use_gpu(last), current())[1]) == last

        assert cudart.cudaDeviceReset() == 0
        assert not is_active(last)
        assert cudart.cudaFree(None) == 0
        assert (current(), is_active(last)) == (last, True)

    machine(check)


def test_last_errors_and_sticky_ones(machine):
    def check():
        cudart, pointer = load_runtime(), c_void_p(1)
        assert cudart.cudaMalloc(byref(pointer), c_size_t(0)) == 0
        assert pointer.value is None
        assert cudart.cudaMalloc(byref(pointer), c_size_t(2**50)) == OUT_OF_MEMORY
        assert cudart.cudaDeviceSynchronize() == 0
        assert on_a_new_thread(cudart.cudaPeekAtLastError) == 0
        assert cudart.cudaPeekAtLastError() == OUT_OF_MEMORY
        assert [cudart.cudaGetLastError() for _ in range(2)] == [OUT_OF_MEMORY, 0]
        cudart.cudaGetErrorName.restype = ctypes.c_char_p
        cudart.cudaGetErrorString.restype = ctypes.c_char_p
        assert cudart.cudaGetErrorName(OUT_OF_MEMORY) == b"cudaErrorMemoryAllocation"
        assert cudart.cudaGetErrorString(OUT_OF_MEMORY) == b"out of memory"

        queue_kernel(error=ILLEGAL_ADDRESS)
        assert cudart.cudaDeviceSynchronize() == ILLEGAL_ADDRESS
        assert cudart.cudaGetLastError() == ILLEGAL_ADDRESS
        assert cudart.cudaMalloc(byref(pointer), c_size_t(8)) == ILLEGAL_ADDRESS

    machine(check)


def _cupy_devices_and_memory(cupy, runtime):
    last = runtime.getDeviceCount() - 1
    properties = runtime.getDeviceProperties(last)
    assert properties["totalGlobalMem"] == ok(cu.cuDeviceTotalMem(last))
    assert properties["warpSize"] == 32
    array = cupy.asarray(VALUES)
    with cupy.cuda.Device(last):
        other = cupy.zeros(VALUES.shape)
        assert not other.get().any()
        runtime.memcpyPeer(other.data.ptr, last, array.data.ptr, 0, array.nbytes)
        assert (other.get() == VALUES).all()
    host = np.zeros((4, 2))
    runtime.memcpy2D(
        host.ctypes.data, 16, array.data.ptr, 48, 16, 4, runtime.memcpyDefault
    )
    assert (host == VALUES[:, :2]).all()

    pinned, managed = cupy.cuda.alloc_pinned_memory(8), cupy.cuda.malloc_managed(8)
    pointers = [host.ctypes.data, pinned.ptr, other.data.ptr, managed.ptr]
    found = list(map(runtime.pointerGetAttributes, pointers))
    assert [attributes.type for attributes in found] == [0, 1, 2, 3]
    assert found[2].device == last
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty(2 * runtime.memGetInfo()[1], "u1")


def _cupy_streams(cupy, runtime):
    array, calls = cupy.asarray(VALUES), []
    producer, consumer = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    queue_kernel()
    runtime.deviceSynchronize()
    queue_kernel(0.2, {array.data.ptr: -VALUES}, stream=producer.ptr)
    consumer.wait_event(producer.record())
    consumer.launch_host_func(calls.append, "called")
    assert (array.get(stream=consumer) == -VALUES).all()
    assert (calls, producer.done) == (["called"], True)


def _cupy_pools(cupy, runtime):
    pool = cupy.cuda.MemoryAsyncPool()
    memory = pool.malloc(MiB)
    assert pool.used_bytes() == MiB <= pool.total_bytes()
    del memory
    runtime.deviceSynchronize()
    pool.free_all_blocks()
    assert pool.total_bytes() == 0


def _cupy_graphs(cupy, runtime):
    source, target = cupy.asarray(VALUES), cupy.zeros(VALUES.shape)
    runtime.deviceSynchronize()
    stream = cupy.cuda.Stream(non_blocking=True)
    stream.begin_capture()
    assert stream.is_capturing()
    target.data.copy_from_device_async(source.data, source.nbytes, stream)
    graph = stream.end_capture()
    assert not target.get(stream=stream).any()
    graph.launch(stream)
    assert (target.get(stream=stream) == VALUES).all()


@pytest.mark.cupy
def test_cupy(machine):
    def check():
        import cupy

        for part in (
            _cupy_devices_and_memory,
            _cupy_streams,
            _cupy_pools,
            _cupy_graphs,
        ):
            part(cupy, cupy.cuda.runtime)

    machine(check)


@pytest.mark.torch
@pytest.mark.parametrize("backend", ["native", "cudaMallocAsync"])
def test_torch(machine, monkeypatch, backend):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", f"backend:{backend}")

    def check():
        import torch

        last = torch.cuda.device_count() - 1
        properties = torch.cuda.get_device_properties(last)
        assert str(properties.uuid) == device_uuid(last)
        assert torch.cuda.get_allocator_backend() == backend
        host = torch.from_numpy(VALUES)
        tensor = host.pin_memory().to("cuda", non_blocking=True)
        assert torch.equal(tensor.to(last).cpu(), host)
        assert torch.cuda.memory_allocated(0) >= tensor.nbytes
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2 * properties.total_memory, dtype=torch.uint8, device=last)

        producer = torch.cuda.Stream()
        queue_kernel()
        torch.cuda.synchronize()
        queue_kernel(0.2, {tensor.data_ptr(): -VALUES}, stream=producer.cuda_stream)
        torch.cuda.current_stream().wait_stream(producer)
        assert torch.equal(tensor.cpu(), -host)

        copy, graph = host.cuda(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            copy.copy_(tensor)
        assert torch.equal(copy.cpu(), host)
        graph.replay()
        assert torch.equal(copy.cpu(), -host)

    machine(check)
