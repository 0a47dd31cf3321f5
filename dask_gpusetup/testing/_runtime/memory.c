/* The runtime API: device, managed and pinned memory, and pools.
 *
 * Unlike the driver, the runtime accepts a size of 0 and frees a null pointer. */
#include "runtime.h"

SAME_LAYOUT(struct cudaMemPoolProps, CUmemPoolProps);
SAME_LAYOUT(struct cudaMemAccessDesc, CUmemAccessDesc);
SAME_LAYOUT(struct cudaMemLocation, CUmemLocation);

static CUresult allocate_nothing(void **pointer)
{
    if (!pointer)
        return CUDA_ERROR_INVALID_VALUE;
    *pointer = NULL;
    return CUDA_SUCCESS;
}

#define ALLOCATE(function, ...)                                                        \
    IN_CONTEXT(size ? function((void *)pointer, size, ##__VA_ARGS__)                   \
                    : allocate_nothing(pointer))

cudaError_t cudaMemGetInfo(size_t *free, size_t *total)
{
    return IN_CONTEXT(cuMemGetInfo(free, total));
}

cudaError_t cudaMalloc(void **pointer, size_t size)
{
    return ALLOCATE(cuMemAlloc);
}

cudaError_t cudaMallocManaged(void **pointer, size_t size, unsigned int flags)
{
    return ALLOCATE(cuMemAllocManaged, flags);
}

cudaError_t cudaMallocPitch(void **pointer, size_t *pitch, size_t width, size_t height)
{
    return IN_CONTEXT(cuMemAllocPitch((CUdeviceptr *)pointer, pitch, width, height, 4));
}

cudaError_t cudaFree(void *pointer)
{
    return IN_CONTEXT(pointer ? cuMemFree((CUdeviceptr)pointer) : CUDA_SUCCESS);
}

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned int flags)
{
    return ALLOCATE(cuMemHostAlloc, flags);
}

cudaError_t cudaMallocHost(void **pointer, size_t size)
{
    return cudaHostAlloc(pointer, size, cudaHostAllocDefault);
}

cudaError_t cudaFreeHost(void *pointer)
{
    return IN_CONTEXT(pointer ? cuMemFreeHost(pointer) : CUDA_SUCCESS);
}

cudaError_t cudaHostRegister(void *pointer, size_t size, unsigned int flags)
{
    return IN_CONTEXT(cuMemHostRegister(pointer, size, flags));
}

cudaError_t cudaHostUnregister(void *pointer)
{
    return IN_CONTEXT(cuMemHostUnregister(pointer));
}

cudaError_t cudaHostGetDevicePointer(void **on_device, void *pointer, unsigned int flags)
{
    return IN_CONTEXT(cuMemHostGetDevicePointer((CUdeviceptr *)on_device, pointer, flags));
}

cudaError_t cudaHostGetFlags(unsigned int *flags, void *pointer)
{
    return IN_CONTEXT(cuMemHostGetFlags(flags, pointer));
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *pointer)
{
    CHECK_VALUE(found);
    unsigned managed = 0;
    CUpointer_attribute names[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_HOST_POINTER,
        CU_POINTER_ATTRIBUTE_IS_MANAGED,
    };
    void *values[] = {&found->type, &found->device, &found->devicePointer,
                      &found->hostPointer, &managed};
    unsigned count = sizeof names / sizeof *names;
    TRY(STARTED(cuPointerGetAttributes(count, names, values, (CUdeviceptr)pointer)));
    if (managed)
        found->type = cudaMemoryTypeManaged;
    return cudaSuccess;
}

/* CUDA 12 names a place by the number of a device, and CUDA 13 by a structure. */
#if CUDART_VERSION < 13000
cudaError_t cudaMemAdvise(const void *start, size_t size, enum cudaMemoryAdvise advice,
                          int device)
{
    return IN_CONTEXT(cuMemAdvise((CUdeviceptr)start, size, (CUmem_advise)advice, device));
}

cudaError_t cudaMemPrefetchAsync(const void *start, size_t size, int device,
                                 cudaStream_t stream)
{
    return IN_CONTEXT(cuMemPrefetchAsync((CUdeviceptr)start, size, device, stream));
}
#else
static CUmemLocation place(struct cudaMemLocation location)
{
    return (CUmemLocation){.type = (CUmemLocationType)location.type, .id = location.id};
}

cudaError_t cudaMemAdvise(const void *start, size_t size, enum cudaMemoryAdvise advice,
                          struct cudaMemLocation location)
{
    return IN_CONTEXT(
        cuMemAdvise((CUdeviceptr)start, size, (CUmem_advise)advice, place(location)));
}

cudaError_t cudaMemPrefetchAsync(const void *start, size_t size,
                                 struct cudaMemLocation location, unsigned int flags,
                                 cudaStream_t stream)
{
    return IN_CONTEXT(
        cuMemPrefetchAsync((CUdeviceptr)start, size, place(location), flags, stream));
}
#endif

cudaError_t cudaMallocAsync(void **pointer, size_t size, cudaStream_t stream)
{
    return ALLOCATE(cuMemAllocAsync, stream);
}

cudaError_t cudaMallocFromPoolAsync(void **pointer, size_t size, cudaMemPool_t pool,
                                    cudaStream_t stream)
{
    return ALLOCATE(cuMemAllocFromPoolAsync, pool, stream);
}

cudaError_t cudaFreeAsync(void *pointer, cudaStream_t stream)
{
    return IN_CONTEXT(pointer ? cuMemFreeAsync((CUdeviceptr)pointer, stream) : CUDA_SUCCESS);
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t *pool, int device)
{
    return STARTED(cuDeviceGetDefaultMemPool(pool, device));
}

cudaError_t cudaDeviceGetMemPool(cudaMemPool_t *pool, int device)
{
    return STARTED(cuDeviceGetMemPool(pool, device));
}

cudaError_t cudaDeviceSetMemPool(int device, cudaMemPool_t pool)
{
    return STARTED(cuDeviceSetMemPool(device, pool));
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t *pool, const struct cudaMemPoolProps *properties)
{
    return IN_CONTEXT(cuMemPoolCreate(pool, (const CUmemPoolProps *)properties));
}

cudaError_t cudaMemPoolDestroy(cudaMemPool_t pool)
{
    return IN_CONTEXT(cuMemPoolDestroy(pool));
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t keep)
{
    return IN_CONTEXT(cuMemPoolTrimTo(pool, keep));
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr name, void *value)
{
    return IN_CONTEXT(cuMemPoolGetAttribute(pool, (CUmemPool_attribute)name, value));
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr name, void *value)
{
    return IN_CONTEXT(cuMemPoolSetAttribute(pool, (CUmemPool_attribute)name, value));
}

cudaError_t cudaMemPoolSetAccess(cudaMemPool_t pool, const struct cudaMemAccessDesc *access,
                                 size_t count)
{
    return IN_CONTEXT(cuMemPoolSetAccess(pool, (const CUmemAccessDesc *)access, count));
}

cudaError_t cudaDeviceGetGraphMemAttribute(int device, enum cudaGraphMemAttributeType name,
                                           void *value)
{
    return STARTED(cuDeviceGetGraphMemAttribute(device, (CUgraphMem_attribute)name, value));
}

cudaError_t cudaDeviceSetGraphMemAttribute(int device, enum cudaGraphMemAttributeType name,
                                           void *value)
{
    return STARTED(cuDeviceSetGraphMemAttribute(device, (CUgraphMem_attribute)name, value));
}
