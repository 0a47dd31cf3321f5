"""What the driver's memory pools reserve, reuse and give back.

Sizes are multiples of the 32 MiB by which a real pool grows.
"""

from tests.gpu.driver_facts import NotHere, device_attribute, fact, free_memory
from tests.gpu.kernels import queue_kernel
from tests.gpu.stream_facts import LONG, NEW, SHORT, is_busy, start
from tests.simulator.calls import (
    MiB,
    allocate,
    cu,
    error,
    ok,
    pointer_attribute,
    read_on,
    side_stream,
)

SIZE = 64 * MiB


def attribute(name):
    return getattr(cu.CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{name}")


def count(pool, name):
    return int(ok(cu.cuMemPoolGetAttribute(pool, attribute(name))))


def reserved(pool):
    return count(pool, "RESERVED_MEM_CURRENT")


def new_pool(keep=0, max_size=0):
    start()
    if not device_attribute("MEMORY_POOLS_SUPPORTED"):
        raise NotHere("this GPU has no memory pools")
    properties = cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.maxSize = max_size
    pool, threshold = ok(cu.cuMemPoolCreate(properties)), attribute("RELEASE_THRESHOLD")
    ok(cu.cuMemPoolSetAttribute(pool, threshold, cu.cuuint64_t(keep)))
    return pool


def take(pool, stream, size=SIZE):
    return int(ok(cu.cuMemAllocFromPoolAsync(size, pool, stream)))


@fact
def a_pool_keeps_its_threshold_at_a_wait_and_the_rest_until_then():
    pool, stream = new_pool(keep=SIZE), side_stream()
    pointers = [take(pool, stream), take(pool, stream)]
    assert count(pool, "USED_MEM_CURRENT") == reserved(pool) == 2 * SIZE
    for pointer in pointers:
        ok(cu.cuMemFreeAsync(pointer, stream))
    assert reserved(pool) == 2 * SIZE
    ok(cu.cuStreamSynchronize(stream))
    assert (count(pool, "USED_MEM_CURRENT"), reserved(pool)) == (0, SIZE)
    ok(cu.cuMemPoolTrimTo(pool, 0))
    assert reserved(pool) == 0
    assert count(pool, "USED_MEM_HIGH") == count(pool, "RESERVED_MEM_HIGH") == 2 * SIZE


@fact
def a_stream_gets_back_what_it_freed_while_a_kernel_still_uses_it():
    pool, stream, other = new_pool(), side_stream(), side_stream()
    pointer = take(pool, stream)
    queue_kernel(LONG, {pointer: NEW}, stream=stream)
    ok(cu.cuMemFreeAsync(pointer, stream))
    assert take(pool, other) != pointer
    assert take(pool, stream) == pointer
    assert is_busy(stream)


@fact
def a_full_pool_makes_a_stream_wait_for_anothers_free():
    pool, stream, other = new_pool(max_size=SIZE), side_stream(), side_stream()
    flag, pointer = allocate(4), take(pool, stream)
    assert error(cu.cuMemAllocFromPoolAsync(SIZE, pool, other)) == "OUT_OF_MEMORY"
    queue_kernel(SHORT, {flag: NEW}, stream=stream)
    ok(cu.cuMemFreeAsync(pointer, stream))
    take(pool, other)
    assert read_on(other, flag, 4) == NEW


@fact
def a_pointer_names_its_pool_which_is_the_current_one():
    def pool_of(pointer):
        return int(ok(pointer_attribute("MEMPOOL_HANDLE", pointer)))

    pool, default = new_pool(), ok(cu.cuDeviceGetDefaultMemPool(0))
    assert pool_of(ok(cu.cuMemAllocAsync(8, 0))) == int(default)
    ok(cu.cuDeviceSetMemPool(0, pool))
    pointer = ok(cu.cuMemAllocAsync(8, 0))
    assert pool_of(pointer) == int(pool)
    ok(cu.cuMemPoolDestroy(pool))
    assert int(ok(cu.cuDeviceGetMemPool(0))) == int(default)
    queue_kernel(writes={pointer: NEW})
    assert read_on(0, pointer, 4) == NEW
    assert error(cu.cuMemPoolDestroy(default)) == "INVALID_VALUE"


@fact
def a_pools_idle_memory_is_not_free_but_its_process_can_have_it():
    pool = new_pool(keep=2**64 - 1)
    if device_attribute("INTEGRATED"):
        raise NotHere("free memory is the host's here")
    size = free_memory() * 6 // 10
    ok(cu.cuMemFreeAsync(take(pool, 0, size), 0))
    ok(cu.cuCtxSynchronize())
    assert free_memory() < size <= reserved(pool)
    allocate(size)
    assert reserved(pool) < size
