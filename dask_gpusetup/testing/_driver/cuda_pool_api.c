/* The driver API: memory pools, and allocating and freeing on a stream. */
#include "cuda_pool.h"

static CUmemoryPool default_pools[MAX_GPUS];
static CUmemoryPool chosen_pools[MAX_GPUS]; /* NULL: the default one is current */

static CUresult default_pool(CUdevice ordinal, CUmemoryPool *pool)
{
    REQUIRE(pool);
    TRY(check_ordinal(ordinal));
    if (!default_pools[ordinal])
        TRY(pool_new(ordinal, &default_pools[ordinal]));
    *pool = default_pools[ordinal];
    return CUDA_SUCCESS;
}

static CUresult current_pool(CUdevice ordinal, CUmemoryPool *pool)
{
    TRY(default_pool(ordinal, pool));
    if (chosen_pools[ordinal])
        *pool = chosen_pools[ordinal];
    return CUDA_SUCCESS;
}

static CUresult check_pool(CUmemoryPool pool)
{
    REQUIRE(handle_is(pool, POOL));
    return capture_check_unsafe_call();
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *pool, CUdevice ordinal)
{
    ENTER();
    return default_pool(ordinal, pool);
}

CUresult cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice ordinal)
{
    ENTER();
    return current_pool(ordinal, pool);
}

CUresult cuDeviceSetMemPool(CUdevice ordinal, CUmemoryPool pool)
{
    ENTER();
    REQUIRE(handle_is(pool, POOL) && pool->device == ordinal);
    chosen_pools[ordinal] = pool;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties)
{
    ENTER();
    REQUIRE(pool && properties && properties->allocType && properties->location.type);
    if (properties->allocType != CU_MEM_ALLOCATION_TYPE_PINNED ||
        properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE ||
        properties->handleTypes)
        return CUDA_ERROR_NOT_SUPPORTED;
    REQUIRE(!check_ordinal(properties->location.id));
    TRY(capture_check_unsafe_call());
    TRY(pool_new(properties->location.id, pool));
    if (properties->maxSize)
        (*pool)->max_size = properties->maxSize;
    return CUDA_SUCCESS;
}

/* The pool lives on, without a handle, until its last allocation is freed. */
CUresult cuMemPoolDestroy(CUmemoryPool pool)
{
    ENTER();
    TRY(check_pool(pool));
    REQUIRE(pool != default_pools[pool->device]);
    if (pool == chosen_pools[pool->device])
        chosen_pools[pool->device] = NULL;
    handle_forget(pool);
    pool->destroyed = true;
    pool->threshold = 0;
    pool_trim(pool, 0);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t keep)
{
    ENTER();
    TRY(check_pool(pool));
    pool_trim(pool, keep);
    return CUDA_SUCCESS;
}

#define IS(name) case CU_MEMPOOL_ATTR_##name

static int *switch_of(CUmemoryPool pool, CUmemPool_attribute attribute)
{
    switch (attribute) {
    IS(REUSE_FOLLOW_EVENT_DEPENDENCIES): return &pool->follow_events;
    IS(REUSE_ALLOW_OPPORTUNISTIC): return &pool->opportunistic;
    IS(REUSE_ALLOW_INTERNAL_DEPENDENCIES): return &pool->internal_dependencies;
    default: return NULL;
    }
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute,
                               void *out)
{
    ENTER();
    TRY(check_pool(pool));
    REQUIRE(out);
    cuuint64_t *bytes = out;
    switch (attribute) {
    IS(RELEASE_THRESHOLD): *bytes = pool->threshold; break;
    IS(RESERVED_MEM_CURRENT): *bytes = pool->reserved; break;
    IS(RESERVED_MEM_HIGH): *bytes = pool->reserved_high; break;
    IS(USED_MEM_CURRENT): *bytes = pool->used; break;
    IS(USED_MEM_HIGH): *bytes = pool->used_high; break;
    default:
        REQUIRE(switch_of(pool, attribute));
        *(int *)out = *switch_of(pool, attribute);
    }
    return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute,
                               void *value)
{
    ENTER();
    TRY(check_pool(pool));
    REQUIRE(value);
    const cuuint64_t *bytes = value;
    switch (attribute) {
    IS(RELEASE_THRESHOLD): pool->threshold = *bytes; break;
    IS(RESERVED_MEM_HIGH):
        REQUIRE(!*bytes);
        pool->reserved_high = pool->reserved;
        break;
    IS(USED_MEM_HIGH):
        REQUIRE(!*bytes);
        pool->used_high = pool->used;
        break;
    default:
        REQUIRE(switch_of(pool, attribute));
        *switch_of(pool, attribute) = *(const int *)value;
    }
    return CUDA_SUCCESS;
}

static CUresult check_location(const CUmemLocation *location)
{
    REQUIRE(location && location->type == CU_MEM_LOCATION_TYPE_DEVICE);
    return check_ordinal(location->id);
}

CUresult cuMemPoolSetAccess(CUmemoryPool pool, const CUmemAccessDesc *all, size_t count)
{
    ENTER();
    REQUIRE(handle_is(pool, POOL) && all);
    for (const CUmemAccessDesc *each = all; each < all + count; each++) {
        TRY(check_location(&each->location));
        CUdevice other = each->location.id;
        if (each->flags ? other != pool->device && !are_peers(other, pool->device)
                        : other == pool->device)
            return CUDA_ERROR_INVALID_DEVICE;
        uint64_t bit = (uint64_t)1 << other;
        pool->peers = each->flags ? pool->peers | bit : pool->peers & ~bit;
    }
    return CUDA_SUCCESS;
}

CUresult cuMemPoolGetAccess(CUmemAccess_flags *flags, CUmemoryPool pool,
                            CUmemLocation *location)
{
    ENTER();
    REQUIRE(flags && handle_is(pool, POOL));
    TRY(check_location(location));
    bool allowed = location->id == pool->device || pool->peers >> location->id & 1;
    *flags = allowed ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_NONE;
    return CUDA_SUCCESS;
}

/* While capturing, these calls would make memory that a graph owns: not simulated. */
static CUresult open_uncaptured(CUstream handle, CUstream *stream)
{
    TRY(stream_open(handle, stream));
    if ((*stream)->capture)
        return capture_refuse(*stream, CUDA_ERROR_NOT_SUPPORTED);
    return capture_check_unsafe_call();
}

static CUresult allocate(CUdeviceptr *pointer, size_t size, CUmemoryPool pool,
                         CUstream stream)
{
    REQUIRE(pointer && handle_is(pool, POOL));
    *pointer = 0;
    return size ? pool_allocate(pool, size, stream, pointer) : CUDA_SUCCESS;
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *pointer, size_t size, CUmemoryPool pool,
                                 CUstream stream)
{
    ENTER();
    TRY(open_uncaptured(stream, &stream));
    return allocate(pointer, size, pool, stream);
}

CUresult cuMemAllocAsync(CUdeviceptr *pointer, size_t size, CUstream stream)
{
    ENTER();
    TRY(open_uncaptured(stream, &stream));
    CUmemoryPool pool;
    TRY(current_pool(stream->owner.context->device, &pool));
    return allocate(pointer, size, pool, stream);
}

CUresult cuMemFreeAsync(CUdeviceptr pointer, CUstream stream)
{
    ENTER();
    TRY(open_uncaptured(stream, &stream));
    if (!pointer)
        return CUDA_SUCCESS;
    struct allocation *allocation = allocation_at(pointer);
    REQUIRE(is_on_device(allocation));
    if (allocation->kind == DEVICE)
        return pool_free(allocation, stream);
    /* Managed memory is charged to nothing, and queued work keeps its bytes alive. */
    allocation_delete(allocation);
    return CUDA_SUCCESS;
}
