"""A spill or an unspill gives the right bytes while other streams have work queued.

The streams are non-blocking, as CuPy's and PyTorch's can be, so nothing orders them
with the store's copies but the store's own waits.
"""

import ctypes
import zlib
from contextlib import contextmanager

from dask_gpusetup.runtime.allocators import release_caches
from dask_gpusetup.spill.device_store import DeviceStore
from dask_gpusetup.spill.limits import Limit
from dask_gpusetup.testing import queue_kernel
from tests.simulator.calls import cu, ok, read_on, side_stream
from tests.store.arrays import MiB, checksum, expected, numba_array, pattern
from tests.store.simulated import on_gpu, put


def address_of(array):
    return array.__cuda_array_interface__["data"][0]


def store_with_spilled(make):
    # A copy from pinned memory would be complete on return, and so hide a missing wait.
    store = DeviceStore({}, Limit(0), pinned_limit=0)
    put(store, "x", make())
    assert store.statistics().device_bytes == 0
    return store


@contextmanager
def numba_allocating_on(stream):
    """Give Numba a stream-ordered allocator, as RMM's asynchronous pool is."""
    from numba import cuda

    class StreamOrdered(cuda.GetIpcHandleMixin, cuda.HostOnlyCUDAMemoryManager):
        interface_version = 1

        def initialize(self):
            pass

        def get_memory_info(self):
            return cuda.MemoryInfo(*ok(cu.cuMemGetInfo()))

        def memalloc(self, size):
            address = int(ok(cu.cuMemAllocAsync(size, stream)))
            return cuda.MemoryPointer(
                self.context,
                ctypes.c_void_p(address),
                size,
                finalizer=lambda: ok(cu.cuMemFreeAsync(address, stream)),
            )

    context = cuda.current_context()
    usual = context.memory_manager
    context.memory_manager = StreamOrdered(context=context)
    try:
        yield
    finally:
        context.memory_manager = usual


@on_gpu
def test_a_spill_waits_for_the_kernel_that_writes_the_value():
    def make():
        array = numba_array(1)
        ok(cu.cuCtxSynchronize())  # Numba does not wait for its own copy to land
        queue_kernel(writes={address_of(array): pattern(2)}, stream=side_stream())
        return array

    assert checksum(store_with_spilled(make)["x"]) == expected(2)


@on_gpu
def test_an_unspill_waits_for_the_last_user_of_the_memory_that_it_is_given():
    from numba import cuda

    store, stream = store_with_spilled(lambda: numba_array(1)), side_stream()
    with numba_allocating_on(stream):
        scratch = cuda.device_array(MiB, "u1")
        address = address_of(scratch)
        queue_kernel(writes={address: pattern(2)}, stream=stream)
        del scratch
        array = store["x"]
    assert address_of(array) == address
    ok(cu.cuStreamSynchronize(stream))
    assert checksum(array) == expected(1)


@on_gpu
def test_an_unspilled_value_is_whole_for_every_stream():
    store = store_with_spilled(lambda: numba_array(303))
    release_caches()
    numba_array(0)  # so that the value does not return to memory with its old bytes
    array = store["x"]
    assert zlib.crc32(read_on(side_stream(), address_of(array), MiB)) == expected(303)
