/* The driver API: what a pointer points into. */
#include "cuda_internal.h"

CUresult cuMemGetAddressRange(CUdeviceptr *start, size_t *size, CUdeviceptr pointer)
{
    ENTER();
    CUcontext context;
    TRY(current_context(&context));
    const struct allocation *allocation = allocation_find(pointer, 1);
    if (!allocation)
        return CUDA_ERROR_NOT_FOUND;
    if (start)
        *start = allocation->start;
    if (size)
        *size = allocation->size;
    return CUDA_SUCCESS;
}

/* For memory that the driver does not know, `in` is NULL and the value is a blank. */
static CUresult read_attribute(void *out, CUpointer_attribute attribute,
                               const struct allocation *in, CUdeviceptr pointer)
{
#define GIVE(name, type, value)                                                        \
    case CU_POINTER_ATTRIBUTE_##name: *(type *)out = (value); return CUDA_SUCCESS

    REQUIRE(out);
    unsigned type = is_on_device(in) ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
    switch (attribute) {
        GIVE(CONTEXT, CUcontext, in ? in->context : NULL);
        GIVE(MEMORY_TYPE, unsigned, in ? type : 0);
        GIVE(DEVICE_POINTER, CUdeviceptr, in ? pointer : 0);
        GIVE(HOST_POINTER, uintptr_t, in && in->kind == DEVICE ? 0 : pointer);
        GIVE(DEVICE_ORDINAL, int, in ? in->context->device : CU_DEVICE_INVALID);
        GIVE(BUFFER_ID, unsigned long long, in ? in->id : 0);
        GIVE(RANGE_START_ADDR, CUdeviceptr, in ? in->start : 0);
        GIVE(RANGE_SIZE, size_t, in ? in->size : 0);
        GIVE(IS_MANAGED, unsigned, in && in->kind == MANAGED);
        GIVE(SYNC_MEMOPS, unsigned, in && in->sync_memops);
        GIVE(MAPPED, unsigned, in != NULL);
        GIVE(ACCESS_FLAGS, unsigned, in ? CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE : 0);
        GIVE(IS_LEGACY_CUDA_IPC_CAPABLE, unsigned, 0);
        GIVE(IS_GPU_DIRECT_RDMA_CAPABLE, unsigned, 0);
        GIVE(ALLOWED_HANDLE_TYPES, uint64_t, 0);
        GIVE(MEMPOOL_HANDLE, CUmemoryPool, in ? in->pool : NULL);
    default: return CUDA_ERROR_INVALID_VALUE;
    }
#undef GIVE
}

CUresult cuPointerGetAttribute(void *out, CUpointer_attribute attribute,
                               CUdeviceptr pointer)
{
    ENTER();
    const struct allocation *allocation = allocation_find(pointer, 1);
    REQUIRE(allocation);
    REQUIRE(attribute != CU_POINTER_ATTRIBUTE_HOST_POINTER || allocation->kind != DEVICE);
    return read_attribute(out, attribute, allocation, pointer);
}

CUresult cuPointerGetAttributes(unsigned int count, CUpointer_attribute *attributes,
                                void **out, CUdeviceptr pointer)
{
    ENTER();
    REQUIRE(attributes && out);
    const struct allocation *allocation = allocation_find(pointer, 1);
    for (unsigned i = 0; i < count; i++)
        TRY(read_attribute(out[i], attributes[i], allocation, pointer));
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute,
                               CUdeviceptr pointer)
{
    ENTER();
    struct allocation *allocation = allocation_find(pointer, 1);
    REQUIRE(value && allocation && attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
    allocation->sync_memops = *(const unsigned *)value;
    return CUDA_SUCCESS;
}
