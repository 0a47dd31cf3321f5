/* The driver API: allocating and freeing device, managed and page-locked memory.
 *
 * Freeing needs no current context, since the pointer names its own. */
#include "cuda_queue.h"

static CUresult allocate(enum memory_kind kind, size_t size, CUdeviceptr *pointer)
{
    ENTER();
    REQUIRE(pointer);
    struct allocation *allocation;
    TRY(allocation_new(kind, size, NULL, &allocation));
    *pointer = allocation->start;
    return CUDA_SUCCESS;
}

/* Frees an allocation, once its context has done all the work that is queued. */
static CUresult free_when_idle(struct allocation *allocation)
{
    TRY(check_context(allocation->context));
    TRY(capture_check_unsafe_call());
    /* With a pool's memory that is the caller's duty. */
    if (!allocation->pool) {
        CUdeviceptr start = allocation->start;
        uint64_t id = allocation->id;
        TRY(await_context(allocation->context));
        allocation = allocation_at(start); /* another thread may have freed it */
        REQUIRE(allocation && allocation->id == id);
    }
    allocation_delete(allocation);
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *free_bytes, size_t *total_bytes)
{
    ENTER();
    CUcontext context;
    TRY(current_context(&context));
    size_t total = device_at(context->device)->memory;
    if (free_bytes)
        *free_bytes = total - machine_used(&host, visible[context->device]);
    if (total_bytes)
        *total_bytes = total;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *pointer, size_t size)
{
    return allocate(DEVICE, size, pointer);
}

CUresult cuMemAllocPitch(CUdeviceptr *pointer, size_t *pitch, size_t width, size_t height,
                         unsigned int element_size)
{
    TRY(initialized());
    REQUIRE(pitch && (element_size == 4 || element_size == 8 || element_size == 16));
    size_t size;
    *pitch = (width + 511) / 512 * 512;
    if (__builtin_mul_overflow(*pitch, height, &size))
        return CUDA_ERROR_OUT_OF_MEMORY;
    return allocate(DEVICE, size, pointer);
}

CUresult cuMemAllocManaged(CUdeviceptr *pointer, size_t size, unsigned int flags)
{
    TRY(initialized());
    REQUIRE(flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST);
    return allocate(MANAGED, size, pointer);
}

CUresult cuMemFree(CUdeviceptr pointer)
{
    ENTER();
    if (!pointer)
        return CUDA_SUCCESS;
    struct allocation *allocation = allocation_at(pointer);
    REQUIRE(is_on_device(allocation));
    return free_when_idle(allocation);
}

/* Managed memory never moves, so hints about it are only checked. */
static CUresult check_managed(CUdeviceptr start, size_t size)
{
    struct allocation *allocation = allocation_around(start, size);
    REQUIRE(size && allocation && allocation->kind == MANAGED);
    return check_context(allocation->context);
}

CUresult cuMemAdvise_v2(CUdeviceptr start, size_t size, UNUSED CUmem_advise advice,
                        UNUSED CUmemLocation location)
{
    ENTER();
    return check_managed(start, size);
}

CUresult cuMemPrefetchAsync_v2(CUdeviceptr start, size_t size,
                               UNUSED CUmemLocation location, UNUSED unsigned int flags,
                               CUstream stream)
{
    ENTER();
    TRY(stream_open(stream, &stream));
    return check_managed(start, size);
}

/* Takes the time that page-locking does. Other threads' calls go on meanwhile. */
static CUresult spend_pinning_time(size_t size)
{
    CUcontext context;
    TRY(current_context(&context));
    uint64_t rate = gpu_at(context->device)->pin_rate;
    int64_t end = rate ? now() + (int64_t)(1e9 * size / rate) : 0;
    while (!has_come(end))
        sleep_until(end);
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **pointer, size_t size, unsigned int flags)
{
    ENTER();
    REQUIRE(pointer);
    *pointer = NULL;
    CUcontext context;
    if (!size)
        return current_context(&context);
    TRY(spend_pinning_time(size));
    struct allocation *allocation;
    TRY(allocation_new(PINNED, size, NULL, &allocation));
    allocation->flags = flags;
    *pointer = allocation->bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemAllocHost(void **pointer, size_t size)
{
    return cuMemHostAlloc(pointer, size, 0);
}

CUresult cuMemFreeHost(void *pointer)
{
    ENTER();
    if (!pointer)
        return CUDA_SUCCESS;
    struct allocation *allocation = allocation_at((uintptr_t)pointer);
    REQUIRE(allocation && allocation->kind == PINNED);
    return free_when_idle(allocation);
}

CUresult cuMemHostRegister(void *pointer, size_t size, unsigned int flags)
{
    ENTER();
    REQUIRE(pointer && size && (uintptr_t)pointer < DEVICE_OFFSET);
    TRY(spend_pinning_time(size));
    struct allocation *allocation = allocation_find((uintptr_t)pointer, size);
    if (allocation)
        return allocation->kind == REGISTERED ? CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED
                                              : CUDA_ERROR_INVALID_VALUE;
    TRY(allocation_new(REGISTERED, size, pointer, &allocation));
    allocation->flags = flags;
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *pointer)
{
    ENTER();
    struct allocation *allocation = allocation_at((uintptr_t)pointer);
    if (!allocation || allocation->kind != REGISTERED)
        return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
    return free_when_idle(allocation);
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *mapped, void *pointer, unsigned int flags)
{
    ENTER();
    CUcontext context;
    TRY(current_context(&context));
    struct allocation *allocation = allocation_find((uintptr_t)pointer, 1);
    REQUIRE(mapped && !flags && allocation && allocation->kind != DEVICE);
    *mapped = (uintptr_t)pointer;
    return CUDA_SUCCESS;
}

CUresult cuMemHostGetFlags(unsigned int *flags, void *pointer)
{
    ENTER();
    struct allocation *allocation = allocation_find((uintptr_t)pointer, 1);
    REQUIRE(flags && allocation && !is_on_device(allocation));
    *flags = allocation->flags | CU_MEMHOSTALLOC_DEVICEMAP;
    return CUDA_SUCCESS;
}
